"""The operations that differ between a single process, DDP, DeepSpeed and FSDP."""

import logging
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

import torch
from accelerate import Accelerator, ParallelismConfig
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from packtrain.config.normalize import RunSpec
from packtrain.errors import UserError, require_extra
from packtrain.model.introspection import get_unsharded_shape
from packtrain.model.patches.modules import FastLinear, FusedLora
from packtrain.runtime.device import DTYPES, read_environment_flag
from packtrain.runtime.distributed import DistributedContext
from packtrain.utils.environment import set_log_level, set_variables, unset_variable

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class DistributedStrategy:
    """The strategy for a single process and for DDP, and the base class of the others.

    The trainer calls `build_trainer_arguments`, `prepare_model` and `attach_wrapped_model` in that order, before any
    other method.
    """

    model: nn.Module
    wrapped_model: nn.Module
    accelerator: Accelerator

    def __init__(self, spec: RunSpec, dist_context: DistributedContext) -> None:
        self.spec = spec
        self.dist_context = dist_context

    def build_trainer_arguments(self) -> dict[str, Any]:
        """Return the `TrainingArguments` fields that select this strategy."""
        return {"use_cpu": self.spec.device == "cpu"}

    def prepare_model(self, model: nn.Module, accelerator: Accelerator) -> None:
        """Adapt `model` before `accelerator` wraps it, and record the shapes and dtypes of the weights to save."""
        self.model = model
        self.accelerator = accelerator
        weights_to_save = self._select_weights_to_save()
        self._weight_shapes = {name: get_unsharded_shape(weight) for name, weight in weights_to_save.items()}
        self._weight_dtypes = {name: weight.dtype for name, weight in weights_to_save.items()}

    def attach_wrapped_model(self, wrapped_model: nn.Module) -> None:
        """Store `wrapped_model`. Raise UserError if accelerate has silently fallen back to another strategy."""
        self.wrapped_model = wrapped_model
        if not self._is_active():
            raise UserError(
                f"the config asks for {self.spec.strategy}, but on {self.spec.device} Trainer set up "
                f"{type(wrapped_model).__name__}."
            )

    def skip_gradient_sync(self) -> AbstractContextManager[None]:
        """Return the context for the forward and backward pass of every pack except a step's last."""
        return self.accelerator.no_sync(self.wrapped_model)

    def backward(self, loss: Tensor, is_last_pack: bool) -> None:
        self.accelerator.backward(loss)

    def has_finite_gradients(self) -> bool:
        """Return whether the step's gradients are finite on all ranks."""
        return self._is_all_finite([weight.grad for weight in self.model.parameters() if weight.grad is not None])

    def has_finite_weights(self) -> bool:
        """Return whether the trainable weights are finite on all ranks."""
        return self._is_all_finite([weight for weight in self.model.parameters() if weight.requires_grad])

    def run_engine_step(self) -> bool:
        """Update the weights if Trainer leaves that to the strategy. Return False if the update was skipped."""
        return True

    def prepare_checkpoint(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the state of `optimizer` complete. This is called between steps, before Trainer saves it."""

    def gather_state_dict(self) -> dict[str, Tensor]:
        """Return the unsharded weights to save. Every rank must call this, and only rank 0's result is valid."""
        weights_to_save = self._select_weights_to_save()
        # Tied weights must stay one tensor, or both would be saved.
        names_by_id = {id(weight): name for name, weight in weights_to_save.items()}
        gathered_by_id = {
            weight_id: self._gather_weight(weights_to_save[name], name) for weight_id, name in names_by_id.items()
        }
        state_dict = {name: gathered_by_id[id(weight)] for name, weight in weights_to_save.items()}
        gathered_shapes = {name: weight.shape for name, weight in state_dict.items()}
        if self.dist_context.is_rank_zero and gathered_shapes != self._weight_shapes:
            raise ValueError(
                f"the weights gathered under {self.spec.strategy} differ from the model's in name or shape"
            )
        return state_dict

    def _is_all_finite(self, tensors: list[Tensor]) -> bool:
        # ZeRO-3 keeps a parameter's local shard in `ds_tensor`.
        shards = [
            tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)
            for tensor in tensors
        ]
        norm = torch.nn.utils.get_total_norm([shard.detach() for shard in shards if shard.numel()])
        (has_non_finite_values,) = self.dist_context.all_reduce_max(not norm.isfinite())
        return not has_non_finite_values

    def _select_weights_to_save(self) -> dict[str, Tensor]:
        weights = self.model.state_dict(keep_vars=True)
        return {
            name: weight for name, weight in weights.items() if weight.requires_grad or not self.spec.config.adapter
        }

    def _gather_weight(self, weight: Tensor, name: str) -> Tensor:
        return weight.detach()

    def _is_active(self) -> bool:
        return isinstance(self.wrapped_model, DistributedDataParallel) or not self.spec.uses_ddp


