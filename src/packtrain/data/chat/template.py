"""Renders a chat template exactly as `apply_chat_template` does, and adds defaults to its source."""

import copy
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from packtrain.config.schema.data import DataConfig
from packtrain.data.chat.errors import UnsupportedTemplateError
from packtrain.data.chat.message_content import Message
from packtrain.data.readers.rows import BadRowError
from packtrain.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Text that looks like a control token, such as <|im_end|> or [/INST].
_MARKER_PATTERN = r"</?[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


def add_template_defaults(source: str, values: Mapping[str, Any]) -> str:
    """Return the template `source` with `values` as the defaults of its variables."""
    prologue = "".join(
        f"{{%- if {name} is not defined -%}}{{%- set {name} = {to_jinja_literal(value)} -%}}{{%- endif -%}}"
        for name, value in values.items()
        if name.isidentifier()
    )
    return source if source.startswith(prologue) else prologue + source


def add_default_system_message(source: str, message: str | None) -> str:
    """Return the template `source`, changed to put `message` before a chat that has no system message."""
    prefix = (
        "{%- if messages[0]['role'] not in ('system', 'developer') -%}"
        f"{{%- set messages = [{{'role': 'system', 'content': {to_jinja_literal(message)}}}] + messages | list -%}}"
        "{%- endif -%}"
    )
    return source if not message or prefix in source else prefix + source


def to_jinja_literal(value: object) -> str:
    """Return `value` as a Jinja literal. Jinja accepts JSON's strings, numbers and booleans."""
    return json.dumps(value, ensure_ascii=False)


class ChatTemplate:
    """The compiled template `source`, with the special tokens of `tokenizer` and the variables that `config` sets."""

    def __init__(self, source: str, tokenizer: "PreTrainedTokenizerFast", config: DataConfig) -> None:
        # This is transformers' sandboxed environment. Its public wrapper copies every chat and reads the system clock.
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self._compiled = _compile_jinja_template(source)
        except TemplateSyntaxError as error:
            raise UserError(f"line {error.lineno} of the template: {error.message}", "chat_template") from None
        self.source = source
        self.arguments = config.chat_template_kwargs
        self._variables = {
            **self._compiled.globals,
            "strftime_now": datetime.combine(config.chat_template_date, time()).strftime,
            "documents": None,
            **tokenizer.special_tokens_map,
            **self.arguments,
        }
        nonstandard_tokens = [
            token for token in tokenizer.get_added_vocab() if token.strip() and not re.fullmatch(_MARKER_PATTERN, token)
        ]
        used_tokens = [token for token in nonstandard_tokens if token in source or token == tokenizer.eos_token]
        self.marker_pattern = re.compile(
            "|".join([*map(re.escape, [*config.eot_tokens, *used_tokens]), _MARKER_PATTERN])
        )
        """Matches a control token, whether or not this tokenizer has it."""

    def require_system_message(self, message: str | None) -> None:
        """Raise UserError if the template rejects or omits `message`, the value of `default_system_message`."""
        if not message:
            return
        with suppress(BadRowError):
            if message.strip() in self.render_messages([{"role": "user", "content": "?"}], add_generation_prompt=True):
                return
        raise UnsupportedTemplateError(
            "the chat template does not render system messages. "
            "Use a template that does, such as chat_template: chatml.",
            "default_system_message",
        )

    def bind_arguments(self, arguments: Mapping[str, Any]) -> "ChatTemplate":
        """Return a copy in which a row's `arguments` override `chat_template_kwargs`."""
        bound = copy.copy(self)
        bound.arguments = {**self.arguments, **arguments}
        bound._variables = {**self._variables, **arguments}
        return bound

    @cached_property
    def variable_names(self) -> set[str]:
        """Every variable that the template reads."""
        from jinja2.nodes import Name

        syntax_tree = self._compiled.environment.parse(self.source)
        return {node.name for node in syntax_tree.find_all(Name) if node.ctx == "load"}

    def render_messages(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        thinking_flags: Mapping[str, bool] | None = None,
    ) -> str:
        """Return the rendering of `messages`. Raise BadRowError if the template fails on them."""
        variables = {**self._variables, **(thinking_flags or {})}
        variables.update(messages=messages, tools=tools, add_generation_prompt=add_generation_prompt)
        try:
            return "".join(self._compiled.root_render_func(self._compiled.new_context(variables, shared=True)))
        except Exception as error:
            # A template is a program, so it can raise any exception.
            first_line = str(error).strip().partition(os.linesep)[0]
            raise BadRowError(f"the chat template failed: {first_line[:200]}") from None
