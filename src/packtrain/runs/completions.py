"""Stores the sample completions that a run generates at each evaluation."""

from pathlib import Path

from packtrain.storage import atomic_io, ownership

Samples = list[dict[str, str]]

# Every samples file that packtrain writes starts with these bytes.
_HEADER = atomic_io.format_json({"steps": {}}).partition("{}")[0].encode()


def read_samples(output_directory: Path) -> dict[str, Samples]:
    """Return the samples by step. The keys are decimal strings."""
    return (atomic_io.read_json(_find_samples_file(output_directory)) or {}).get("steps", {})


def write_samples(output_directory: Path, step: int, samples: Samples) -> None:
    """Store `samples` as those of `step`, and drop those of later steps."""
    earlier_samples = {key: value for key, value in read_samples(output_directory).items() if int(key) < step}
    text = atomic_io.format_json({"steps": earlier_samples | {str(step): samples}})
    ownership.write_text(_find_samples_file(output_directory), text)


def delete_samples(output_directory: Path) -> None:
    ownership.delete_or_back_up(_find_samples_file(output_directory))


def _find_samples_file(output_directory: Path) -> Path:
    """Return samples.json, or packtrain_samples.json if that name is taken, as it may be by the run's dataset."""
    path = output_directory / "samples.json"
    fallback_path = output_directory / "packtrain_samples.json"
    if fallback_path.exists() or path.is_dir():
        return fallback_path
    if not path.exists():
        return path
    with path.open("rb") as file:
        return path if file.read(len(_HEADER)) == _HEADER else fallback_path
