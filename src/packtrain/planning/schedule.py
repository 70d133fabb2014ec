"""Builds the training and evaluation schedules from a run's spec and data, and computes their totals."""

from dataclasses import dataclass
from typing import Annotated

from packtrain.branch import Indices
from packtrain.config.normalize import RunSpec
from packtrain.data.dataset import TokenizedDataset
from packtrain.objectives.registry import get_objective_spec
from packtrain.packing.prefix_groups import find_prefix_groups
from packtrain.packing.schedule import BatchSchedule, build_schedule
from packtrain.packing.statistics import WorkloadStats
from packtrain.storage.schema import JsonRecord, json_key

# The number of rows per rank that evaluation partitions together, so that common prefixes share a pack.
_EVAL_ROWS_PER_RANK = 32


@dataclass(frozen=True)
class ScheduleTotals(JsonRecord):
    """Totals over the whole run. Only `computed_tokens` and `shared_tokens` can be estimates."""

    total_steps: Annotated[int, json_key("total_steps")]
    epochs: Annotated[float, json_key("epochs")]
    packing_efficiency: Annotated[float, json_key("packing_efficiency")]
    examples: Annotated[int, json_key("examples")]
    tokens: Annotated[int, json_key("tokens")]
    supervised_tokens: Annotated[int, json_key("supervised_tokens")]
    computed_tokens: Annotated[int, json_key("computed_tokens")]
    shared_tokens: Annotated[int, json_key("shared_tokens")]
    computed_tokens_estimated: Annotated[bool, json_key("computed_tokens_estimated")]
    world_size: Annotated[int, json_key("world_size")]

    def format_summary_rows(self) -> dict[str, str]:
        estimate_prefix = "about " if self.computed_tokens_estimated else ""
        return {
            "steps": f"{self.total_steps:,} (epochs: {self.epochs:.3g}, processes: {self.world_size})",
            "examples": f"{self.examples:,}",
            "tokens": f"{self.tokens:,}, of which {self.supervised_tokens:,} supervised",
            "packing efficiency": f"{self.packing_efficiency:.4f}",
            "computed tokens": f"{estimate_prefix}{self.computed_tokens:,}",
            "saved by sharing": f"{estimate_prefix}{self.shared_tokens:,} ({self.shared_tokens / self.tokens:.0%})",
        }


def build_training_schedule(spec: RunSpec, examples: TokenizedDataset) -> BatchSchedule:
    config = spec.config
    return build_schedule(
        _compute_packing_sizes(spec, examples),
        sequence_len=config.sequence_len,
        rows_per_step=spec.rows_per_step,
        sample_packing=config.uses_sample_packing,
        seed=config.seed,
        num_epochs=config.num_epochs,
        max_steps=config.max_steps,
        max_tokens=config.max_tokens,
        token_counts=examples.token_counts,
        prefix_groups=find_prefix_groups(examples, config.sequence_len) if config.group_by_prefix else None,
    )


def build_evaluation_schedule(spec: RunSpec, examples: TokenizedDataset) -> BatchSchedule:
    """Return a schedule for one pass over `examples`."""
    rows_per_step = _EVAL_ROWS_PER_RANK * spec.topology.world_size
    sizes = _compute_packing_sizes(spec, examples)
    return build_schedule(
        sizes, sequence_len=spec.config.sequence_len, rows_per_step=rows_per_step, sample_packing=True, seed=0
    )


def _compute_packing_sizes(spec: RunSpec, examples: TokenizedDataset) -> Indices:
    """Return each example's size in a row. A preference pair that exceeds `sequence_len` occupies one full row."""
    if get_objective_spec(spec.config).sequence_count > 1:
        return examples.sizes.clip(max=spec.config.sequence_len)
    return examples.sizes


def compute_schedule_totals(
    schedule: BatchSchedule, examples: TokenizedDataset, world_size: int, workload: WorkloadStats
) -> ScheduleTotals:
    return ScheduleTotals(
        total_steps=schedule.total_steps,
        epochs=schedule.compute_epoch_progress(schedule.total_steps),
        packing_efficiency=schedule.packing_efficiency,
        examples=len(schedule.example_order),
        tokens=schedule.sum_over_examples(examples.token_counts),
        supervised_tokens=schedule.sum_over_examples(examples.supervised_counts),
        computed_tokens=workload.computed_tokens,
        shared_tokens=workload.shared_tokens,
        computed_tokens_estimated=not workload.is_exact,
        world_size=world_size,
    )
