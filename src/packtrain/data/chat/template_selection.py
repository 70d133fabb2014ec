"""Selects a dataset's chat template: the config's, a built-in one from `templates/`, or the model's own."""

import re
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from packtrain.config.schema.data import TEMPLATE_FALLBACK_PREFIX, DataConfig, DatasetConfig
from packtrain.data.chat.errors import UnsupportedTemplateError
from packtrain.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# A template's name, and its source unless it is the model's own. This tuple is part of the data cache's key.
TemplateRequest = tuple[str, str | None]

# The built-in templates, each of which is `templates/{family}.jinja`, and the marker that ends their turns.
_TERMINATOR_BY_FAMILY = {
    "chatml": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "mistral": None,
    "phi": "<|end|>",
    "alpaca": None,
}
_FAMILY_ALIASES = {"phi_3": "phi", "phi3": "phi", "mistral_v1": "mistral", "inst": "mistral"}
# In a run with legacy rows, these names selected the model's own template.
_NAMES_WITHOUT_LEGACY_TEMPLATE = ("alpaca", "inst")
# For the template names that are not built in, as a pattern: the strings that such a model's own template contains.
_FAMILY_SIGNATURES = {
    r"aya|cohere\w*|command_a\w*": ("<|START_OF_TURN_TOKEN|>",),
    r"deepseek\w*": ("<\uff5cAssistant\uff5c>",),
    r"exaone\w*": ("[|assistant|]",),
    r"falcon_h1": ("<|im_start|>", "<tool_call>"),
    r"gemma[23]\w*": ("<start_of_turn>",),
    r"gemma4\w*": ("<|turn>",),
    r"jamba": ("<|bom|>",),
    r"llama3\w+": ("<|start_header_id|>",),
    r"llama4": ("<|header_start|>",),
    r"mistral_v[23]\w*|pixtral": ("[INST]",),
    r"mistral_v7\w*": ("[SYSTEM_PROMPT]",),
    r"phi_35": ("<|user|>", "<|end|>"),
    r"phi_4": ("<|im_sep|>",),
    r"qwen_25": ("<|im_start|>", "You are Qwen"),
    r"qwen2_vl": ("<|im_start|>", "<|vision_start|>"),
    r"qwen3\w*|nemotron_h": ("<|im_start|>", "<think>", "<tool_response>"),
}


def get_requested_template(config: DataConfig, dataset: DatasetConfig) -> TemplateRequest:
    """Return the template that `dataset` asks for, or else the one that `config` asks for."""
    section = dataset if dataset.chat_template or dataset.chat_template_jinja else config
    if jinja := section.chat_template_jinja:
        if "{{" in jinja or "{%" in jinja:
            return "jinja", jinja
        try:
            return "jinja", Path(jinja).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError):
            raise UserError(f"{jinja[:80]} is neither a template nor a UTF-8 file.", "chat_template_jinja") from None
    name = section.chat_template or "tokenizer_default"
    if config.has_legacy_rows and name in _NAMES_WITHOUT_LEGACY_TEMPLATE:
        return name, None
    family = _get_template_family(name)
    if family not in _TERMINATOR_BY_FAMILY:
        return name, None
    return name, (files(__package__) / "templates" / f"{family}.jinja").read_text()


def choose_template(
    request: TemplateRequest, tokenizer: "PreTrainedTokenizerFast", with_tools: bool
) -> tuple[str, list[str]]:
    """Return the source of the template for `request`, and the notices about that choice.

    If the model has several named templates, `with_tools` selects "tool_use" in preference to "default".
    """
    name, text = request
    model_template = tokenizer.chat_template
    if isinstance(model_template, dict):
        key = "tool_use" if with_tools and "tool_use" in model_template else "default"
        model_template = model_template.get(key)
    if model_template and (text is None or name.startswith(TEMPLATE_FALLBACK_PREFIX)):
        if name.startswith("tokenizer_default"):
            return model_template, []
        return model_template, [f"no built-in template is called {name}, so the model's own is used"]
    if text is None:
        families = ", ".join(_TERMINATOR_BY_FAMILY)
        raise UnsupportedTemplateError(
            f"the model has no chat template of its own. Set chat_template to one of {families}.", "chat_template"
        )
    terminator = _TERMINATOR_BY_FAMILY.get(_get_template_family(name))
    if terminator and terminator not in tokenizer.get_added_vocab():
        # Generation can only stop on a single token.
        notice = f"{terminator} is not a token of this model, so replies end with {tokenizer.eos_token} after it"
        return "{%- set after_reply = eos_token -%}\n" + text, [notice]
    return text, []


def require_template_family(request: TemplateRequest, source: str) -> None:
    """Raise UserError if `source`, the model's own template, does not belong to the family that `request` names."""
    name, text = request
    if text is not None or name == "tokenizer_default" or name.startswith(TEMPLATE_FALLBACK_PREFIX):
        return
    for pattern, signature in _FAMILY_SIGNATURES.items():
        if re.fullmatch(pattern, name) and all(marker in source for marker in signature):
            return
    raise UserError(
        f'"{name}" is not built in, and the model\'s own template is not known to be of that family. Set chat_template '
        f"to tokenizer_default for the model's own, or to one of {', '.join(_TERMINATOR_BY_FAMILY)}, or give the "
        "template in chat_template_jinja.",
        "chat_template",
    )


def _get_template_family(name: str) -> str:
    return _FAMILY_ALIASES.get(name, name.removeprefix(TEMPLATE_FALLBACK_PREFIX))
