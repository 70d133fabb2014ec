"""The config keys for experiment trackers, profiling and Hub uploads. None of them affects the trained weights."""

from typing import Annotated, Literal

from pydantic import Field

from packtrain.config.schema.base import BaseConfig, Integer, NonEmptyStr, PositiveInt


class ReportingConfig(BaseConfig):
    eval_table_size: Annotated[Integer, Field(ge=0)] = 0
    """At each evaluation, generate completions for this many evaluation prompts."""
    eval_max_new_tokens: PositiveInt = 128
    """Generate at most this many tokens for each completion of `eval_table_size`."""

    use_wandb: bool | None = None
    """Log to Weights & Biases. `wandb_project` implies this. The API key is read from `WANDB_API_KEY`."""
    wandb_project: NonEmptyStr | None = None
    """Log to this W&B project. The default is `packtrain`."""
    wandb_entity: NonEmptyStr | None = None
    """The W&B project belongs to this user or team."""
    wandb_name: NonEmptyStr | None = None
    """The W&B run has this name. The default is the name of the output directory."""
    wandb_run_id: NonEmptyStr | None = None
    """Log to the existing W&B run with this id. A resumed training run reuses its own id automatically."""
    wandb_group: NonEmptyStr | None = None
    """Add the W&B run to this group."""
    wandb_tags: tuple[NonEmptyStr, ...] = ()
    """Add these tags to the W&B run."""
    wandb_mode: Literal["online", "offline", "disabled"] | None = None
    """Select the W&B mode. The default is the value of `WANDB_MODE`, or `online`."""
    use_tensorboard: bool = False
    """Write TensorBoard event files to `OUTPUT_DIR/runs`."""
    use_mlflow: bool | None = None
    """Log to MLflow. `mlflow_tracking_uri` and `mlflow_experiment_name` each imply this."""
    mlflow_tracking_uri: NonEmptyStr | None = None
    """Log to this MLflow tracking URI. The default is the value of `MLFLOW_TRACKING_URI`, or a database at
    `OUTPUT_DIR/mlflow.db`."""
    mlflow_experiment_name: NonEmptyStr | None = None
    """Log to this MLflow experiment. The default is `packtrain`."""
    mlflow_run_name: NonEmptyStr | None = None
    """The MLflow run has this name. The default is the name of the output directory."""
    use_otel_metrics: bool = False
    """Serve the latest metrics over HTTP for Prometheus to scrape."""
    otel_metrics_host: NonEmptyStr = "127.0.0.1"
    """The metrics server listens on this address. It has no authentication."""
    otel_metrics_port: Annotated[Integer, Field(gt=0, lt=65536)] = 8000
    """The metrics server listens on this port."""
    profiler_steps: Annotated[Integer, Field(ge=0)] = 0
    """Write a PyTorch profiler trace of this many steps to `OUTPUT_DIR/profiler_trace.json`."""
    profiler_steps_start: Annotated[Integer, Field(ge=0)] = 0
    """Start the profiler after this many steps. The first step is never profiled."""

    hub_model_id: Annotated[str, Field(pattern=r"^([\w.-]+/)?[\w.-]+$")] | None = None
    """Push the final model and its model card to this repository on the Hugging Face Hub."""
    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"] = "end"
    """Select what is pushed to the Hub. `end` pushes the final model. `every_save` also pushes the model of each
    checkpoint. `checkpoint` adds the complete checkpoint as `last-checkpoint`, and `all_checkpoints` adds each complete
    checkpoint under its own name."""
    hub_private_repo: bool = True
    """Create the Hub repository as private, and refuse to push to an existing public one."""

    @property
    def uses_wandb(self) -> bool:
        is_requested = bool(self.wandb_project) if self.use_wandb is None else self.use_wandb
        return is_requested and self.wandb_mode != "disabled"

    @property
    def uses_mlflow(self) -> bool:
        is_implied = bool(self.mlflow_tracking_uri or self.mlflow_experiment_name)
        return is_implied if self.use_mlflow is None else self.use_mlflow
