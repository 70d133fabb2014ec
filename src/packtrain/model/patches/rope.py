"""Makes an attention module's own `forward` run the fused rotary embedding kernel.

transformers has no extension point for `apply_rotary_pos_emb`, and the declared attention classes have dozens of
different `forward` methods. They all evaluate

    x * cos.unsqueeze(1) + rotate_half(x) * sin.unsqueeze(1)

so a hook replaces `cos` and `sin` with operands that overload those operators: `x * cos` returns the whole rotation
from one kernel, and the sine term adds nothing. `rotate_half(x)` is still computed, but it is discarded and has no
backward pass. For a tensor that no kernel supports, the operands compute the ordinary products.
"""

from dataclasses import dataclass
from typing import override

from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain.model.call_state import get_call_state
from packtrain.model.introspection import get_transformers_class_name
from packtrain.model.patches.base import ModelPatch
from packtrain.model.patches.families import ROPE_DIM_ATTRIBUTES
from packtrain.ops.rope import apply_rope, can_fuse_rope


class RopePatch(ModelPatch):
    """Registers the hooks that replace the rotary tables of an attention module during a packed forward pass."""

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        # With `device_map`, accelerate sets a `forward` on the instance that moves only real tensors between devices.
        return get_transformers_class_name(module) in ROPE_DIM_ATTRIBUTES and "forward" not in vars(module)

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        vars(module)["rope_hooks"] = _RopeHooks(module)
        return module

    @override
    def revert(self, module: nn.Module) -> None:
        for handle in vars(module).pop("rope_hooks").handles:
            handle.remove()


class _RopeHooks:
    def __init__(self, attention: nn.Module) -> None:
        self.rope_dim: int = getattr(attention, ROPE_DIM_ATTRIBUTES[type(attention).__name__])
        self.handles = [attention.register_forward_pre_hook(self._replace_argument, with_kwargs=True)]
        # A few families, such as Moshi, compute the tables inside the attention module.
        if rotary_embedding := getattr(attention, "rotary_emb", None):
            self.handles.append(rotary_embedding.register_forward_hook(self._replace_output))

    def _replace_argument(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        if isinstance(tables := kwargs.get("position_embeddings"), tuple):
            return args, kwargs | {"position_embeddings": self._wrap_tables(*tables)}
        return None

    def _replace_output(self, module: nn.Module, args: object, tables: tuple[Tensor, Tensor]) -> tuple[object, object]:
        return self._wrap_tables(*tables)

    def _wrap_tables(self, cos: Tensor, sin: Tensor) -> tuple[object, object]:
        if not get_call_state().uses_trie or cos.shape[-1] != self.rope_dim:
            return cos, sin
        return _Table(cos, _CosOperand(cos, sin)), _Table(sin, _SinOperand(cos, sin))


@dataclass(frozen=True)
class _Operand:
    """One of the tables `cos` and `sin`, both [1, nodes, rope_dim], after `unsqueeze(1)`."""

    cos: Tensor
    sin: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cos.unsqueeze(1).shape


class _CosOperand(_Operand):
    def __rmul__(self, heads: Tensor) -> Tensor:
        if can_fuse_rope(heads, self.cos, self.sin):
            return apply_rope(heads, self.cos, self.sin)
        return heads * self.cos.unsqueeze(1)


class _SinOperand(_Operand):
    def __rmul__(self, rotated_heads: Tensor) -> "Tensor | _Zero":
        # `rotated_heads` has the shape, dtype and device of `heads`, so both operands take the same branch.
        if can_fuse_rope(rotated_heads, self.cos, self.sin):
            return _Zero()
        return rotated_heads * self.sin.unsqueeze(1)


class _Zero:
    """An additive identity that, unlike the number 0, does not copy the other term."""

    def __radd__(self, tensor: Tensor) -> Tensor:
        return tensor


@dataclass(frozen=True)
class _Table:
    """Wraps `tensor`. Only `unsqueeze(1)` returns `operand`, so any other rotary formula receives plain tensors."""

    tensor: Tensor
    operand: _Operand

    def unsqueeze(self, dim: int) -> Tensor | _Operand:
        return self.operand if dim == 1 else self.tensor.unsqueeze(dim)

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        return self.tensor[index]

    def __getattr__(self, name: str) -> object:
        return getattr(self.tensor, name)
