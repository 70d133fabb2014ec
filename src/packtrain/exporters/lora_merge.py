"""Merges a LoRA adapter into its base model one weight at a time, while the other weights stay on disk."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from packtrain.config.normalize import RunSpec
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError, format_exception
from packtrain.model.auto_config import resolve_model
from packtrain.model.embeddings import resize_vocabulary
from packtrain.model.introspection import get_decoder_layers, untie_config
from packtrain.model.loading import translate_load_errors
from packtrain.model.quantization import build_quantization_kwargs, find_quantized_weights, simulate_quantization
from packtrain.runtime.device import DTYPES
from packtrain.runtime.memory import enable_heap_retention

# The heap retains this many fp32 copies of the largest weight. Page faults would cost more than the arithmetic.
_WORKING_COPIES = 4


class LazyMergedModel:
    """A model whose weights are read, upcast to fp32 and merged on demand.

    transformers memory-maps a checkpoint if no dtype changes, so construction reads almost nothing.
    """

    def __init__(self, spec: RunSpec, directory: Path, tokenizer: ModelTokenizer | None) -> None:
        """`directory` holds an adapter if the run's `tokenizer` is given, and otherwise a full model."""
        self.spec = spec
        model_name = spec.config.base_model if tokenizer else str(directory)
        with translate_load_errors(model_name):
            model_config, model_class = resolve_model(model_name, spec.config, apply_overrides=bool(tokenizer))
            is_prequantized = bool(getattr(model_config, "quantization_config", None))
            self.model = model_class.from_pretrained(
                model_name,
                config=model_config,
                revision=spec.config.revision_of_model or "main",
                dtype="auto",
                device_map={"": "cpu"},
                **(build_quantization_kwargs(spec, model_config, DTYPES[spec.precision]) if is_prequantized else {}),
            )
            if getattr(self.model, "is_quantized", False):
                if self.model.quantization_method != "bitsandbytes":
                    raise ValueError("only bitsandbytes weights can be dequantized for a merge")
                self.model.dequantize()
        if tokenizer:
            resize_vocabulary(self.model, spec, tokenizer)
        self._quantized_weights = {}
        if tokenizer and spec.config.quantization and not is_prequantized:
            self._quantized_weights = find_quantized_weights(self.model, spec)
        self._weights: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self._adapter_layers: dict[str, list[Any]] = defaultdict(list)
        self._adapted_model = self._load_adapter(directory) if tokenizer else self.model
        self._adapted_model.eval()
        self._resolve_tied_weights()
        max_weight_bytes = max(shape.numel() for shape in self.shapes.values()) * torch.float32.itemsize
        enable_heap_retention(_WORKING_COPIES * max_weight_bytes)

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: weight.shape for name, weight in self._weights.items()}

    def iter_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each merged weight with its name, in the order of `shapes`. Floating-point weights are in fp32.

        This marks the adapter's layers as merged, so the model cannot be used afterwards.
        """
        for name, weight in self._weights.items():
            with torch.no_grad(), self._upcast_weights([weight]):
                for layer in self._adapter_layers[name]:
                    layer.merge()
                merged = weight.detach()
            if not merged.sum().isfinite():
                raise UserError(f"{name} is not finite once it is merged.", "adapter")
            yield name, merged

    @torch.no_grad()
    def compute_logits(self, input_ids: list[int]) -> Tensor:
        """Return the fp32 logits for `input_ids`, with shape [tokens, vocab_size].

        Each decoder layer, and each module outside the layers, is upcast only during its own forward pass.
        """
        layers = get_decoder_layers(self.model)
        covered_modules = {module for layer in layers for module in layer.modules()}
        upcast_modules = list(layers)
        for module in self.model.modules():
            is_wrapper = isinstance(module, BaseTunerLayer | ModulesToSaveWrapper | TrainableTokensWrapper)
            if module not in covered_modules and (is_wrapper or any(True for _ in module.parameters(recurse=False))):
                upcast_modules.append(module)
                covered_modules.update(module.modules())
        with ExitStack() as hooks, ExitStack() as upcast_stack:

            def upcast_module(module: nn.Module, inputs: object) -> None:
                upcast_stack.enter_context(self._upcast_weights([*module.parameters()]))

            for module in upcast_modules:
                hooks.enter_context(module.register_forward_pre_hook(upcast_module))
                hooks.enter_context(module.register_forward_hook(lambda *_: upcast_stack.close()))
            return self._adapted_model(input_ids=torch.tensor([input_ids]), use_cache=False).logits[0]

    @contextmanager
    def _upcast_weights(self, weights: list[Tensor]) -> Iterator[None]:
        """Temporarily replace `weights` with fp32 copies. A weight that training quantized gets the same rounding."""
        originals = [(weight, weight.data) for weight in weights if weight.is_floating_point()]
        try:
            for weight, data in originals:
                if weight in self._quantized_weights:
                    data = simulate_quantization(data, self.spec, self._quantized_weights[weight])
                weight.data = data.to(torch.float32, copy=True)
            yield
        finally:
            for weight, data in originals:
                weight.data = data

    def _load_adapter(self, directory: Path) -> PeftModel:
        """Load the adapter in `directory` in fp32, and record which of its layers change each weight."""
        try:
            peft_model = PeftModel.from_pretrained(self.model, directory, torch_device="cpu")
        except (RuntimeError, ValueError, OSError) as error:
            raise UserError(
                f"this adapter does not fit the config's model. {format_exception(error)}", str(directory)
            ) from None
        if peft_model.active_peft_config.lora_bias or peft_model.active_peft_config.alora_invocation_tokens:
            raise UserError("an adapter with biases or invocation tokens cannot be merged.", str(directory))
        for module_name, module in self.model.named_modules(remove_duplicate=False):
            module_name = module_name.replace(".base_layer", "")
            if isinstance(module, ModulesToSaveWrapper):
                trained_module = module.modules_to_save[peft_model.active_adapter]
                self._weights |= {
                    f"{module_name}.{name}": tensor
                    for name, tensor in trained_module.state_dict(keep_vars=True).items()
                }
            elif isinstance(module, TrainableTokensWrapper):
                self._adapter_layers[f"{module_name}.weight"].append(module.token_adapter)
            elif isinstance(module, LoraLayer):
                self._adapter_layers[f"{module_name}.{getattr(module, 'parameter_name', 'weight')}"].append(module)
        # peft creates the adapter in the base model's dtype, which rounds it if that is 16-bit, so it is loaded again.
        for name, weight in peft_model.named_parameters():
            if peft_model.active_adapter in name.split("."):
                weight.data = weight.data.float()
        peft_model.load_adapter(directory, peft_model.active_adapter, torch_device="cpu")
        return peft_model

    def _resolve_tied_weights(self) -> None:
        """Keep one name for each tied weight, unless the adapter changes it. In that case, untie it in the config."""
        first_names: dict[Tensor, str] = {}
        for name, weight in list(self._weights.items()):
            first_name = first_names.setdefault(weight, name)
            adapter_layers = self._adapter_layers[first_name] + self._adapter_layers[name]
            if first_name != name and not any(isinstance(layer, LoraLayer) for layer in adapter_layers):
                del self._weights[name]
        if any(name in self._weights for name in self.model.get_expanded_tied_weights_keys(all_submodels=True)):
            untie_config(self.model)
