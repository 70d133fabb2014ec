"""Classifies a field by its name: prompt, output, label, metadata and so on."""

import re
from enum import Enum
from functools import lru_cache


class FieldRole(Enum):
    """The purpose of a field. Each member's value lists the field names that have that role."""

    SYSTEM = "system system_prompt system_message system_instruction system_content sys_prompt"
    HISTORY = "history chat_history conversation_history"
    PROMPT = "instruction question prompt query problem request task_description"
    CONTEXT = "context schema passage document"
    CONTENT = "input text message sentence dialogue dialog review utterance tweet article content body email src"
    """The prompt, or its context if another field has the role PROMPT."""
    USER = "user human customer client patient"
    OUTPUT = "output response answer completion reply target summary solution translation tgt"
    ASSISTANT = "assistant agent bot chatbot gpt ai doctor"
    LABEL = "label intent sentiment class emotion polarity classification"
    CATEGORY = "category topic tag type genre rating star"
    OPTION = "option choice"
    STRUCTURE = "messages conversations conversation segments tools input_ids chosen rejected"
    """A list that a built-in format reads, such as messages or token IDs."""
    SOURCE = "source"
    """The origin of the row, or the text to translate if the row also has the field `target`."""
    NOTE = "note remark"
    """Text that is usually incidental. It is used only if the user chooses it."""
    METADATA = (
        "id uid uuid guid idx index no nr num number row date time timestamp datetime year created updated "
        "modified url link path file filename fname author username language lang locale split license version "
        "model dataset origin meta metadata count length offset hash unnamed"
    )


ANSWER_ROLES = (FieldRole.OUTPUT, FieldRole.ASSISTANT)
_ROLE_BY_NAME = {name: role for role in FieldRole for name in role.value.split()}
# A noun with one of these roles takes the role of the word before it, so answer_text is an output.
_GENERIC_ROLES = {FieldRole.CONTENT, FieldRole.USER, FieldRole.ASSISTANT}
_SPEAKER_ROLES = {FieldRole.USER: FieldRole.PROMPT, FieldRole.ASSISTANT: FieldRole.OUTPUT}


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a name in snake_case, camelCase or plain text. Digits are separators."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def is_known_name(name: str) -> bool:
    """Return whether the whole of `name`, and not only one of its words, has a role."""
    return _get_word_role("_".join(name.casefold().split())) is not None


@lru_cache(maxsize=1024)
def get_role(name: str) -> FieldRole | None:
    """Return the role of the field `name`. In a compound name, the last noun decides: question_id is metadata."""
    words = split_words(name)
    if role := _get_word_role("_".join(words)):
        return role
    if len(words) > 1 and (words[0] in ("id", "date", "num") or words[-1] in ("at", "on", "by")):
        return FieldRole.METADATA
    if "of" in words[1:]:
        words = words[: words.index("of", 1)]
    # The head is the role of the last word, and the modifier is that of the nearest earlier word with a role.
    *modifiers, head = [_get_word_role(word) for word in words] or [None]
    modifier = next((role for role in reversed(modifiers) if role), None)
    if words[-1:] == ["name"] and modifier in (FieldRole.LABEL, FieldRole.CATEGORY):
        return modifier
    if head in _GENERIC_ROLES and modifier not in (None, FieldRole.METADATA):
        return FieldRole.CONTENT if modifier is FieldRole.SOURCE else _SPEAKER_ROLES.get(modifier, modifier)
    if head is None:
        is_prefix = modifier in (FieldRole.OPTION, FieldRole.METADATA) and modifiers[0] is modifier
        return modifier if is_prefix else None
    if modifier is FieldRole.SYSTEM and head is FieldRole.PROMPT:
        return FieldRole.SYSTEM
    return None if head in (FieldRole.STRUCTURE, FieldRole.SYSTEM, FieldRole.HISTORY) else head


def _get_word_role(word: str) -> FieldRole | None:
    """Return the role of `word` or of its singular."""
    return _ROLE_BY_NAME.get(word) or _ROLE_BY_NAME.get(re.sub("s$", "", re.sub("ies$", "y", word)))
