"""Resolves a `Config` and a launch `Topology` into a `RunSpec`. It does no I/O, so any hardware can be tested."""

from dataclasses import dataclass
from typing import Any, Literal

from packtrain.config.deepspeed import LEARNING_RATE_KEYS, get_zero_stage, reconcile_deepspeed_config
from packtrain.config.schema.root import Config
from packtrain.errors import UserError

DeviceType = Literal["cuda", "mps", "cpu"]
Precision = Literal["bf16", "fp16", "fp32"]

# Above this pack size, the activations exceed a CPU's cache and the cost per token rises.
CPU_OPTIMAL_PACK_TOKENS = 1024
# The upper limit of the default `pack_tokens` on a CPU, unless `sequence_len` is larger.
CPU_PACK_TOKENS = 2048


@dataclass(frozen=True)
class Topology:
    """The devices that this process can use, and its rank in the distributed job."""

    device_type: DeviceType = "cpu"
    has_native_bf16: bool = False
    device_count: int = 1
    world_size: int = 1
    local_world_size: int = 1
    rank: int = 0
    local_rank: int = 0


@dataclass(frozen=True)
class RunSpec:
    """A config with its hardware-dependent values resolved for one process."""

    config: Config
    topology: Topology
    micro_batch_size: int
    gradient_accumulation_steps: int
    pack_tokens: int
    eval_pack_tokens: int
    learning_rate: float
    device: str
    precision: Precision
    deepspeed: dict[str, Any] | None
    is_training: bool = True

    @property
    def rows_per_step(self) -> int:
        return self.micro_batch_size * self.gradient_accumulation_steps * self.topology.world_size

    @property
    def optimal_pack_tokens(self) -> int | None:
        return CPU_OPTIMAL_PACK_TOKENS if self.device == "cpu" else None

    @property
    def strategy(self) -> Literal["single", "ddp", "deepspeed", "fsdp"]:
        if self.deepspeed or self.config.uses_fsdp:
            return "deepspeed" if self.deepspeed else "fsdp"
        return "ddp" if self.topology.world_size > 1 else "single"

    @property
    def uses_ddp(self) -> bool:
        return self.strategy == "ddp"

    @property
    def zero_stage(self) -> int | None:
        return get_zero_stage(self.deepspeed) if self.deepspeed else None

    @property
    def has_sharded_gradients(self) -> bool:
        """Whether DeepSpeed or FSDP manages the gradients and the optimizer state."""
        return self.strategy in ("deepspeed", "fsdp")

    @property
    def shard_count(self) -> int:
        """The number of ranks across which one copy of the sharded state is partitioned."""
        is_hybrid = self.strategy == "fsdp" and "HYBRID" in (self.config.resolved_fsdp_config.sharding_strategy or "")
        rank_count = self.topology.local_world_size if is_hybrid else self.topology.world_size
        return rank_count if self.has_sharded_gradients and self.zero_stage != 0 else 1

    @property
    def has_paged_optimizer(self) -> bool:
        return "paged" in self.config.optimizer and self.device != "cpu"

    @property
    def has_offloaded_optimizer(self) -> bool:
        return self._is_offloaded("offload_optimizer")

    @property
    def has_offloaded_weights(self) -> bool:
        return self._is_offloaded("offload_param")

    def _is_offloaded(self, deepspeed_key: str) -> bool:
        offload = (self.deepspeed or {}).get("zero_optimization", {}).get(deepspeed_key) or {}
        if offload.get("device", "none") != "none":
            return True
        return self.strategy == "fsdp" and self.config.resolved_fsdp_config.offload_params

    @property
    def has_sharded_weights(self) -> bool:
        return self.strategy == "fsdp" or self.zero_stage == 3

    @property
    def device_map(self) -> str | dict[str, int | str] | None:
        """The `device_map` for `from_pretrained`.

        It is None if ZeRO-3 or FSDP places the weights, unless they are quantized, which requires a device.
        """
        if self.has_sharded_weights and not self.config.quantization:
            return None
        return self.config.device_map or {"": self.device}

    @property
    def weight_precision(self) -> Precision:
        """The precision in which the model's weights are loaded. DeepSpeed and FSDP create their own fp32 copies."""
        needs_master_weights = self.is_training and (self.precision == "fp16" or self.config.master_weights)
        if needs_master_weights and not self.config.adapter and not self.has_sharded_gradients:
            return "fp32"
        return self.precision

    @property
    def uses_stochastic_rounding(self) -> bool:
        return not self.config.adapter and self.weight_precision == "bf16" and not self.has_sharded_gradients


def normalize_config(config: Config, topology: Topology) -> RunSpec:
    """Resolve the batch sizes, precision, learning rate, device and DeepSpeed config of `config` for `topology`."""
    micro_batch_size, accumulation_steps = config.batch_factors
    pack_tokens = config.pack_tokens or _compute_pack_tokens(micro_batch_size, config, topology)
    eval_batch_size = config.eval_batch_size
    precision = _resolve_precision(config, topology)
    learning_rate = _resolve_learning_rate(config)
    launch_values = {
        "train_batch_size": micro_batch_size * accumulation_steps * topology.world_size,
        "bf16.enabled": precision == "bf16",
        "fp16.enabled": precision == "fp16",
        **dict.fromkeys(LEARNING_RATE_KEYS, learning_rate),
    }
    deepspeed = reconcile_deepspeed_config(config, launch_values) if config.deepspeed else None
    if config.device_map and topology.world_size > 1:
        message = f"it splits one process's model across devices, but {topology.world_size} processes were launched."
        hint = "Launch one process, or unset device_map to give each process one device."
        raise UserError(f"{message} {hint}", "device_map")
    return RunSpec(
        config=config,
        topology=topology,
        micro_batch_size=micro_batch_size,
        gradient_accumulation_steps=accumulation_steps,
        pack_tokens=pack_tokens,
        eval_pack_tokens=_compute_pack_tokens(eval_batch_size, config, topology) if eval_batch_size else pack_tokens,
        learning_rate=learning_rate,
        device=_resolve_device(topology),
        precision=precision,
        deepspeed=deepspeed,
    )


def _resolve_learning_rate(config: Config) -> float:
    if config.learning_rate is not None:
        return config.learning_rate
    if config.rl:
        return 1e-5 if config.adapter else 1e-6
    return 2e-4 if config.adapter else 2e-5


def _compute_pack_tokens(row_count: int, config: Config, topology: Topology) -> int:
    token_count = row_count * config.sequence_len
    return min(token_count, max(CPU_PACK_TOKENS, config.sequence_len)) if topology.device_type == "cpu" else token_count


def _resolve_device(topology: Topology) -> str:
    if topology.device_type != "cuda":
        return topology.device_type
    if topology.local_rank >= topology.device_count:
        raise UserError(
            f"local rank {topology.local_rank} has no GPU: the visible GPU count is {topology.device_count}. "
            "Lower --num_processes, or check CUDA_VISIBLE_DEVICES."
        )
    return f"cuda:{topology.local_rank}"


def _resolve_precision(config: Config, topology: Topology) -> Precision:
    if config.fp16:
        # Loss scaling needs a GPU.
        return "fp32" if topology.device_type == "cpu" else "fp16"
    if config.bf16 is True:
        if topology.device_type == "cuda" and not topology.has_native_bf16:
            raise UserError("this GPU does not support bf16. Set bf16: auto, which selects fp16 on it.", "bf16")
        return "bf16"
    if config.bf16 == "auto":
        if topology.has_native_bf16:
            return "bf16"
        if topology.device_type == "cuda" and config.fp16 is None:
            return "fp16"
    return "fp32"
