"""Locates and copies the example configs and the DeepSpeed configs that are bundled with packtrain."""

import shutil
from pathlib import Path

from packtrain.errors import UserError


def get_resource_directory(name: str) -> Path:
    """Return the bundled directory `name`, which is inside the package in a wheel and at the root of a checkout."""
    package_directory = Path(__file__).parents[1] / name
    return package_directory if package_directory.is_dir() else Path(__file__).parents[3] / name


def copy_resources(output_directory: Path) -> list[Path]:
    """Copy the bundled configs to `output_directory` without overwriting any file, and return the new files."""
    copied_files = []
    try:
        for directory in map(get_resource_directory, ("examples", "deepspeed_configs")):
            for file in sorted(path for path in directory.rglob("*.*") if "__pycache__" not in path.parts):
                if not (destination := output_directory / file.relative_to(directory.parent)).exists():
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    copied_files.append(shutil.copyfile(file, destination))
    except OSError as error:
        raise UserError(f"cannot write to this directory: {error.strerror}.", str(output_directory)) from None
    return copied_files
