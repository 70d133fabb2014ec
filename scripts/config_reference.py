"""Writes the config reference, the table of axolotl's keys, and the JSON Schema for editors."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from packtrain.config.axolotl import LIMITS, NOT_NEEDED, REFUSED, TRANSLATED
from packtrain.config.data import DatasetConfig, FieldMapping, SpecialTokens
from packtrain.config.fsdp import UNNEEDED, FsdpConfig
from packtrain.config.model import BitsAndBytesSettings
from packtrain.config.schema import Config
from packtrain.config.section import Section

DOCS = Path(__file__).parents[1] / "docs"


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def table(model: type[Section]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        value = field.get_default(call_default_factory=True)
        if field.is_required():
            default = "required"
        elif value in (None, (), {}, "") or isinstance(value, Section):
            default = ""
        else:
            default = f"`{str(list(value) if isinstance(value, tuple) else value).lower()}`".replace("'", "")
        options = choices(field.annotation)
        listed = f" One of {', '.join(f'`{option}`' for option in options)}." if len(options) > 1 else ""
        lines.append(f"| `{name}` | {default} | {' '.join((field.description or '').split())}{listed} |")
    return "\n".join(lines)


def reference() -> str:
    sections = {
        "Top level": Config,
        "Each data set": DatasetConfig,
        "A field mapping": FieldMapping,
        "`special_tokens`": SpecialTokens,
        "`bnb_config_kwargs`": BitsAndBytesSettings,
        "`fsdp_config`": FsdpConfig,
    }
    return (
        "# Config keys\n\nGenerated from the schema by `python scripts/config_reference.py`. "
        "[Configs and commands](config.md) has the rules, and [axolotl's keys](axolotl-keys.md) the other keys.\n"
    ) + "".join(f"\n## {title}\n\n{table(model)}\n" for title, model in sections.items())


def by_reason(reasons: dict[str, str]) -> str:
    rows = [
        f"| {reason} | {', '.join(f'`{key}`' for key in reasons if reasons[key] == reason)} |"
        for reason in dict.fromkeys(reasons.values())
    ]
    return "\n".join(["| Reason | Keys |", "|---|---|", *rows])


def axolotl_keys() -> str:
    sharding = {f"fsdp_config.{key}": "FSDP2 is always used, and set up by packtrain" for key in sorted(UNNEEDED)}
    parts = [
        "# axolotl's keys",
        "Generated from `config/axolotl.py` by `python scripts/config_reference.py`. A key with no value passes.",
        "## Honoured",
        "Every key in [Config keys](config-keys.md).",
        "## Translated",
        "\n".join(
            ["| Key | Means |", "|---|---|", *(f"| `{key}` | {each.meaning} |" for key, each in TRANSLATED.items())]
        ),
        "A fractional `warmup_steps` is `warmup_ratio`, a mapping under `tokens` is `special_tokens`, and\n"
        "`gradient_checkpointing: unsloth` or `offload_disk` is `offload`.",
        "## Not needed",
        "These are accepted, and named in one notice.",
        by_reason(NOT_NEEDED | sharding),
        "Some values of them are refused:",
        "\n".join(f"- `{key}`: {reason}." for key, (_, reason) in LIMITS.items()),
        "## Refused",
        "These pass when they are switched off: false, 0, or a parallel size of 1.",
        by_reason(REFUSED),
    ]
    return "\n\n".join(parts) + "\n"


def json_schema() -> str:
    """As the loader reads a file: any key may be empty, and axolotl's accepted keys pass."""
    schema = Config.model_json_schema()
    accepted = {key: each.meaning for key, each in TRANSLATED.items()} | {
        key: f"Not needed: {reason}." for key, reason in NOT_NEEDED.items()
    }
    prefixes = {"Config": "", "DatasetConfig": "datasets[].", "BitsAndBytesSettings": "bnb_config_kwargs."}
    for section in (schema, *schema["$defs"].values()):
        keys = section["properties"]
        for key, entry in keys.items():
            notes = {name: entry.pop(name) for name in ("description", "default") if name in entry}
            entry.pop("title", None)
            keys[key] = notes | {"anyOf": [{"type": "null"}, entry]}
        if (prefix := prefixes.get(section["title"])) is not None:
            own = {key.removeprefix(prefix): text for key, text in accepted.items() if key.startswith(prefix)}
            keys |= {key: {"description": text} for key, text in own.items() if "." not in key}
        # FSDP's keys have two spellings.
        section["additionalProperties"] = section["title"] == "FsdpConfig" or {"enum": [None, False]}
    return json.dumps(schema, indent=1) + "\n"


def pages() -> dict[Path, str]:
    names = {"config-keys.md": reference, "axolotl-keys.md": axolotl_keys, "config.schema.json": json_schema}
    return {DOCS / name: render() for name, render in names.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
