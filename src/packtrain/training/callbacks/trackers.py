"""Sends metrics to W&B, TensorBoard, MLflow and Prometheus. A tracker that fails is disabled."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, override

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback

from packtrain.config.schema.root import Config
from packtrain.errors import UserError, format_exception, require_extra
from packtrain.runs.directory import RunDirectory
from packtrain.training.callbacks.metrics_file import is_metrics_entry
from packtrain.utils.environment import set_default_variables, set_log_level, set_variables

log = logging.getLogger(__name__)


class TrackerHandle(NamedTuple):
    callback: TrainerCallback
    close: Callable[[], object]


class TrackerCallback(TrainerCallback):
    """Logs through Trainer's integrations on rank 0, but opens their runs itself, so that a resume continues them."""

    def __init__(self, config: Config, run_directory: RunDirectory) -> None:
        self.config = config
        self.run_directory = run_directory
        self.active_trackers: dict[str, TrackerHandle] = {}

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        config = self.config
        trackers = [
            ("wandb", "wandb", config.uses_wandb, _start_wandb),
            ("tensorboard", "tensorboard", config.use_tensorboard, _start_tensorboard),
            ("mlflow", "mlflow", config.uses_mlflow, _start_mlflow),
            ("prometheus_client", "prometheus", config.use_otel_metrics, _start_prometheus),
        ]
        for module_name, extra_name, is_enabled, start_tracker in trackers:
            if is_enabled:
                with self._disable_on_error(module_name):
                    require_extra(module_name, extra_name, extra_name)
                    self.active_trackers[module_name] = start_tracker(config, self.run_directory, state.global_step)

    @override
    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if not is_metrics_entry(logs):
            return
        for name, tracker in list(self.active_trackers.items()):
            with self._disable_on_error(name):
                tracker.callback.on_log(args, state, control, logs=logs)

    def close(self) -> None:
        for name in reversed(list(self.active_trackers)):
            self._close_tracker(name)

    def _close_tracker(self, name: str) -> None:
        if tracker := self.active_trackers.pop(name, None):
            with self._disable_on_error(name):
                tracker.close()

    @contextmanager
    def _disable_on_error(self, name: str) -> Iterator[None]:
        """On any exception, log a warning and close the tracker `name` instead of ending the run."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, UserError) else format_exception(error, 200)
            log.warning("Continuing without %s. %s", name, cause)
            self._close_tracker(name)


def _has_active_exception() -> bool:
    return sys.exception() is not None


def _start_wandb(config: Config, run_directory: RunDirectory, step: int) -> TrackerHandle:
    set_default_variables(WANDB_ERROR_REPORTING="false")
    import wandb

    class WandbMetricsCallback(WandbCallback):
        @override
        def setup(self, *args: object, **kwargs: object) -> None:
            """Do not log Trainer's arguments as the config, since they describe a step as one micro-batch."""

    # The command line, the console output and a git remote can contain secrets.
    privacy_settings = {"console": "off", "x_disable_meta": True, "disable_git": True, "save_code": False}
    settings = wandb.Settings(**privacy_settings, quiet=True, login_timeout=30, finish_timeout=60)
    run = wandb.init(
        project=config.wandb_project or "packtrain",
        entity=config.wandb_entity,
        name=config.wandb_name or run_directory.path.resolve().name,
        id=config.wandb_run_id or run_directory.metadata["tracker_id"],
        resume="allow",
        group=config.wandb_group,
        tags=config.wandb_tags or None,
        mode=config.wandb_mode,
        dir=run_directory.path,
        config=run_directory.metadata["config"],
        allow_val_change=True,
        settings=settings,
    )
    run.define_metric("*", step_metric="train/global_step")
    return TrackerHandle(WandbMetricsCallback(), lambda: run.finish(exit_code=int(_has_active_exception())))


def _start_tensorboard(config: Config, run_directory: RunDirectory, step: int) -> TrackerHandle:
    from torch.utils.tensorboard import SummaryWriter

    log_directory = run_directory.path / "runs" / run_directory.metadata["tracker_id"]
    # With purge_step, TensorBoard discards the earlier events of the steps that a resumed run repeats.
    writer = SummaryWriter(log_directory, purge_step=step + 1 if step else None)
    return TrackerHandle(TensorBoardCallback(writer), writer.close)


def _start_mlflow(config: Config, run_directory: RunDirectory, step: int) -> TrackerHandle:
    # With the default retries and timeout, an unreachable server would block a step for minutes.
    set_default_variables(
        MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_HTTP_REQUEST_MAX_RETRIES="2", MLFLOW_HTTP_REQUEST_TIMEOUT="15"
    )
    import mlflow

    set_log_level(logging.getLogger("mlflow"), logging.ERROR)

    class MLflowMetricsCallback(MLflowCallback):
        @override
        def setup(self, *args: object, **kwargs: object) -> None:
            """Log synchronously, and omit Trainer's arguments: they change on a resume, which MLflow rejects."""
            self._async_log = False

    local_uri = f"sqlite:///{run_directory.path.resolve() / 'mlflow.db'}"
    environment_uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    mlflow.set_tracking_uri(config.mlflow_tracking_uri or environment_uri or local_uri)
    # MLflow exports the URI to this variable, and the next run in this process would read it as the user's setting.
    set_variables(MLFLOW_TRACKING_URI=environment_uri)
    mlflow.set_experiment(config.mlflow_experiment_name or "packtrain")
    tracker_id = run_directory.metadata["tracker_id"]
    if existing_runs := mlflow.search_runs(filter_string=f"tags.packtrain = '{tracker_id}'", output_format="list"):
        mlflow.start_run(existing_runs[0].info.run_id)
    else:
        mlflow.start_run(
            run_name=config.mlflow_run_name or run_directory.path.resolve().name, tags={"packtrain": tracker_id}
        )
        mlflow.log_params({key: str(value)[:500] for key, value in run_directory.metadata["config"].items()})
    return TrackerHandle(
        MLflowMetricsCallback(), lambda: mlflow.end_run("KILLED" if _has_active_exception() else "FINISHED")
    )


def _start_prometheus(config: Config, run_directory: RunDirectory, step: int) -> TrackerHandle:
    from prometheus_client import CollectorRegistry, Gauge, start_http_server

    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    server, _ = start_http_server(config.otel_metrics_port, config.otel_metrics_host, registry)

    class PrometheusCallback(TrainerCallback):
        @override
        def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
            for key, value in {"step": state.global_step, **kwargs["logs"]}.items():
                name = "packtrain_" + re.sub(r"\W", "_", key, flags=re.ASCII)
                if name not in gauges:
                    gauges[name] = Gauge(name, f"The latest {key}", registry=registry)
                gauges[name].set(value)

    def stop_server() -> None:
        server.shutdown()
        server.server_close()

    return TrackerHandle(PrometheusCallback(), stop_server)