class DeepSpeedStrategy(DistributedStrategy):
    wrapped_model: "DeepSpeedEngine"

    @override
    def build_trainer_arguments(self) -> dict[str, Any]:
        require_extra("deepspeed", "deepspeed", "deepspeed")
        if self.spec.device == "cpu":
            # With this variable set, accelerate would silently select DDP.
            unset_variable("ACCELERATE_USE_CPU")
            # DeepSpeed builds its optimizers with ninja, which pip installs next to this interpreter.
            set_variables(PATH=os.environ["PATH"] + os.pathsep + str(Path(sys.executable).parent))
            import deepspeed

            # DeepSpeed would spend a minute compiling this operator, which only its inference engine uses.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
        return {**super().build_trainer_arguments(), "deepspeed": self.spec.deepspeed}

    @override
    def prepare_model(self, model: nn.Module, accelerator: Accelerator) -> None:
        from deepspeed.runtime.zero import register_external_parameter
        from deepspeed.utils import logger

        super().prepare_model(model, accelerator)
        if not os.environ.get("PACKTRAIN_VERBOSE"):
            set_log_level(logger, logging.ERROR)
        for weight in model.parameters():
            # DeepSpeed's broadcast needs contiguous weights. Fused layers fold them again at the first pack.
            weight.data = weight.data.contiguous()
        for module in model.modules():
            if self.spec.zero_stage == 3 and isinstance(module, FusedLora):
                # FusedLora reads its children's weights without calling them, so ZeRO-3 must gather them with it.
                for weight in module.parameters():
                    register_external_parameter(module, weight)

    @override
    def skip_gradient_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def backward(self, loss: Tensor, is_last_pack: bool) -> None:
        """Call the engine directly, as accelerate's wrapper would step the optimizer before the loss is checked."""
        self.wrapped_model.set_gradient_accumulation_boundary(is_last_pack)
        self.wrapped_model.backward(loss, scale_wrt_gas=False)

    @override
    def has_finite_gradients(self) -> bool:
        """Return True under ZeRO or fp16, where the engine checks the gradients itself in `run_engine_step`."""
        return bool(self.spec.zero_stage) or self.spec.precision == "fp16" or super().has_finite_gradients()

    @override
    def run_engine_step(self) -> bool:
        self.wrapped_model.step()
        return bool(self.wrapped_model.was_step_applied())

    @override
    def _gather_weight(self, weight: Tensor, name: str) -> Tensor:
        from deepspeed import zero
        from deepspeed.utils import safe_get_full_fp32_param

        # DeepSpeed casts an adapter to 16 bits. ZeRO's fp32 master weights keep the updates lost to rounding.
        is_rounded = self.spec.config.adapter and weight.dtype != torch.float32
        if is_rounded and (master := safe_get_full_fp32_param(weight)) is not None:
            return master.detach().to("cpu", copy=True) if self.dist_context.is_rank_zero else torch.empty(0)
        # The result is a copy, because under ZeRO-1 and 2 each weight is a view of one flat buffer.
        with zero.GatheredParameters([weight]):
            return weight.detach().to("cpu", copy=True) if self.dist_context.is_rank_zero else torch.empty(0)

    @override
    def _is_active(self) -> bool:
        stage = getattr(self.wrapped_model, "zero_optimization_stage", lambda: None)()
        return stage == self.spec.zero_stage


