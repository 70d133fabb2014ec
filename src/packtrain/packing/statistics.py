"""Estimates how many tokens a schedule computes after prefix sharing and tail trimming."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

from packtrain.branch import Example
from packtrain.packing.partition import PartitionConfig, partition_examples
from packtrain.packing.schedule import BatchSchedule
from packtrain.packing.trie import Pack, build_pack

# A larger run is estimated from evenly spaced steps that contain about this many examples.
SAMPLE_EXAMPLES = 4096
# A larger pack size is suggested only if it saves at least this fraction of the computed tokens.
_MIN_SAVING_FRACTION = 0.1


@dataclass(frozen=True)
class WorkloadStats:
    computed_tokens: int
    shared_tokens: int
    """Tokens that are not computed because another sample in their pack has them too."""
    attended_keys: int
    """The number of keys that each computed token attends to, summed over the tokens."""
    pack_count: int
    max_pack_tokens: int
    """The size of the largest pack in the sampled steps."""
    is_exact: bool


def estimate_workload(
    schedule: BatchSchedule, examples: Sequence[Example], total_tokens: int, partition_config: PartitionConfig
) -> WorkloadStats:
    """Return the workload of `schedule`, extrapolated from sampled steps to the run's exact `total_tokens`."""
    sampled_steps = min(
        max(SAMPLE_EXAMPLES * schedule.total_steps // len(schedule.example_order), 1), schedule.total_steps
    )
    sampled_tokens = input_tokens = key_count = 0
    pack_sizes: list[int] = []
    for sample_index in range(sampled_steps):
        step_index = sample_index * schedule.total_steps // sampled_steps
        step = [examples[index] for index in schedule.get_step_indices(step_index)]
        branches = [branch for example in step for branch in example]
        sampled_tokens += sum(len(branch.ids) for branch in branches)
        input_tokens += sum(len(partition_config.layout.get_input_ids(branch)) for branch in branches)
        for pack_examples in chain.from_iterable(partition_examples(step, partition_config)):
            if pack_examples:
                pack = build_pack(pack_examples, partition_config.layout)
                pack_sizes.append(len(pack.tokens))
                key_count += count_attended_keys(pack)

    def extrapolate_count(sampled_count: int) -> int:
        return sampled_count * total_tokens // sampled_tokens

    return WorkloadStats(
        computed_tokens=extrapolate_count(sum(pack_sizes)),
        shared_tokens=extrapolate_count(input_tokens - sum(pack_sizes)),
        attended_keys=extrapolate_count(key_count),
        pack_count=extrapolate_count(len(pack_sizes)),
        max_pack_tokens=max(pack_sizes),
        is_exact=sampled_steps == schedule.total_steps,
    )


def count_attended_keys(pack: Pack) -> int:
    return int(pack.positions.sum()) + len(pack.positions)


def suggest_pack_tokens(
    schedule: BatchSchedule,
    examples: Sequence[Example],
    partition_config: PartitionConfig,
    candidate_sizes: Sequence[int],
) -> tuple[int, float] | None:
    """Return a larger `pack_tokens` and the fraction of computed tokens that it saves, or None if the saving is small.

    The result is the smallest of the ascending `candidate_sizes` that saves nearly as much as the largest.
    """

    @cache
    def estimate_computed_tokens(pack_tokens: int) -> int:
        return estimate_workload(
            schedule, examples, 1 << 40, replace(partition_config, pack_tokens=pack_tokens)
        ).computed_tokens

    if not candidate_sizes:
        return None
    min_tokens = estimate_computed_tokens(candidate_sizes[-1])
    current_tokens = estimate_computed_tokens(partition_config.pack_tokens)
    if min_tokens > (1 - _MIN_SAVING_FRACTION) * current_tokens:
        return None
    tolerance = _MIN_SAVING_FRACTION * (current_tokens - min_tokens)
    pack_tokens = next(size for size in candidate_sizes if estimate_computed_tokens(size) - min_tokens <= tolerance)
    return pack_tokens, 1 - estimate_computed_tokens(pack_tokens) / current_tokens
