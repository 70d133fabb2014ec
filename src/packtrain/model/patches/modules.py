"""Defines modules that run packtrain's operators, with the parameter names of the modules that they replace."""

from typing import cast, override

from peft.tuners import lora
from peft.utils import TrainableTokensWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packtrain.model.introspection import get_weight
from packtrain.ops.linear import GateInput, LoraWeights, Projection, apply_linear
from packtrain.ops.logprobs import LogitTransform, compute_chunked_logprobs
from packtrain.ops.quantization import Dequantizer
from packtrain.ops.rms_norm import apply_rms_norm


class FastLinear(nn.Linear):
    """Replaces a plain or quantized linear layer, and shares its parameters."""

    use_stock = False
    """Whether to run torch's own matrix product, as the probe's baseline does."""

    def __init__(self, layer: nn.Linear, dequantizer: Dequantizer | None = None) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        self.dequantizer = dequantizer

    def get_projection(self) -> Projection:
        return Projection(self.weight, self.bias, None, self.dequantizer)

    @override
    def forward(self, input: Tensor, gate: GateInput | None = None) -> Tensor:
        if not self.use_stock:
            return apply_linear(input, *self.get_projection(), gate)
        if self.dequantizer:
            # Without checkpointing, autograd would save every layer's dequantized weight.
            return checkpoint(self._apply_dequantized_weight, input, self.dequantizer, use_reentrant=False)
        return super().forward(input)

    def _apply_dequantized_weight(self, input: Tensor, dequantizer: Dequantizer) -> Tensor:
        return nn.functional.linear(input, dequantizer(self.weight).to(input.dtype), self.bias)


class ChunkedHead(nn.Linear):
    """An LM head that computes log-probabilities in one module call, around which FSDP and ZeRO-3 gather its weight."""

    def __init__(self, layer: nn.Linear, logit_transform: LogitTransform) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        self.logit_transform = logit_transform

    @override
    def forward(
        self,
        input: Tensor,
        targets: Tensor | None = None,
        return_top1: bool = False,
        loss_weights: Tensor | None = None,
    ) -> Tensor:
        """Return the log-probabilities of `targets`, [rows], given `input`, [rows, hidden_size].

        Without `targets`, return the untransformed logits, as `nn.Linear` does.
        """
        device = self.weight.device
        if targets is None:
            return super().forward(input.to(device))
        return compute_chunked_logprobs(
            input.to(device),
            self.weight,
            self.bias,
            targets.to(device),
            self.logit_transform,
            return_top1,
            loss_weights,
        )


class FusedLora(lora.Linear):
    """peft's LoRA layer, with the same parameter names, computed as one operator."""

    use_stock = False
    """Whether to run peft's own code, as the probe's baseline does."""

    def get_projection(self, with_dropout: bool = True) -> Projection:
        (name,) = self.active_adapters
        dropout = getattr(self.lora_dropout[name], "p", 0.0) if with_dropout else 0.0
        adapter = LoraWeights(get_weight(self.lora_A[name]), get_weight(self.lora_B[name]), self.scaling[name], dropout)
        return cast(FastLinear, self.base_layer).get_projection()._replace(lora=adapter)

    @override
    def forward(self, x: Tensor, gate: GateInput | None = None) -> Tensor:
        if self.use_stock:
            return super().forward(x)
        if self.disable_adapters or self.merged:
            return self.base_layer(x, gate)
        return apply_linear(x, *self.get_projection(self.training), gate)


class GatedMlp(nn.Module):
    """Llama's MLP, with the activation and gating fused into `down_proj`.

    Each projection remains a module call, because ZeRO-3 gathers weights around those calls.
    """

    def __init__(self, mlp: nn.Module, activation: str) -> None:
        super().__init__()
        self.gate_proj = mlp.get_submodule("gate_proj")
        self.up_proj = mlp.get_submodule("up_proj")
        self.down_proj = mlp.get_submodule("down_proj")
        self.activation = activation

    @override
    def forward(self, x: Tensor) -> Tensor:
        gate = GateInput(self.gate_proj(x), self.activation)
        return self.down_proj(self.up_proj(x), gate)


class FastRMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float, weight_offset: float = 0.0) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon
        self.weight_offset = weight_offset

    @override
    def forward(self, hidden_states: Tensor) -> Tensor:
        return apply_rms_norm(hidden_states.to(self.weight.device), self.weight, self.epsilon, self.weight_offset)


def is_chunked_head(head: object) -> bool:
    """Return whether `head` is a `ChunkedHead`, or peft's wrapper that trains all or some rows of one."""
    return isinstance(getattr(head, "original_module", head), ChunkedHead)


def compute_head_logprobs(
    head: nn.Module, hidden: Tensor, targets: Tensor, return_top1: bool, loss_weights: Tensor | None
) -> Tensor:
    """Return the log-probabilities of `targets` under `head`, for which `is_chunked_head` must be true."""
    if not isinstance(head, TrainableTokensWrapper):
        return head(hidden, targets, return_top1, loss_weights)
    # The wrapper's own `forward` would compute the logits of the whole pack.
    original_head = cast(ChunkedHead, head.original_module)
    weight = head.token_adapter.get_merged_weights(head.token_adapter.active_adapters)
    return compute_chunked_logprobs(
        hidden.to(weight.device),
        weight,
        original_head.bias,
        targets.to(weight.device),
        original_head.logit_transform,
        return_top1,
        loss_weights,
    )
