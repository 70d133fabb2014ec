"""Notifies the trainer of the points in Trainer's start-up that have no public method to override."""

from collections.abc import Callable
from typing import override

from transformers import TrainerCallback


class LifecycleCallback(TrainerCallback):
    def __init__(self, on_model_wrapped: Callable[[], None], before_first_step: Callable[[], None]) -> None:
        """`on_model_wrapped` runs after the checkpoint is loaded. `before_first_step` runs only if a step is left."""
        self.on_model_wrapped = on_model_wrapped
        self.before_first_step = before_first_step

    @override
    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.on_model_wrapped()

    @override
    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self.before_first_step()
