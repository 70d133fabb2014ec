"""Selects the fastest `ForwardConfig` that reproduces the stock model's log-probabilities and gradients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain.branch import Branch
from packtrain.errors import UserError, format_exception
from packtrain.model.introspection import get_decoder_layers, get_weight, list_head_parameters
from packtrain.model.packed.causal_lm import AttentionMode, ForwardConfig, PackedBatch, PackedCausalLM
from packtrain.model.patches.base import PatchSet
from packtrain.ops.logprobs import compute_logprobs_from_logits
from packtrain.packing.trie import build_pack

# Each tolerance is several times the error that rounding alone causes.
# This one limits the mean absolute error of the log-probabilities, divided by their standard deviation.
LOGPROB_TOLERANCE = {"fp32": 2e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}
# This one limits the root mean square, over the weights, of each gradient's relative error.
GRADIENT_TOLERANCE = {"fp32": 1e-3, "tf32": 1e-1, "fp16": 1e-1, "bf16": 2e-1}
# Below fp32, the effect of rounding on a gradient depends on the model, so it is measured: the embeddings get relative
# noise of this size, and the tolerance is at least `_NOISE_MARGIN` times the resulting error of the stock gradient.
_ROUNDING_NOISE = {"tf32": 2**-10, "fp16": 2**-10, "bf16": 2**-7}
_NOISE_MARGIN = 3
_PROMPT_LENGTH = 4
_CPU_SAMPLE_LENGTH = 16
# On a GPU, a sample spans several tiles of the attention kernel.
_GPU_SAMPLE_LENGTH = 80
_COMPARED_ELEMENTS = 1 << 16
_ATTENTION_MODES: tuple[AttentionMode, ...] = ("shared", "packed", "stock")
_FUSED_LAYER_KERNELS = ("triton.attention", "triton.rms_norm", "triton.rope", "triton.linear", "triton.dropout")


def select_forward_config(
    model: PackedCausalLM,
    patches: PatchSet,
    kernels: Sequence[str],
    excluded: Mapping[str, str],
    *,
    max_length: int,
    precision: str,
) -> dict[str, str]:
    """Set `model.forward_config`, and return `excluded` plus the reason for each other option that was rejected.

    `patches` are reverted for the baseline, and `kernels` are the kernels to try. `max_length` is the length of the
    data's longest sample; if it is 0, only forward passes are compared.
    """
    model.eval()
    weights = _list_compared_weights(model) if max_length else []
    with _randomize_zeros(weights), torch.set_grad_enabled(bool(max_length)):
        search = _ForwardConfigSearch(_Probe(model, patches, weights, max_length, precision), kernels, excluded)
        model.set_forward_config(search.find_forward_config())
    return search.reasons


class _ForwardConfigSearch:
    """Finds the options that pass `probe`, and records in `reasons` why each other option is disabled."""

    def __init__(self, probe: "_Probe", kernels: Sequence[str], excluded: Mapping[str, str]) -> None:
        self.probe = probe
        self.kernels = tuple(name for name in kernels if name not in excluded)
        self.reasons = dict(excluded)

    def find_forward_config(self) -> ForwardConfig:
        reasons = self.reasons
        attention = next(mode for mode in _ATTENTION_MODES if mode not in reasons)
        config = ForwardConfig(attention, "chunked_head" not in reasons, kernels=self.kernels)
        self._exclude_dependents(config)
        config = replace(
            config, lean_last_layer="lean_last_layer" not in reasons, fused_layers="fused_layers" not in reasons
        )
        return self._enable_options_in_turn() if self.probe.find_error(config) else config

    def _enable_options_in_turn(self) -> ForwardConfig:
        """Start from the stock model and add one option at a time, to isolate the options that fail."""
        if not self._try_option("fast_modules", ForwardConfig("stock", chunked_head=False)):
            self.probe.patches.revert()
        config = ForwardConfig("stock", chunked_head=self._try_option("chunked_head", ForwardConfig("stock")))
        for attention in _ATTENTION_MODES[:-1]:
            if self._try_option(attention, candidate := replace(config, attention=attention)):
                config = candidate
                break
        self._exclude_dependents(config)
        if self._try_option("lean_last_layer", candidate := replace(config, lean_last_layer=True)):
            config = candidate
        config = self._add_kernels(config)
        self._exclude_dependents(config)
        if self._try_option("fused_layers", candidate := replace(config, fused_layers=True)):
            config = candidate
        return config

    def _exclude_dependents(self, config: ForwardConfig) -> None:
        """Disable the options that require an option which is already disabled."""
        if config.attention == "stock":
            self.reasons["lean_last_layer"] = "requires sample packing"
            self.reasons.setdefault("fused_layers", "requires sample packing")
        for name in _FUSED_LAYER_KERNELS:
            if name in self.reasons:
                self.reasons.setdefault("fused_layers", f"requires the {name} kernel")
        if "fast_modules" in self.reasons:
            self.reasons.setdefault("fused_layers", "requires fused modules")

    def _add_kernels(self, config: ForwardConfig) -> ForwardConfig:
        if not self.probe.find_error(replace(config, kernels=self.kernels)):
            return replace(config, kernels=self.kernels)
        for name in self.kernels:
            if self._try_option(name, candidate := replace(config, kernels=(*config.kernels, name))):
                config = candidate
        return config

    def _try_option(self, option: str, config: ForwardConfig) -> bool:
        """Return whether `config`, which adds `option`, passes the probe. If it does not, record the reason."""
        if error := self.reasons.get(option) or self.probe.find_error(config):
            self.reasons[option] = error
        return not error


class _Probe:
    """Compares a `ForwardConfig` with a baseline that is computed by the code of transformers, peft and torch."""

    def __init__(
        self, model: PackedCausalLM, patches: PatchSet, weights: Sequence[Tensor], max_length: int, precision: str
    ) -> None:
        """Compute the baseline with `patches` reverted. The gradients of `weights` are compared."""
        self.model = model
        self.patches = patches
        self.weights = weights
        self.max_length = max_length
        self.precision = precision
        embedding_weight = get_weight(model.get_input_embeddings())
        self.device = embedding_weight.device
        sample_length = _CPU_SAMPLE_LENGTH
        if embedding_weight.is_cuda:
            sample_length = max(min(_GPU_SAMPLE_LENGTH, max_length), _CPU_SAMPLE_LENGTH)
        branches = _build_branches(embedding_weight.shape[0], sample_length)
        self.branches = branches if max_length else branches[:1]
        patches.revert()
        try:
            self.expected_logprobs, self.expected_gradients = self._run_baseline(noise=0.0)
            self.gradient_tolerance = GRADIENT_TOLERANCE[precision]
            if weights and precision in _ROUNDING_NOISE:
                _, noisy_gradients = self._run_baseline(_ROUNDING_NOISE[precision])
                rounding_error = self._measure_gradient_error(noisy_gradients)
                self.gradient_tolerance = max(self.gradient_tolerance, _NOISE_MARGIN * rounding_error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UserError(
                f"the unmodified model's forward pass on text raised {format_exception(error)}", "base_model"
            ) from error
        patches.apply()

    def find_error(self, config: ForwardConfig) -> str | None:
        """Return how the model's results under `config` differ from the baseline, or None if they match."""
        try:
            self.model.set_forward_config(config)
            pack = PackedBatch.from_pack(build_pack([self.branches], config.layout), self.device)
            with self._capture_embeddings() as embeddings:
                logprobs = self.model(pack=pack, is_mean_loss=True)
            if config.attention != "stock" and (
                packing_error := self._find_packing_error(pack, config, logprobs, embeddings[0])
            ):
                return packing_error
            return self._compare_logprobs(logprobs.detach()) or self._compare_gradients(logprobs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # A model that was not written for `config` can raise any exception, and so can a kernel compiler.
            return f"the probe raised {format_exception(error)}"

    @contextmanager
    def _capture_embeddings(self, noise: float = 0.0) -> Iterator[list[Tensor]]:
        """Collect the embedding layer's outputs as leaf tensors, and perturb them with relative `noise`."""
        embeddings: list[Tensor] = []

        def capture_output(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            embeddings.append(output.detach().requires_grad_())
            unit_noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            return (embeddings[-1] * (1 + noise * unit_noise).to(output.device)).to(output.dtype)

        with self.model.get_input_embeddings().register_forward_hook(capture_output):
            yield embeddings

    def _find_packing_error(
        self, pack: PackedBatch, config: ForwardConfig, logprobs: Tensor, embeddings: Tensor
    ) -> str | None:
        """Return why the model cannot process a pack correctly, or None."""
        # The last segment's gradient must be exactly zero outside its own path, which detects a leak at any precision.
        trie = pack.trie
        last_segment_mask = pack.source_nodes[pack.inverse_indices] >= len(pack.tokens) - trie.segment_lengths[-1]
        (gradient,) = torch.autograd.grad(logprobs[last_segment_mask].sum(), embeddings, retain_graph=True)
        node_gradients = gradient[0].abs().sum(-1)
        node_gradients[trie.paths[-trie.path_lengths[-1] :]] = 0
        if node_gradients.any():
            return "the model mixes tokens outside attention, which would leak between packed samples"

        if not trie.requested_windows:
            return "the model does not use transformers' attention interface"

        # After a fork, a node's index in the pack is not its position. In 16 bits, rounding can mask that error.
        if config.attention == "shared":
            with torch.no_grad():
                if torch.equal(self.model(pack=replace(pack, positions=pack.positions // 2)), logprobs):
                    return "the model ignores position_ids"
        return _find_long_context_error(self.model.config.get_text_config(), trie.requested_windows, self.max_length)

    def _compare_logprobs(self, logprobs: Tensor) -> str | None:
        error = float((logprobs - self.expected_logprobs).abs().mean() / self.expected_logprobs.std())
        if error <= LOGPROB_TOLERANCE[self.precision]:
            return None
        return f"log-probabilities differ from the unmodified model's by {error:.2g} standard deviations"

    def _compare_gradients(self, logprobs: Tensor) -> str | None:
        error = self._measure_gradient_error(self._sample_gradients(logprobs))
        if error <= self.gradient_tolerance:
            return None
        return f"gradients differ from the unmodified model's by a relative error of {error:.2g}"

    def _measure_gradient_error(self, gradients: list[Tensor]) -> float:
        """Return the root mean square of the relative errors of `gradients`."""
        norms = torch.tensor([float(gradient.norm()) for gradient in self.expected_gradients])
        # The stock model's own gradient can overflow in fp16, where training has a loss scaler.
        if not (norms.any() and norms.isfinite().all()):
            return 0.0
        pairs = zip(gradients, self.expected_gradients, strict=True)
        errors = torch.tensor([float((actual - expected).norm()) for actual, expected in pairs])
        # The clamp prevents a gradient that is near zero, and thus mostly rounding error, from dominating the result.
        return float((errors / norms.clamp(min=norms.mean() / 100)).square().mean().sqrt())

    def _sample_gradients(self, logprobs: Tensor) -> list[Tensor]:
        """Return about `_COMPARED_ELEMENTS` evenly spaced elements of each weight's gradient."""
        if not self.weights:
            return []
        gradients = torch.autograd.grad(logprobs.sum(), self.weights, materialize_grads=True)
        # An odd stride reaches every column of a matrix whose width is a power of two.
        return [
            gradient.flatten()[:: gradient.numel() // _COMPARED_ELEMENTS | 1].to("cpu", torch.float32, copy=True)
            for gradient in gradients
        ]

    def _run_baseline(self, noise: float) -> tuple[Tensor, list[Tensor]]:
        """Return the log-probabilities and the gradients. Each sample is one row, without padding."""
        input_ids = torch.tensor(
            np.stack([branch.ids for branch in self.branches]), dtype=torch.long, device=self.device
        )
        with self._capture_embeddings(noise):
            logits = self.model(input_ids=input_ids, use_cache=False).logits[:, _PROMPT_LENGTH - 1 : -1]
        logprobs = compute_logprobs_from_logits(
            logits.flatten(0, 1).to(self.device), input_ids[:, _PROMPT_LENGTH:].flatten()
        )
        return logprobs.detach(), self._sample_gradients(logprobs)


def _list_compared_weights(model: PreTrainedModel) -> list[nn.Parameter]:
    """Return the trainable weights of the LM head, and of the first and last decoder layers that have any."""
    layers = [[weight for weight in layer.parameters() if weight.requires_grad] for layer in get_decoder_layers(model)]
    layers = [weights for weights in layers if weights]
    weight_groups = [*layers[:1], *layers[-1:], list_head_parameters(model)]
    selected_weights = [weight for weights in weight_groups for weight in weights if weight.requires_grad]
    if selected_weights:
        return list(dict.fromkeys(selected_weights))
    return [weight for weight in model.parameters() if weight.requires_grad][:16]


@contextmanager
def _randomize_zeros(weights: Sequence[Tensor]) -> Iterator[None]:
    """Temporarily randomize the all-zero `weights`. A new adapter's B is zero, which would mask most errors in LoRA."""
    zero_weights = [weight for weight in weights if not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zero_weights:
            weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight in zero_weights:
            weight.data.zero_()


def _build_branches(vocabulary_size: int, length: int) -> list[Branch]:
    """Return two samples of `length` tokens with a common prefix, and a third that shares nothing with them."""
    # Low ids are ordinary tokens in most models.
    samples = np.random.default_rng(0).integers(min(vocabulary_size, 2000), size=(3, length), dtype=np.int32)
    prefix_length = 3 * length // 8
    samples[1, :prefix_length] = samples[0, :prefix_length]
    return [Branch(ids, np.arange(length) >= _PROMPT_LENGTH) for ids in samples]


def _find_long_context_error(config: PreTrainedConfig, windows: set[int | None], max_length: int) -> str | None:
    """Return an incompatibility in `config` that only samples longer than the probe's would reveal, or None.

    `windows` has the sliding window sizes that the layers passed to the attention function.
    """
    if getattr(config, "attention_chunk_size", None):
        return "the model uses chunked attention (attention_chunk_size)"
    window = getattr(config, "sliding_window", None)
    has_sliding_layers = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and has_sliding_layers and window < max_length and not any(windows):
        return "the model does not pass sliding_window to its attention function"
    return None
