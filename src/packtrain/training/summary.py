"""Describes a run: the console summary before step 1, and the metadata in run.json."""

from importlib.metadata import version
from typing import Any

from packtrain.config.normalize import RunSpec
from packtrain.config.schema.root import Config
from packtrain.data.prepared import PreparedData
from packtrain.data.preview import compute_length_histogram
from packtrain.errors import redact_secrets
from packtrain.model.loading import LoadedModel
from packtrain.model.packed.optimizations import OPTIMIZATION_LABELS
from packtrain.model.statistics import ParameterStats
from packtrain.planning.schedule import ScheduleTotals
from packtrain.runtime.memory import get_allocated_bytes
from packtrain.utils.logging import format_key_values

_LIBRARIES = ("packtrain", "torch", "transformers", "accelerate", "peft", "bitsandbytes")


def build_run_metadata(
    spec: RunSpec, loaded_model: LoadedModel, totals: ScheduleTotals, data: PreparedData
) -> dict[str, Any]:
    """Return the entries of run.json that describe the resolved config, the environment, the plan and the data."""
    resolved_values = {
        "micro_batch_size": spec.micro_batch_size,
        "gradient_accumulation_steps": spec.gradient_accumulation_steps,
        "pack_tokens": spec.pack_tokens,
        "learning_rate": spec.learning_rate,
        "device_map": spec.device_map,
        "deepspeed": spec.deepspeed,
    }
    return {
        "config": _dump_redacted_config(spec.config) | resolved_values,
        "versions": {library: version(library) for library in _LIBRARIES},
        "world_size": spec.topology.world_size,
        "engine": spec.strategy,
        "zero_stage": spec.zero_stage,
        "device": spec.device,
        "precision": spec.precision,
        "fast_paths": {name: status.to_dict() for name, status in loaded_model.optimizations.items()},
        "plan": totals.to_dict(),
        "data": {"sets": data.describe_datasets(), "lengths": compute_length_histogram(data.train)},
    }


def format_run_summary(spec: RunSpec, loaded_model: LoadedModel, totals: ScheduleTotals) -> str:
    """Return a table of the schedule, the memory in use, and the optimizations, with reasons for disabled ones."""
    rows = totals.format_summary_rows()
    if spec.strategy != "single":
        rows["engine"] = f"ZeRO-{spec.zero_stage}" if spec.deepspeed else spec.strategy
    rows["trainable parameters"] = f"{ParameterStats.from_model(loaded_model.model).trainable_count:,}"
    memory_gib = get_allocated_bytes(spec.device) / 2**30
    rounding_suffix = " with stochastic rounding" if spec.uses_stochastic_rounding else ""
    rows["memory after load"] = f"{memory_gib:.2f} GiB on {spec.device}, {spec.precision}{rounding_suffix}"

    optimizations = dict(loaded_model.optimizations)
    if spec.device == "cpu" and spec.config.kernel_backend != "triton":
        del optimizations["triton_kernels"], optimizations["fused_layers"]
    statuses = {OPTIMIZATION_LABELS[name]: status for name, status in optimizations.items()}
    rows["fast paths"] = ", ".join(label for label, status in statuses.items() if status.is_enabled) or "none"
    rows |= {f"no {label}": status.reason for label, status in statuses.items() if not status.is_enabled}
    return format_key_values(rows)


def _dump_redacted_config(config: Config) -> dict[str, Any]:
    """Return `config` as JSON values, with the credentials removed from its URLs."""
    values = config.model_dump(mode="json")
    if tracking_uri := values["mlflow_tracking_uri"]:
        values["mlflow_tracking_uri"] = redact_secrets(tracking_uri)
    for dataset in (*values["datasets"], *values["pretraining_dataset"], *values["test_datasets"]):
        dataset["path"] = redact_secrets(dataset["path"])
        # A name in data_files is relative to path, so under a URL it can also end in a query.
        url_prefix = f"{dataset['path']}/" if "://" in dataset["path"] else ""
        data_files = dataset["data_files"]
        file_names = [data_files] if isinstance(data_files, str) else data_files
        if file_names:
            dataset["data_files"] = [redact_secrets(url_prefix + name).removeprefix(url_prefix) for name in file_names]
    return values
