"""The keys under `fsdp_config`. axolotl's FSDP1 and FSDP2 spellings are both accepted, and both run FSDP2."""

from typing import Any, Literal

from pydantic import model_validator

from packtrain.config.schema.base import BaseConfig, InvalidKeyError, NonEmptyStr, PositiveInt

FsdpOption = Literal["full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "auto_wrap", "offload"]

# These keys are accepted and ignored. They tune FSDP1, or configure something that is fixed in packtrain: loading is
# always CPU-memory efficient, and a checkpoint always has both the sharded state and the full model.
UNNEEDED_FSDP_KEYS = frozenset(
    {
        "backward_prefetch",
        "cpu_offload_pin_memory",
        "cpu_ram_efficient_loading",
        "final_state_dict_type",
        "forward_prefetch",
        "limit_all_gathers",
        "mixed_precision_policy",
        "state_dict_type",
        "sync_module_states",
        "use_orig_params",
        "version",
    }
)


def find_unneeded_fsdp_keys(mapping: object) -> list[str]:
    """Return the keys of the raw `fsdp_config` value `mapping` that are in UNNEEDED_FSDP_KEYS."""
    if not isinstance(mapping, dict):
        return []
    return [key for key in mapping if str(key).removeprefix("fsdp_") in UNNEEDED_FSDP_KEYS]


class FsdpConfig(BaseConfig):
    sharding_strategy: Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"] | None = None
    """Select the sharding strategy. The hybrid strategies shard within a node and replicate across nodes. The default
    is `FULL_SHARD`."""
    reshard_after_forward: bool | None = None
    """Free the gathered parameters after the forward pass. `false` keeps them for the backward pass, as `SHARD_GRAD_OP`
    and `HYBRID_SHARD_ZERO2` do."""
    offload_params: bool = False
    """Offload the parameters, gradients and optimizer state to CPU memory."""
    activation_checkpointing: bool = False
    """`true` is equivalent to `gradient_checkpointing: true`."""
    auto_wrap_policy: Literal["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP"] = "TRANSFORMER_BASED_WRAP"
    """Select how modules are grouped into FSDP units, whose parameters are gathered together."""
    transformer_layer_cls_to_wrap: NonEmptyStr | None = None
    """Wrap the modules of these classes, given as comma-separated names. The default is the model's own layer
    classes."""
    min_num_params: PositiveInt = 100_000_000
    """With `SIZE_BASED_WRAP`, each FSDP unit has at least this many parameters."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, mapping: object) -> object:
        """Drop the unneeded keys of `mapping`, and remove the `fsdp_` prefix from the others."""
        if not isinstance(mapping, dict):
            return mapping
        translated: dict[str, Any] = {}
        for key, value in mapping.items():
            name = str(key).removeprefix("fsdp_")
            if name in UNNEEDED_FSDP_KEYS:
                continue
            if name == "reshard_after_forward" and isinstance(value, str) and "SHARD" in value:
                name = "sharding_strategy"
            if translated.setdefault(name, value) != value:
                raise InvalidKeyError(key, f"{name} is set twice, with and without the fsdp_ prefix.")
        return translated
