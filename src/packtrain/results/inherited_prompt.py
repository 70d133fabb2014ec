"""Derives a new run's chat template from the prompt format that its starting model was trained on."""

from pathlib import Path

from packtrain.data.formats.prompt_template import add_prompt, remove_prompt
from packtrain.runs.model_lookup import list_recorded_datasets, read_run_metadata


def get_prompt_keys(model: str) -> dict[str, str]:
    """Return the config keys that apply the training prompt of `model`, if its saved template lacks that prompt."""
    directory = Path(model).expanduser()
    run_metadata = read_run_metadata(directory)
    template_path = directory / "chat_template.jinja"
    if "data" not in run_metadata or not template_path.is_file():
        return {}
    saved_template = template_path.read_text(encoding="utf-8")
    datasets = zip(list_recorded_datasets(run_metadata), run_metadata["data"]["sets"], strict=False)
    dataset = next((dataset for dataset, description in datasets if description["chat"]), None)
    if dataset is None or remove_prompt(saved_template) != saved_template:
        return {}
    template = add_prompt(saved_template, dataset)
    return {} if template == saved_template else {"chat_template_jinja": template}
