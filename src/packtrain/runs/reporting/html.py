"""Writes a self-contained HTML report that describes one run or compares several."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from packtrain.runs.history import RunHistory
from packtrain.runs.reporting import charts
from packtrain.runs.reporting.charts import Chart, ChartLine
from packtrain.storage import ownership


def write_report(runs: Sequence[RunHistory], output_path: Path) -> Path:
    """Write the report on `runs` to `output_path`, and return that path."""
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.directory) for run in runs]
    shared_config, differing_config = _compare_configs(runs)
    results = [run.format_results() for run in runs]
    result_labels = dict.fromkeys(label for run_results in results for label in run_results)
    html = _compile_template().render(
        names=names,
        runs=runs,
        results={label: [run_results.get(label, "") for run_results in results] for label in result_labels},
        charts=list(filter(None, _build_charts(runs, names))),
        token_breakdowns=[_compute_token_breakdown(run) for run in runs],
        differing_config=differing_config,
        shared_config=shared_config,
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )
    ownership.write_text(output_path, html)
    return output_path


@cache
def _compile_template() -> Template:
    source = (files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)
    return environment.from_string(source)


def _compare_configs(runs: Sequence[RunHistory]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Return the non-default config values that all `runs` share, and each run's value of the keys that differ."""
    configs = [run.metadata["config"] for run in runs]
    non_default_configs = [run.non_default_config for run in runs]
    shared_config = {}
    differing_config = {}
    for key in dict.fromkeys(key for config in non_default_configs for key in config):
        values = [
            _format_config_value(non_default_config.get(key, config.get(key)))
            for non_default_config, config in zip(non_default_configs, configs, strict=True)
        ]
        if all(config.get(key) == configs[0].get(key) for config in configs):
            shared_config[key] = values[0]
        else:
            differing_config[key] = values
    return shared_config, differing_config


def _build_charts(runs: Sequence[RunHistory], names: Sequence[str]) -> list[Chart | None]:
    last_step = max(run.metadata["plan"]["total_steps"] for run in runs)
    logged_keys = dict.fromkeys(key for run in runs for entry in run.log_entries for key in entry)

    def build_metric_chart(
        title: str, *metric_keys: str, compute_value: Callable[[dict[str, Any]], float] | None = None
    ) -> Chart | None:
        """Return a chart with a line for each run and each of `metric_keys`.

        `compute_value` derives the plotted value from a log entry, and defaults to the logged value.
        """
        lines = []
        for run_index, (name, run) in enumerate(zip(names, runs, strict=True)):
            for key_index, key in enumerate(metric_keys):
                label_parts = [name] if len(runs) > 1 else []
                if len(metric_keys) > 1:
                    label_parts.append(key)
                # In a comparison, a run's training and evaluation lines share a color and differ by their markers.
                is_colored_by_run = len(runs) > 1 and len(metric_keys) <= 2
                color_index = run_index if is_colored_by_run else run_index * len(metric_keys) + key_index
                if compute_value:
                    points = [(entry["step"], compute_value(entry)) for entry in run.log_entries if entry.get(key)]
                else:
                    points = run.get_metric_series(key)
                lines.append(ChartLine(" ".join(label_parts), color_index, points, key.startswith("eval_")))
        return charts.build_chart(title, lines, last_step, include_zero=bool(compute_value))

    return [
        build_metric_chart("Loss", "loss", "eval_loss"),
        build_metric_chart("Training loss by dataset", *(key for key in logged_keys if key.startswith("loss/"))),
        build_metric_chart(
            "Loss by evaluation set",
            *(key for key in logged_keys if key.startswith("eval_") and key.removeprefix("eval_").endswith("_loss")),
        ),
        build_metric_chart("Evaluation token accuracy", "eval_accuracy"),
        build_metric_chart("Reward accuracy", "rewards/accuracies", "eval_rewards/accuracies"),
        build_metric_chart("Reward margin", "rewards/margins", "eval_rewards/margins"),
        build_metric_chart("Learning rate", "learning_rate"),
        build_metric_chart("Gradient norm", "grad_norm"),
        build_metric_chart(
            "Tokens per second", "seconds", compute_value=lambda entry: entry["tokens"] / entry["seconds"]
        ),
        build_metric_chart("Model FLOPs utilization (MFU)", "flop_utilisation"),
        build_metric_chart(
            "Peak memory, GiB", "peak_memory_bytes", compute_value=lambda entry: entry["peak_memory_bytes"] / 2**30
        ),
    ]


def _compute_token_breakdown(run: RunHistory) -> list[dict[str, int]]:
    """Return two partitions of the planned token count: by loss mask, and by whether a token is computed."""
    plan = run.metadata["plan"]
    total_tokens = plan["tokens"]
    supervised_tokens = plan["supervised_tokens"]
    computed_tokens = plan["computed_tokens"]
    shared_tokens = plan["shared_tokens"]
    return [
        {"supervised": supervised_tokens, "masked": total_tokens - supervised_tokens},
        {
            "computed": computed_tokens,
            "saved by prefix sharing": shared_tokens,
            "skipped after the last supervised token": max(total_tokens - computed_tokens - shared_tokens, 0),
        },
    ]


def _format_config_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