class FSDPStrategy(DistributedStrategy):
    @override
    def build_trainer_arguments(self) -> dict[str, Any]:
        config = self.spec.config
        topology = self.spec.topology
        fsdp_settings = config.resolved_fsdp_config
        unset_variable("FSDP_OFFLOAD_PARAMS")
        fsdp_config: dict[str, Any] = {
            "version": 2,
            "reshard_after_forward": fsdp_settings.reshard_after_forward,
            "cpu_offload": fsdp_settings.offload_params,
            "auto_wrap_policy": fsdp_settings.auto_wrap_policy,
            # The default follows the launcher, and accelerate's recomputation would resample the dropout masks.
            "activation_checkpointing": False,
            "min_num_params": fsdp_settings.min_num_params,
            "state_dict_type": "SHARDED_STATE_DICT",
            # Rank 0 loads the weights and distributes the shards, unless each rank quantizes them on its device.
            "cpu_ram_efficient_loading": not config.quantization,
        }
        if class_names := fsdp_settings.transformer_layer_cls_to_wrap:
            fsdp_config["transformer_layer_cls_to_wrap"] = class_names.replace(" ", "").split(",")
        arguments = {**super().build_trainer_arguments(), "fsdp": True, "fsdp_config": fsdp_config}
        node_count = topology.world_size // topology.local_world_size
        if "HYBRID" in (fsdp_settings.sharding_strategy or "") and node_count > 1:
            arguments["parallelism_config"] = ParallelismConfig(
                dp_replicate_size=node_count, dp_shard_size=topology.local_world_size
            )
        return arguments

    @override
    def skip_gradient_sync(self) -> AbstractContextManager[None]:
        """Reduce the gradients after every pack, since deferring that would keep them unsharded."""
        return nullcontext()

    @override
    def prepare_model(self, model: nn.Module, accelerator: Accelerator) -> None:
        plugin = getattr(accelerator.state, "fsdp_plugin", None)
        if plugin is None:
            raise UserError(f"the config asks for fsdp, which accelerate does not run on {self.spec.device}.")
        if not self.spec.config.quantization:
            self._broadcast_dtypes_and_buffers(model)
        super().prepare_model(model, accelerator)
        if self.spec.precision != "fp32":
            # accelerate's policy would also round the log-probabilities and the sums of gradients to 16 bits.
            policy = MixedPrecisionPolicy(param_dtype=DTYPES[self.spec.precision], reduce_dtype=torch.float32)
            plugin.mixed_precision_policy = policy
        quantized_layers = [
            module for module in model.modules() if isinstance(module, FastLinear) and module.dequantizer
        ]
        for layer in quantized_layers:
            # accelerate does not shard bitsandbytes' parameter class if it holds integers.
            # The layer's dequantizer keeps the scales.
            layer.weight = torch.nn.Parameter(layer.weight.data, requires_grad=False)
        if quantized_layers and torch.__version__ < "2.12":
            # Before torch 2.12, FSDP cannot shard integer parameters, so each rank keeps a full copy.
            plugin.ignored_modules = quantized_layers

    @override
    def prepare_checkpoint(self, optimizer: torch.optim.Optimizer) -> None:
        """Step each parameter without optimizer state at a learning rate of 0, as a resume needs state for all."""
        param_groups = optimizer.param_groups
        stateless_parameters = [
            parameter for group in param_groups for parameter in group["params"] if not optimizer.state.get(parameter)
        ]
        if not stateless_parameters:
            return
        optimizer.zero_grad()
        for parameter in stateless_parameters:
            parameter.grad = torch.zeros_like(parameter)
        learning_rates = [group["lr"] for group in param_groups]
        for group in param_groups:
            group["lr"] = group["lr"] * 0
        optimizer.step()
        optimizer.zero_grad()
        for group, learning_rate in zip(param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate

    def _broadcast_dtypes_and_buffers(self, model: nn.Module) -> None:
        """Copy the dtypes, `requires_grad` flags and buffers from rank 0, the only rank that has loaded the weights."""
        parameters = dict(model.named_parameters())
        buffers = dict(model.named_buffers())
        local_attributes = {name: (parameter.dtype, parameter.requires_grad) for name, parameter in parameters.items()}
        attributes, rank_zero_buffers = self.dist_context.run_on_rank_zero(lambda: (local_attributes, buffers))
        if not self.dist_context.is_rank_zero:
            for name, parameter in parameters.items():
                dtype, requires_grad = attributes[name]
                parameter.data = parameter.data.to(dtype)
                parameter.requires_grad_(requires_grad)
            for name, buffer in buffers.items():
                buffer.data = rank_zero_buffers[name]

    @override
    def _gather_weight(self, weight: Tensor, name: str) -> Tensor:
        """Return `weight` in the dtype that it was loaded in. The checkpoint's shards keep the fp32 master weights."""
        full_weight = weight.detach().to(self.spec.device, self._weight_dtypes[name])
        full_weight = full_weight.full_tensor() if isinstance(full_weight, DTensor) else full_weight
        return full_weight.cpu() if self.dist_context.is_rank_zero else torch.empty(0)

    @override
    def _is_active(self) -> bool:
        return isinstance(self.wrapped_model, FSDPModule)


def create_strategy(spec: RunSpec, dist_context: DistributedContext) -> DistributedStrategy:
    """Return the strategy for `spec`. Raise UserError if the launcher has selected another one."""
    for strategy_name, config_key in (("deepspeed", "deepspeed"), ("fsdp", "fsdp_config")):
        if read_environment_flag(f"ACCELERATE_USE_{strategy_name.upper()}") and spec.strategy != strategy_name:
            raise UserError(f"the launcher asks for {strategy_name}, but the config does not. Set {config_key} there.")
    # An earlier run in this process may have left ZeRO-3 loading enabled.
    unset_hf_deepspeed_config()
    strategy_class = {"deepspeed": DeepSpeedStrategy, "fsdp": FSDPStrategy}.get(spec.strategy, DistributedStrategy)
    return strategy_class(spec, dist_context)
