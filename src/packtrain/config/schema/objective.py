"""The config keys that select and configure a preference objective."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from packtrain.config.schema.base import BaseConfig, InvalidKeyError, NonNegativeFloat, Number, PositiveFloat

# The objectives that each key applies to.
OBJECTIVES_BY_KEY = {
    "rl_beta": ("dpo", "ipo", "orpo", "simpo", "kto"),
    "dpo_label_smoothing": ("dpo", "simpo"),
    "rpo_alpha": ("dpo", "ipo", "simpo"),
    "orpo_alpha": ("orpo",),
    "simpo_gamma": ("simpo",),
    "kto_desirable_weight": ("kto",),
    "kto_undesirable_weight": ("kto",),
}


class PreferenceConfig(BaseConfig):
    rl: Literal["dpo", "ipo", "orpo", "simpo", "kto"] | None = None
    """Train on preference data with this objective. By default, training is supervised fine-tuning."""
    rl_beta: PositiveFloat = 0.1
    """This is the objective's beta, which scales the rewards. In DPO, IPO and KTO, a higher value keeps the model
    closer to the reference model, which is the model at the start of training."""
    dpo_label_smoothing: Annotated[Number, Field(ge=0, lt=0.5)] = 0
    """DPO and SimPO assume that each pair's labels are swapped with this probability."""
    rpo_alpha: NonNegativeFloat = 0
    """DPO, IPO and SimPO add a supervised loss on the chosen completion with this weight."""
    orpo_alpha: PositiveFloat | None = None
    """ORPO multiplies its odds-ratio loss by this weight. The default is `rl_beta`."""
    simpo_gamma: NonNegativeFloat = 0.5
    """SimPO targets this margin between the chosen and rejected rewards."""
    kto_desirable_weight: PositiveFloat = 1
    """KTO multiplies the loss of desirable completions by this weight."""
    kto_undesirable_weight: PositiveFloat = 1
    """KTO multiplies the loss of undesirable completions by this weight."""

    @model_validator(mode="after")
    def _validate_orpo_weight(self) -> Self:
        if self.rl == "orpo" and "rl_beta" in self.model_fields_set and self.orpo_alpha not in (None, self.rl_beta):
            raise InvalidKeyError("orpo_alpha", "orpo_alpha and rl_beta are the same weight in ORPO. Keep one.")
        return self

    @property
    def beta(self) -> float:
        return self.orpo_alpha if self.rl == "orpo" and self.orpo_alpha else self.rl_beta

    @property
    def has_pairs(self) -> bool:
        return self.rl not in (None, "kto")
