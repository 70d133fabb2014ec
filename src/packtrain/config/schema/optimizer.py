"""The keys under `optim_args`: the optimizer arguments that have no top-level key."""

from typing import Annotated, Literal

from pydantic import Field

from packtrain.config.schema.base import BaseConfig, Fraction, NonNegativeFloat, Number, PositiveFloat, PositiveInt

# The arguments that each optimizer accepts, by a substring of its name. The first match applies.
_ARGUMENT_NAMES = {
    "sgd": ("momentum", "dampening", "nesterov"),
    "muon": ("momentum", "nesterov", "ns_steps", "adjust_lr_fn"),
    "adagrad": ("lr_decay", "eps"),
    "rmsprop_bnb": ("alpha", "eps"),
    "rmsprop": ("alpha", "eps", "momentum", "centered"),
    "adafactor": ("clip_threshold", "decay_rate"),
    "ademamix": ("alpha", "beta3", "t_alpha", "t_beta3"),
    "adamw_torch_4bit": ("block_size",),
    "adamw_torch_8bit": ("block_size",),
}


def get_argument_names(optimizer: str) -> tuple[str, ...]:
    """Return the keys of `optim_args` that `optimizer` accepts."""
    return next((names for family, names in _ARGUMENT_NAMES.items() if family in optimizer), ())


class OptimizerArguments(BaseConfig):
    momentum: Fraction | None = None
    """`sgd`, `rmsprop` and `muon` use this momentum factor. The default is 0, or 0.95 for `muon`."""
    dampening: Fraction | None = None
    """`sgd` leaves this fraction of each gradient out of the momentum."""
    nesterov: bool | None = None
    """Use Nesterov momentum in `sgd` or `muon`. The default is false, or true for `muon`."""
    ns_steps: Annotated[PositiveInt, Field(lt=100)] | None = None
    """`muon` runs this many Newton-Schulz iterations. The default is 5."""
    adjust_lr_fn: Literal["match_rms_adamw", "original"] | None = None
    """Select how `muon` scales a matrix's update by its shape. The default, `match_rms_adamw`, works with learning
    rates that were tuned for AdamW."""
    lr_decay: NonNegativeFloat | None = None
    """`adagrad` decays the learning rate by this much per step."""
    eps: PositiveFloat | None = None
    """`adagrad` and `rmsprop` add this value to the denominator. For the other optimizers, it sets `adam_epsilon`."""
    alpha: NonNegativeFloat | None = None
    """For `rmsprop`, this is the decay rate of the second moment. For `ademamix`, it is the weight of the slow
    moment."""
    centered: bool | None = None
    """Make `rmsprop` normalize the gradient by its variance."""
    clip_threshold: PositiveFloat | None = None
    """`adafactor` clips the root mean square of each update to this value."""
    decay_rate: Annotated[Number, Field(lt=0)] | None = None
    """`adafactor` uses this exponent in the decay schedule of the second moment."""
    beta3: Fraction | None = None
    """The slow moment of `ademamix` decays at this rate."""
    t_alpha: PositiveInt | None = None
    """`ademamix` warms up `alpha` for this many steps."""
    t_beta3: PositiveInt | None = None
    """`ademamix` warms up `beta3` for this many steps."""
    block_size: PositiveInt | None = None
    """In `adamw_torch_8bit` and `adamw_torch_4bit`, this many optimizer state values share one quantization scale."""
