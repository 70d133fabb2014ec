"""The chat format: decides which characters of a rendered chat are trained."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, override

from packtrain.config.schema.data import DataConfig, DatasetConfig, TerminatorRule
from packtrain.data.chat.capabilities import TemplateCapabilities
from packtrain.data.chat.content_spans import locate_message_contents
from packtrain.data.chat.message_content import (
    MASKED_SPANS_KEY,
    THINK_END_TAG,
    THINK_START_TAG,
    Message,
    normalize_tools,
)
from packtrain.data.chat.messages import Chat, ChatReader
from packtrain.data.chat.part_masks import (
    apply_masks,
    find_masked_tags,
    locate_tags,
    overwrite_masked_text,
    remove_masks,
)
from packtrain.data.chat.rendering import LengthCheck, TurnRenderer
from packtrain.data.chat.template import (
    ChatTemplate,
    add_default_system_message,
    add_template_defaults,
)
from packtrain.data.chat.template_selection import choose_template, get_requested_template
from packtrain.data.chat.windowed_rendering import BranchText, OverlongChatError, check_length
from packtrain.data.formats.annotations import OverlongChat, ParsedExample, Span, SpanAnnotatedText
from packtrain.data.formats.base import EMPTY_QUESTION_REASON, FormatKind, RowFormat
from packtrain.data.formats.prompt_template import find_prompt_format, remove_prompt
from packtrain.data.formats.row_fields import (
    TEMPLATE_ARGUMENTS_FIELD,
    TEMPLATE_FIELDS,
    TOOL_FIELDS,
    format_ignore_hint,
)
from packtrain.data.readers.rows import BadRowError, RawRow, UntrainableRowError
from packtrain.data.tokenization.control_tokens import ControlTokenEscaper, escape_token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class ChatFormat(RowFormat):
    """Rows of messages, which the chat template renders. `with_tools` says whether the first row has tools."""

    kind = FormatKind.CHAT

    def __init__(
        self, config: DataConfig, dataset: DatasetConfig, tokenizer: "PreTrainedTokenizerFast", with_tools: bool = False
    ) -> None:
        self.config = config
        self.dataset = dataset
        self.tokenizer = tokenizer
        source, self._notices = choose_template(get_requested_template(config, dataset), tokenizer, with_tools)
        if find_prompt_format(dataset):
            # The mapping's own prompt replaces that of an earlier run.
            source = remove_prompt(source)
        self.template = ChatTemplate(
            add_default_system_message(source, config.default_system_message), tokenizer, config
        )
        self.template.require_system_message(config.default_system_message)
        self.reader = ChatReader(config, dataset)
        self.capabilities = TemplateCapabilities(self.template, tokenizer.eos_token, config.eot_tokens)
        self._thinking_modes: set[bool | None] = set()
        self.default_renderer = TurnRenderer(self.capabilities, self._thinking_modes)
        self._get_cached_renderer = lru_cache(maxsize=64)(self._build_renderer)
        self.escaper = ControlTokenEscaper(tokenizer, config, source)
        self._check_length = partial(check_length, backend=tokenizer.backend_tokenizer, max_length=config.sequence_len)
        self.eos_token = None if tokenizer.eos_token in config.eot_tokens else tokenizer.eos_token
        """The terminator to which `train_on_eos` applies. `train_on_eot` applies to the others."""
        self.terminators: set[str] = set()
        """The terminators of the replies so far."""
        self.skipped_reply_count = 0
        self._shared_arguments: dict[str, Any] | None = None
        """The template arguments that every row so far has had."""
        context_fields = (dataset.field_tools, dataset.field_system)
        self.fields = (*self.reader.fields, *context_fields)
        self.optional_fields = self.reader.optional_fields
        self.expected_fields = tuple(name for name in context_fields if name not in ("tools", "system"))

    def read_chat(self, row: RawRow) -> Chat:
        """Return the chat in `row`. A subclass overrides this to read another layout."""
        return self.reader.read_chat(row)

    @override
    def parse_row(self, row: RawRow) -> ParsedExample:
        return self.annotate_chat(self.read_chat(row))

    def render_prompt(self, chat: Chat) -> str:
        """Return the generation prompt for the next reply in `chat`, with its messages' control tokens escaped."""
        chat = self._escape_chat(self._extract_message_tools(chat))
        renderer = self._get_renderer(chat.template_arguments)
        return renderer.template.render_messages(
            renderer.capabilities.adapt_messages(chat), chat.tools, add_generation_prompt=True
        )

    def annotate_chat(self, chat: Chat) -> list[SpanAnnotatedText]:
        """Return the rendered branches of `chat` with their trained spans.

        The result is an `OverlongChat` if the chat was found to exceed `sequence_len` before its branches were built.
        """
        chat = self._escape_chat(self._extract_message_tools(chat))
        arguments = chat.template_arguments
        renderer = self._get_renderer(arguments)
        if self._shared_arguments != {}:
            shared_arguments = arguments if self._shared_arguments is None else self._shared_arguments
            self._shared_arguments = {
                name: value for name, value in shared_arguments.items() if arguments.get(name) == value
            }
        reply_indices, other_indices = self._select_messages(chat)
        try:
            return self._annotate_content_parts(renderer, chat, reply_indices, other_indices, self._check_length)
        except OverlongChatError as error:
            branches = []
            if self.config.excess_length_strategy in (None, "truncate"):
                reply_indices = reply_indices[: error.reply_count]
                end = reply_indices[-1] + 1
                other_indices = [index for index in other_indices if index < end]
                chat = chat._replace(messages=chat.messages[:end], train_flags=chat.train_flags[:end])
                branches = self._annotate_content_parts(renderer, chat, reply_indices, other_indices, None)
            return OverlongChat(branches, error.length, error.supervised_token_count)

    def _annotate_content_parts(
        self,
        renderer: TurnRenderer,
        chat: Chat,
        reply_indices: list[int],
        other_indices: list[int],
        length_check: LengthCheck | None,
    ) -> list[SpanAnnotatedText]:
        """Return the result of `_annotate_messages`, with the untrained parts of each message in `masked_spans`."""
        for message in chat.messages:
            if MASKED_SPANS_KEY in message:
                break
        else:
            return self._annotate_messages(renderer, chat, reply_indices, other_indices, length_check)

        unmasked_chat = chat._replace(messages=list(map(remove_masks, chat.messages)))
        overwritten_chat = chat._replace(messages=list(map(overwrite_masked_text, chat.messages)))
        annotated = apply_masks(
            self._annotate_messages(renderer, unmasked_chat, reply_indices, other_indices, length_check),
            self._annotate_messages(renderer, overwritten_chat, reply_indices, other_indices, None),
        )
        masked_tags = [find_masked_tags(chat.messages[index]) for index in reply_indices]
        if any(masked_tags):
            # The second rendering keeps the reasoning tags, so the masked ones are located separately.
            remaining_tags = iter(masked_tags)
            messages = renderer.capabilities.adapt_messages(unmasked_chat)
            for index, branch in enumerate(renderer.render_branches(messages, chat.tools, reply_indices)):
                spans = [*annotated[index].masked_spans]
                for reply in branch.replies:
                    spans += locate_tags(branch.text, reply.start, reply.end, next(remaining_tags))
                annotated[index] = annotated[index]._replace(masked_spans=sorted(spans))
        return annotated

    def _extract_message_tools(self, chat: Chat) -> Chat:
        """Return `chat` with the tools of its first message as its own, unless the template reads them from there."""
        if chat.tools or not chat.messages or len(chat.messages[0]) == 2 or self.reader.is_legacy:
            return chat
        for key in ("tools", *TOOL_FIELDS):
            if chat.messages[0].get(key) and not re.search(rf"""\.{key}\b|[\[(]["']{key}["']""", self.template.source):
                return chat._replace(tools=normalize_tools(chat.messages[0][key]))
        return chat

    def _escape_chat(self, chat: Chat) -> Chat:
        escaper = self.escaper
        if chat.tools or chat.template_arguments:
            tools, arguments = escaper.escape_json([chat.tools, dict(chat.template_arguments)])
            chat = chat._replace(tools=tools, template_arguments=arguments)
        for message in chat.messages:
            if len(message) > 2 or escaper.has_control_token(message["content"]):
                return chat._replace(messages=list(map(self._escape_message, chat.messages)))
        return chat

    def _escape_message(self, message: Message) -> Message:
        escaped = self.escaper.escape_json(message)
        if message["role"] == "assistant" and message["content"].lstrip().startswith(THINK_START_TAG):
            # These tags delimit the reasoning, also where the tokenizer marks them as special.
            for tag in (THINK_START_TAG, THINK_END_TAG):
                escaped["content"] = escaped["content"].replace(escape_token(tag), tag, 1)
        return escaped

    def _get_renderer(self, arguments: Mapping[str, Any]) -> TurnRenderer:
        return self._get_cached_renderer(json.dumps(arguments, default=str)) if arguments else self.default_renderer

    def _build_renderer(self, arguments_json: str) -> TurnRenderer:
        arguments = json.loads(arguments_json)
        unused_names = arguments.keys() - self.template.variable_names
        # A row that serves several models spells one setting in several ways, so one used name is enough.
        if "documents" in unused_names or unused_names == arguments.keys():
            name = "documents" if "documents" in unused_names else min(unused_names)
            row_field = name if name in TEMPLATE_FIELDS else TEMPLATE_ARGUMENTS_FIELD
            hint = format_ignore_hint(", ".join(dict.fromkeys([row_field, TEMPLATE_ARGUMENTS_FIELD])))
            raise BadRowError(f'the row sets "{name}", which the chat template does not read. {hint}')
        capabilities = TemplateCapabilities(
            self.template.bind_arguments(arguments), self.tokenizer.eos_token, self.config.eot_tokens
        )
        return TurnRenderer(capabilities, self._thinking_modes)

    def _select_messages(self, chat: Chat) -> tuple[list[int], list[int]]:
        """Return the indices of the trained replies, and those of the other trained messages.

        Raise UntrainableRowError if there is nothing to train.
        """
        reply_indices = []
        other_indices = []
        has_question = True
        has_empty_question = False
        for index, message in enumerate(chat.messages):
            role = message["role"]
            is_empty = not (message["content"].strip() or "tool_calls" in message)
            if role != "assistant":
                # Of consecutive user messages, only one needs content.
                follows_question = has_question and index > 0 and chat.messages[index - 1]["role"] in ("user", "tool")
                has_question = role != "user" or not is_empty or follows_question or self.reader.is_legacy
                if chat.train_flags[index] and not is_empty:
                    other_indices.append(index)
            elif chat.train_flags[index] and index > 0 and has_question and not is_empty:
                reply_indices.append(index)
            elif chat.train_flags[index]:
                self.skipped_reply_count += 1
                if not has_question:
                    has_empty_question = True
        trains_inputs = self.config.train_on_inputs and not has_empty_question
        if not chat.messages or not (reply_indices or other_indices or trains_inputs):
            raise UntrainableRowError(EMPTY_QUESTION_REASON if has_empty_question else "no reply to train")
        return reply_indices, other_indices

    def _annotate_messages(
        self,
        renderer: TurnRenderer,
        chat: Chat,
        reply_indices: list[int],
        other_indices: list[int],
        length_check: LengthCheck | None,
    ) -> list[SpanAnnotatedText]:
        """Return the branches of `chat` in which the messages at `reply_indices` and `other_indices` are trained."""
        messages = renderer.capabilities.adapt_messages(chat)
        train_on_inputs = self.config.train_on_inputs
        branches = renderer.render_branches(messages, chat.tools, reply_indices, length_check)
        trains_all_terminators = "all" in (self.dataset.train_on_eos, self.dataset.train_on_eot)
        if not (other_indices or train_on_inputs or trains_all_terminators):
            return self._annotate_branches(branches)

        # Everything but the replies is trained in the last branch, which must therefore hold the complete chat.
        full_text = renderer.template.render_messages(messages, chat.tools)
        trimmed_text = full_text.removesuffix(renderer.capabilities.trailing_text)
        if not branches or not (train_on_inputs or branches[-1].text.startswith(trimmed_text)):
            branches.append(BranchText(full_text, []))
        if train_on_inputs:
            *earlier_branches, last_branch = self._annotate_branches(branches)
            return [*earlier_branches, _include_inputs(last_branch, renderer, chat, messages)]

        terminators = (self.capabilities.terminator, self.tokenizer.eos_token, *self.config.eot_tokens)
        content_spans = locate_message_contents(renderer.template, chat, messages, full_text, terminators)
        replies = branches[-1].replies
        untrained_replies = [span for index, span in content_spans.items() if messages[index]["role"] == "assistant"]
        reply_spans = [(reply.start, reply.end) for reply in (replies if reply_indices else untrained_replies)]
        replies.extend(content_spans[index] for index in other_indices if index in content_spans)
        replies.sort()
        *earlier_branches, last_branch = self._annotate_branches(branches)
        terminator_spans = [
            (span.terminator_start, span.end)
            for index, span in content_spans.items()
            if not chat.train_flags[index]
            and self._get_terminator_policy(full_text[span.terminator_start : span.end]) == "all"
        ]
        trained_spans = sorted(last_branch.spans + terminator_spans)
        return [*earlier_branches, SpanAnnotatedText(last_branch.text, trained_spans, reply_spans=reply_spans)]

    @override
    def get_notices(self) -> list[str]:
        notices = [*self._notices, *self.reader.get_notices(), *self.escaper.get_notices()]
        for name in (*self.config.eot_tokens, *self.config.chat_template_kwargs):
            if name not in self.template.source and name not in self.terminators:
                notices.append(f"{name} is not in the template, and has no effect")
        if self.skipped_reply_count:
            notices.append(f"{self.skipped_reply_count:,} replies are empty or follow no question, and are not trained")
        for text in sorted(self.terminators - set(self.tokenizer.get_added_vocab()) - {""}):
            notices.append(f"{text} ends replies but is not one token of this model: generate with it as a stop string")
        return notices

    @override
    def get_metadata(self) -> dict[str, Any]:
        added_tokens = self.tokenizer.get_added_vocab()
        stop_token_ids = sorted(added_tokens[text] for text in self.terminators if text in added_tokens)
        # With these defaults, the saved template renders the prompts that training used.
        shared_arguments = (self._shared_arguments or {}).items()
        scalar_arguments = {name: value for name, value in shared_arguments if isinstance(value, str | int | float)}
        template_defaults = (
            self.config.chat_template_kwargs | self.default_renderer.get_shared_thinking_flags() | scalar_arguments
        )
        return {
            "chat_template": add_template_defaults(self.template.source, template_defaults),
            "stop_tokens": stop_token_ids,
        }

    def _get_terminator_policy(self, terminator: str) -> TerminatorRule:
        if terminator == self.eos_token:
            return self.dataset.train_on_eos
        return self.dataset.train_on_eot or self.dataset.train_on_eos

    def _annotate_branches(self, branches: list[BranchText]) -> list[SpanAnnotatedText]:
        """Return `branches` with a span for each reply, which includes its terminator if that is trained."""
        last_reply = next((branch.replies[-1] for branch in reversed(branches) if branch.replies), None)
        annotated = []
        for text, replies in branches:
            spans: list[Span] = []
            for reply in replies:
                terminator = text[reply.terminator_start : reply.end]
                self.terminators.add(terminator)
                policy = self._get_terminator_policy(terminator)
                trains_terminator = policy in ("turn", "all") or (policy == "last" and reply is last_reply)
                spans.append((reply.start, reply.end if trains_terminator else reply.terminator_start))
            annotated.append(SpanAnnotatedText(text, spans))
        return annotated


def _include_inputs(
    branch: SpanAnnotatedText, renderer: TurnRenderer, chat: Chat, messages: list[Message]
) -> SpanAnnotatedText:
    """Return `branch` with all its text trained except for the untrained replies, for `train_on_inputs`.

    `messages` are those of `chat` in the template's layout.
    """
    untrained_indices = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and not chat.train_flags[index]
    ]
    untrained_spans: list[Span] = []
    if untrained_indices:
        for text, replies in renderer.render_branches(messages, chat.tools, untrained_indices):
            if not branch.text.startswith(text[: replies[-1].end]):
                raise BadRowError("the chat template rewrites earlier turns, so train_on_inputs cannot mask a reply.")
            untrained_spans += [(reply.start, reply.end) for reply in replies]
    boundaries = sorted([0, *chain.from_iterable(untrained_spans), len(branch.text)])
    trained_spans = [(start, end) for start, end in zip(boundaries[::2], boundaries[1::2], strict=True) if start < end]
    return SpanAnnotatedText(branch.text, trained_spans, reply_spans=branch.spans or untrained_spans)
