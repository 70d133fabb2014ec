"""Fine-tune language models from one YAML file."""

from packtrain.api import (
    check,
    doctor,
    evaluate,
    examples,
    export,
    inference,
    init,
    merge_lora,
    plan,
    preprocess,
    report,
    train,
)
from packtrain.errors import RunError, Stopped, UserError

__all__ = [
    "RunError",
    "Stopped",
    "UserError",
    "check",
    "doctor",
    "evaluate",
    "examples",
    "export",
    "inference",
    "init",
    "merge_lora",
    "plan",
    "preprocess",
    "report",
    "train",
]
