"""Writes the model card, which lists a run's results, datasets and config."""

import json
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from packtrain.runs.history import RunHistory
from packtrain.storage import ownership

_SIGNATURE = "<!-- Written by packtrain. -->"
_README_FILE = "README.md"
_FALLBACK_FILE = "model_card.md"


def get_model_card_path(output_directory: Path) -> Path:
    """Return the path of the latest card, which the user may have edited since."""
    readme_path = output_directory / _README_FILE
    fallback_path = output_directory / _FALLBACK_FILE
    has_fallback = fallback_path.exists() and ownership.has_record(fallback_path)
    return fallback_path if has_fallback or not _is_card_or_absent(readme_path) else readme_path


def write_model_card(history: RunHistory) -> None:
    """Write the card to README.md, or to model_card.md if the user wrote or edited README.md."""
    text = _render_model_card(history)
    readme_path = history.directory / _README_FILE
    fallback_path = history.directory / _FALLBACK_FILE
    is_edited = readme_path.exists() and ownership.has_record(readme_path) and not ownership.is_owned(readme_path)
    target_path = fallback_path if is_edited or not _is_card_or_absent(readme_path) else readme_path
    if target_path == readme_path and ownership.has_record(fallback_path):
        ownership.delete_or_back_up(fallback_path)
        ownership.delete_record(fallback_path)
    ownership.write_text(target_path, text)


def _render_model_card(history: RunHistory) -> str:
    config = history.metadata["config"]
    base_model = config["base_model"]
    front_matter = {"library_name": "peft" if config["adapter"] else "transformers", "pipeline_tag": "text-generation"}
    if not Path(base_model).is_dir():
        front_matter["base_model"] = base_model
    model_description = f"a {config['adapter']} adapter for" if config["adapter"] else "a full fine-tune of"
    objective = (config.get("rl") or "").upper() or "supervised fine-tuning (SFT)"
    version = history.metadata["versions"]["packtrain"]
    dataset_rows = [
        (dataset["name"], dataset["format"], f"{dataset['read']:,}", f"{dataset['kept']:,}")
        for dataset in history.data_summary["sets"]
    ]
    blocks = [
        f"---\n{_format_yaml(front_matter)}\ntags: [packtrain]\n---",
        _SIGNATURE,
        f"# {_escape_markdown(history.name)}",
        f"This model is {model_description} {_escape_markdown(base_model)}. "
        f"It was trained with {objective} by packtrain {version}.",
        "## Results",
        _format_table([("Metric", "Value"), *history.format_results().items()]),
        "## Training data",
        _format_table([("Dataset", "Format", "Rows read", "Rows kept"), *dataset_rows]),
        "## Training config",
        textwrap.indent(_format_yaml(history.non_default_config), "    "),
    ]
    return "\n\n".join(blocks) + "\n"


def _format_yaml(values: Mapping[str, object]) -> str:
    """Return one `key: value` line for each entry. The values are JSON, which is valid YAML."""
    return "\n".join(f"{key}: {json.dumps(value)}" for key, value in values.items())


def _is_card_or_absent(path: Path) -> bool:
    return not path.is_file() or _SIGNATURE.encode() in path.read_bytes()


def _format_table(rows: list[tuple[str, ...]]) -> str:
    header, *body = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _escape_markdown(value: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(value.split()))
