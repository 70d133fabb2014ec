"""Maps a config to its objective. This module imports no torch, so that planning can read it."""

from dataclasses import dataclass, replace

from packtrain.config.schema.objective import PreferenceConfig


@dataclass(frozen=True)
class ObjectiveSpec:
    """An objective's class, and the properties that are needed before a model is loaded."""

    class_path: str
    """The `Objective` subclass, as `module:name`."""
    sequence_count: int = 1
    """The sequences per example. Each has up to `sequence_len` tokens."""
    uses_reference: bool = False
    """Whether the loss needs the initial model's log-probabilities, which costs one pass over every dataset."""
    auxiliary_sequence_count: int = 0
    """The further sequences per example that are scored without gradients in each step and evaluation."""
    supervises_all_turns: bool = False
    """Whether every assistant turn of a conversation is trained, rather than only the final completion."""


_PAIRWISE_SPEC = ObjectiveSpec("packtrain.objectives.pairwise:PairwiseObjective", sequence_count=2)

# The keys are the values of the config key `rl`.
OBJECTIVE_SPECS: dict[str | None, ObjectiveSpec] = {
    None: ObjectiveSpec("packtrain.objectives.sft:SFTObjective", supervises_all_turns=True),
    "dpo": replace(_PAIRWISE_SPEC, uses_reference=True),
    "ipo": replace(_PAIRWISE_SPEC, uses_reference=True),
    "orpo": _PAIRWISE_SPEC,
    "simpo": _PAIRWISE_SPEC,
    "kto": ObjectiveSpec("packtrain.objectives.kto:KTOObjective", uses_reference=True, auxiliary_sequence_count=1),
}


def get_objective_spec(config: PreferenceConfig) -> ObjectiveSpec:
    return OBJECTIVE_SPECS[config.rl]
