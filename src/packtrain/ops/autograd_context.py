"""Types the `ctx` argument of autograd functions, whose attributes torch's own annotations omit."""

from typing import Protocol

from torch import Tensor


class AutogradContext(Protocol):
    """The members that torch provides. A function that stores other attributes declares them in a subprotocol."""

    saved_tensors: tuple[Tensor, ...]
    """An entry that was saved as None is None."""
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...
