"""Renders an Ollama Modelfile.

Ollama needs a Go template. It is derived by rendering prompts with placeholders, and splitting the text around them.
"""

import json
import re

from packtrain.data.formats.prompt_template import QUESTION_PLACEHOLDER, SYSTEM_PLACEHOLDER
from packtrain.data.readers.rows import BadRowError
from packtrain.results.saved_model import SavedModel

_REPLY_PLACEHOLDER = "\ue005"
_FOLLOW_UP_PLACEHOLDER = "\ue006"
_IS_LAST_MESSAGE = "eq (len (slice $.Messages $i)) 1"


def render_modelfile(saved_model: SavedModel, gguf_file_name: str, context_length: int, add_bos: bool) -> str:
    """Return the Modelfile for `gguf_file_name`. `add_bos` says whether llama.cpp adds the BOS token itself."""
    tokenizer = saved_model.tokenizer.hf_tokenizer
    stop_strings = [
        *tokenizer.convert_ids_to_tokens(saved_model.generation_config.eos_token_id),
        *saved_model.prompt_builder.stop_strings,
    ]
    return "\n".join(
        [
            "# Written by packtrain. In this directory, run: ollama create NAME",
            f"FROM ./{gguf_file_name}",
            f'TEMPLATE """{_build_go_template(saved_model, tokenizer.bos_token if add_bos else "")}"""',
            *(
                f'PARAMETER stop "{stop}"'
                for stop in dict.fromkeys(stop_strings)
                if stop and not re.search(r'["\n]', stop)
            ),
            f"PARAMETER num_ctx {context_length}",
            # Ollama applies a repetition penalty by default.
            "PARAMETER repeat_penalty 1\n",
        ]
    )


def _build_go_template(saved_model: SavedModel, bos_token: str) -> str:
    """Return the model's prompt format as a Go template, without a leading `bos_token`."""

    def render_prompt(*contents: str) -> str:
        roles = {SYSTEM_PLACEHOLDER: "system", _REPLY_PLACEHOLDER: "assistant"}
        messages = [{"role": roles.get(content, "user"), "content": content} for content in contents]
        return saved_model.prompt_builder.render_prompt(messages).removeprefix(bos_token)

    single_turn = render_prompt(QUESTION_PLACEHOLDER)
    multi_turn = None
    if saved_model.prompt_builder.supports_multi_turn:
        multi_turn = render_prompt(QUESTION_PLACEHOLDER, _REPLY_PLACEHOLDER, _FOLLOW_UP_PLACEHOLDER)
    try:
        system_single_turn = render_prompt(SYSTEM_PLACEHOLDER, QUESTION_PLACEHOLDER)
    except BadRowError:
        system_single_turn = single_turn
    system_multi_turn = multi_turn
    if SYSTEM_PLACEHOLDER not in system_single_turn:
        # The format has no system prompt, so one is put before the first question.
        system_single_turn = single_turn.replace(
            QUESTION_PLACEHOLDER, f"{SYSTEM_PLACEHOLDER}\n\n{QUESTION_PLACEHOLDER}", 1
        )
    elif multi_turn:
        rendered = render_prompt(SYSTEM_PLACEHOLDER, QUESTION_PLACEHOLDER, _REPLY_PLACEHOLDER, _FOLLOW_UP_PLACEHOLDER)
        # If the chat template moves the system prompt to the last question, the Go template keeps it at the first.
        system_multi_turn = rendered if SYSTEM_PLACEHOLDER in rendered.partition(_REPLY_PLACEHOLDER)[0] else multi_turn
    system_loop = _build_message_loop(system_single_turn, system_multi_turn)
    return f"{{{{ if .System }}}}{system_loop}{{{{ else }}}}{_build_message_loop(single_turn, multi_turn)}{{{{ end }}}}"


def _build_message_loop(single_turn: str, multi_turn: str | None) -> str:
    """Return a Go template from the prompts for one question, and for a question, a reply and a follow-up."""
    prefix, *_, suffix = single_turn.split(QUESTION_PLACEHOLDER)
    # A format may repeat the question.
    question = _translate_text(single_turn.removeprefix(prefix).removesuffix(suffix))
    if multi_turn is None:
        body = f"{{{{ if {_IS_LAST_MESSAGE} }}}}{question}{_translate_text(suffix)}{{{{ end }}}}"
    else:
        before_reply, _, after_reply = multi_turn.rpartition(QUESTION_PLACEHOLDER)[2].partition(_REPLY_PLACEHOLDER)
        before_follow_up = after_reply.partition(_FOLLOW_UP_PLACEHOLDER)[0]
        body = (
            f'{{{{ if eq .Role "assistant" }}}}{{{{ .Content }}}}{_translate_text(before_follow_up)}'
            f'{{{{ else if ne .Role "system" }}}}{question}{{{{ if {_IS_LAST_MESSAGE} }}}}{_translate_text(suffix)}'
            f"{{{{ else }}}}{_translate_text(before_reply)}{{{{ end }}}}{{{{ end }}}}"
        )
    return f"{_translate_text(prefix)}{{{{ range $i, $_ := .Messages }}}}{body}{{{{ end }}}}"


def _translate_text(text: str) -> str:
    """Return `text` as Go string constants, with variables in place of its placeholders."""
    variables = {SYSTEM_PLACEHOLDER: "$.System", QUESTION_PLACEHOLDER: ".Content"}
    parts = filter(None, re.split(f"([{SYSTEM_PLACEHOLDER}{QUESTION_PLACEHOLDER}])", text))
    return "".join(f"{{{{ {variables.get(part) or json.dumps(part, ensure_ascii=False)} }}}}" for part in parts)
