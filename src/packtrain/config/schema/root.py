"""The top-level config: the training keys, with axolotl's names and meanings, and the rules between keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from packtrain.config.schema.base import (
    Fraction,
    Integer,
    InvalidKeyError,
    NonEmptyStr,
    NonNegativeFloat,
    Number,
    PositiveFloat,
    PositiveInt,
)
from packtrain.config.schema.data import DataConfig, FieldMapping
from packtrain.config.schema.fsdp import FsdpConfig, FsdpOption
from packtrain.config.schema.model import ModelConfig
from packtrain.config.schema.objective import PreferenceConfig
from packtrain.config.schema.optimizer import OptimizerArguments, get_argument_names
from packtrain.config.schema.reporting import ReportingConfig

OptimizerName = Literal[
    "adamw_torch_fused",
    "adamw_torch",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
    "adafactor",
    "adagrad",
    "rmsprop",
    "sgd",
    "muon",
    "adamw_bnb_8bit",
    "adamw_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "ademamix",
    "ademamix_8bit",
    "paged_ademamix_8bit",
    "paged_ademamix_32bit",
    "lion_8bit",
    "lion_32bit",
    "paged_lion_8bit",
    "paged_lion_32bit",
    "rmsprop_bnb",
    "rmsprop_bnb_8bit",
    "rmsprop_bnb_32bit",
]
SchedulerName = Literal[
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]
SchedulerKwargs = dict[str, bool | int | float | str]

_TORCH_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "adagrad", "rmsprop", "sgd")
_PREFERENCE_FORMATS = ("chat_template", "prompt_completion", "alpaca", "alpaca:chat")
_MUTUALLY_EXCLUSIVE_KEYS = (
    ("load_in_4bit", "load_in_8bit"),
    ("max_steps", "max_tokens"),
    ("warmup_steps", "warmup_ratio"),
    ("eval_steps", "evals_per_epoch"),
    ("save_steps", "saves_per_epoch"),
)


class Config(ReportingConfig, PreferenceConfig, ModelConfig, DataConfig):
    """A validated config. The base classes declare the data, model, preference and reporting keys."""

    output_dir: NonEmptyStr = "model-out"
    """The final model, the checkpoints and the metrics are written to this output directory."""

    micro_batch_size: PositiveInt | None = None
    """Each rank processes this many rows per micro-batch. The default is 1."""
    gradient_accumulation_steps: PositiveInt | None = None
    """Each optimizer step accumulates the gradients of this many micro-batches. The default is 1."""
    batch_size: PositiveInt | None = None
    """Each rank processes this many rows per optimizer step. It equals `micro_batch_size` times
    `gradient_accumulation_steps`."""
    eval_batch_size: PositiveInt | None = None
    """A forward pass in evaluation holds up to this many times `sequence_len` tokens. By default, it holds as many
    tokens as a forward pass in training."""
    sample_packing: bool | None = None
    """Fill each row of a batch with as many examples as fit in `sequence_len`, instead of one example per row. The
    default is false, or true with `pretraining_dataset`."""
    share_prefixes: bool = True
    """Compute a prefix that several examples have in common, such as a system prompt, only once per forward pass."""
    group_by_prefix: bool = False
    """Schedule examples that have a long common prefix in the same optimizer step, so that more tokens are shared. Each
    step's batch is then less diverse."""
    pack_tokens: PositiveInt | None = None
    """One forward pass computes at most this many tokens. The default is `micro_batch_size` times `sequence_len`, which
    is lowered on a CPU and raised on a GPU that it would leave underutilized."""
    num_epochs: PositiveFloat = 1
    """Train for this many epochs. The value may be fractional."""
    max_steps: PositiveInt | None = None
    """Train for this many optimizer steps. This overrides `num_epochs`."""
    max_tokens: PositiveInt | None = None
    """Stop after the optimizer step at which the token count reaches this value. This overrides `num_epochs`."""

    learning_rate: NonNegativeFloat | None = None
    """This is the peak learning rate of the schedule. The default is 2e-4 with an adapter and 2e-5 for full
    fine-tuning. With `rl`, the defaults are 1e-5 and 1e-6."""
    optimizer: OptimizerName = "adamw_torch_fused"
    """Select the optimizer by its name in the transformers `Trainer`, or set `muon`."""
    optim_args: OptimizerArguments = OptimizerArguments()
    """Pass additional arguments to the optimizer. The entries `lr`, `weight_decay`, `eps` and `betas` set the
    corresponding top-level keys."""
    weight_decay: NonNegativeFloat = 0
    """Apply this weight decay to all trainable parameters except biases and normalization weights."""
    adam_beta1: Fraction = 0.9
    """Adam's first moment estimate decays at this rate."""
    adam_beta2: Fraction = 0.999
    """Adam's second moment estimate decays at this rate."""
    adam_epsilon: PositiveFloat = 1e-8
    """This value is added to the denominator of Adam's update for numerical stability."""
    max_grad_norm: NonNegativeFloat = 1
    """Clip the gradient to this global norm. A value of 0 disables clipping."""
    lr_scheduler: SchedulerName = "cosine"
    """Select the learning rate schedule by its name in the transformers `Trainer`."""
    lr_scheduler_kwargs: SchedulerKwargs = Field(default_factory=dict)
    """Pass additional arguments, such as `min_lr_rate`, to the learning rate scheduler."""
    cosine_min_lr_ratio: Annotated[Number, Field(ge=0, le=1)] = 0
    """The cosine schedule decays to this fraction of `learning_rate`."""
    warmup_steps: Annotated[Integer, Field(ge=0)] | None = None
    """Warm up the learning rate linearly for this many steps. If `warmup_ratio` is unset too, warmup takes 3% of the
    steps, up to 100 steps."""
    warmup_ratio: Annotated[Number, Field(ge=0, le=1)] | None = None
    """Warm up the learning rate linearly for this fraction of the steps."""

    bf16: bool | Literal["auto"] = "auto"
    """Train in bfloat16. `auto` selects bf16 if the hardware supports it natively, and otherwise fp16 on a CUDA GPU and
    fp32 on other devices."""
    fp16: bool | None = None
    """Train in float16 with loss scaling. Trainable weights stay in fp32. On a CPU, training uses fp32 instead."""
    tf32: bool = False
    """Allow a CUDA GPU to use TF32, which rounds the inputs of fp32 matrix multiplications."""
    master_weights: bool = False
    """In bf16 full fine-tuning, keep the weights and the optimizer state in fp32. By default, they are kept in bf16 and
    updated with stochastic rounding."""
    gradient_checkpointing: bool | Literal["full", "offload"] | None = None
    """Recompute activations in the backward pass to save memory. `true` recomputes only as many layers as memory
    requires, `full` recomputes every layer, and `offload` also moves the layers' inputs to CPU memory. The default is
    true if the model supports it and `device_map` is unset."""
    kernel_backend: Literal["auto", "triton", "torch"] = "auto"
    """Select the kernels. `auto` uses Triton kernels on an Ampere or later GPU, and packtrain's compiled kernels on a
    CPU. `triton` also runs on a CPU with `TRITON_INTERPRET=1`. `torch` uses only PyTorch operators."""
    device_map: NonEmptyStr | dict[str, Integer | str] | None = None
    """Split the model of a single process across devices, as `device_map` does in transformers. By default, each
    process uses one device."""

    ddp_find_unused_parameters: bool = False
    """Make DDP search for parameters that receive no gradient in every pass. This is enabled automatically if a test
    pass before training finds such a parameter."""
    deepspeed: NonEmptyStr | dict[str, Any] | None = None
    """Train with DeepSpeed. The value is the path of a DeepSpeed config, the name of a bundled one such as
    `zero2.json`, or the config itself as a mapping."""
    fsdp_config: FsdpConfig | None = None
    """Shard the model with FSDP2, using these settings. Their names may have the prefix `fsdp_`."""
    fsdp: tuple[FsdpOption, ...] | bool = ()
    """Enable FSDP with the older list of options, such as `[full_shard, auto_wrap]`."""

    logging_steps: PositiveInt = 1
    """Write a line to `metrics.jsonl` at this interval in steps."""
    eval_steps: PositiveFloat | None = None
    """Evaluate at this interval in steps. A value below 1 is a fraction of the total steps."""
    evals_per_epoch: Annotated[Integer, Field(ge=0)] | None = None
    """Evaluate this many times per epoch, at even intervals. If `eval_steps` is unset too, the default is 1."""
    save_steps: PositiveFloat | None = None
    """Save a checkpoint at this interval in steps. A value below 1 is a fraction of the total steps."""
    saves_per_epoch: Annotated[Integer, Field(ge=0)] | None = None
    """Save this many checkpoints per epoch, at even intervals. If `save_steps` is unset too, the default is 1. A value
    of 0 disables step-based checkpoints."""
    save_minutes: NonNegativeFloat = 30
    """Also save a checkpoint whenever the latest one is this many minutes old. A value of 0 disables time-based
    checkpoints."""
    save_total_limit: PositiveInt = 4
    """Keep this many checkpoints: the latest one, and then the most recent step-based ones. The checkpoint with the
    lowest eval loss is kept in addition."""
    save_only_model: bool = False
    """Omit the optimizer state from checkpoints, so that training cannot resume from them. A checkpoint that is saved
    on a signal still includes the optimizer state."""
    load_best_model_at_end: bool | None = None
    """Save a checkpoint whenever the eval loss reaches a new minimum, and use the best checkpoint as the final model.
    `early_stopping_patience` implies this."""
    early_stopping_patience: PositiveInt | None = None
    """Stop training after this many consecutive evaluations without a new minimum of the eval loss."""
    resume_from_checkpoint: NonEmptyStr | None = None
    """Resume training from this checkpoint directory. With this key, a larger `num_epochs` or `max_steps` extends the
    run."""
    auto_resume_from_checkpoints: bool = True
    """Resume the run in `output_dir` from its latest complete checkpoint."""
    loss_watchdog_threshold: Number | None = None
    """Stop training if the loss stays above this value for `loss_watchdog_patience` steps."""
    loss_watchdog_patience: PositiveInt = 3
    """Training stops after the loss has exceeded `loss_watchdog_threshold` for this many consecutive steps."""

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        for first, second in _MUTUALLY_EXCLUSIVE_KEYS:
            if getattr(self, first) and getattr(self, second):
                raise InvalidKeyError(second, f"{first} and {second} are both set. Keep one.")
        if self.bf16 is True and self.fp16:
            raise InvalidKeyError("fp16", "bf16 and fp16 are both true. Keep one.")
        if self.hub_model_id and self.hub_model_id in (self.base_model, self.lora_model_dir):
            raise InvalidKeyError("hub_model_id", "a push would overwrite the repository that the run starts from.")
        if self.rl and self.train_on_inputs:
            raise InvalidKeyError("train_on_inputs", f"rl: {self.rl} trains only on completions, not on prompts.")
        if self.cosine_min_lr_ratio and self.lr_scheduler != "cosine":
            raise InvalidKeyError("cosine_min_lr_ratio", "cosine_min_lr_ratio needs lr_scheduler: cosine.")
        for key in ("early_stopping_patience", "load_best_model_at_end"):
            if getattr(self, key) and not self.has_eval_data:
                raise InvalidKeyError(key, f"{key} needs evaluation data. Set val_set_size or test_datasets.")
        if self.is_streaming and not (self.max_steps or self.max_tokens):
            key = "pretraining_dataset" if self.pretraining_dataset else "streaming"
            raise InvalidKeyError(key, "a streamed dataset has no known length. Set max_steps or max_tokens.")
        for key in ("eval_steps", "save_steps"):
            if (value := getattr(self, key)) and value > 1 and value % 1:
                raise InvalidKeyError(key, f"{key} is {value}. Use an integer step count, or a fraction below 1.")
        return self

    @model_validator(mode="after")
    def _validate_field_mappings(self) -> Self:
        for path, dataset in self.index_datasets().items():
            if isinstance(dataset.type, FieldMapping):
                invalid_keys = dataset.type.get_objective_keys(is_preference=not self.rl)
                if invalid_keys:
                    reason = "is for supervised data. Use field_prompt and prompt_format" if self.rl else "needs rl"
                    raise InvalidKeyError((*path, "type", invalid_keys[0]), f"{invalid_keys[0]} {reason}.")
            if self.rl and isinstance(dataset.type, str) and dataset.type not in _PREFERENCE_FORMATS:
                hint = f"Use one of {', '.join(_PREFERENCE_FORMATS)}, or a field mapping."
                message = f"type {dataset.type} is not a preference format, which rl requires. {hint}"
                raise InvalidKeyError((*path, "type"), message)
        return self

    @model_validator(mode="after")
    def _validate_optimizer_arguments(self) -> Self:
        arguments = self.optim_args
        accepted_names = get_argument_names(self.optimizer)
        for name, value in arguments:
            if value and name not in accepted_names:
                hint = (
                    f"It accepts {', '.join(accepted_names)}."
                    if accepted_names
                    else "It is configured by top-level keys."
                )
                raise InvalidKeyError(
                    ("optim_args", name), f"optimizer {self.optimizer} does not accept {name}. {hint}"
                )
        if self.optimizer == "sgd" and arguments.nesterov and (not arguments.momentum or arguments.dampening):
            raise InvalidKeyError(("optim_args", "nesterov"), "nesterov needs a momentum above 0, and no dampening.")
        return self

    @model_validator(mode="after")
    def _validate_strategy(self) -> Self:
        if self.deepspeed and self.uses_fsdp:
            raise InvalidKeyError("deepspeed", "deepspeed and FSDP are both set. Keep one.")
        if not (self.deepspeed or self.uses_fsdp):
            return self
        strategy = "DeepSpeed" if self.deepspeed else "FSDP"
        if self.device_map:
            raise InvalidKeyError("device_map", f"{strategy} assigns the model to devices itself. Remove device_map.")
        # Adafactor and Muon need unsharded matrices. bitsandbytes supports only DeepSpeed's shards, and torchao only
        # FSDP's.
        supports_shards = self.uses_bitsandbytes_optimizer if self.deepspeed else self.uses_torchao
        if self.optimizer not in _TORCH_OPTIMIZERS and not supports_shards:
            message = f"{self.optimizer} cannot update parameters that {strategy} shards. Use adamw_torch_fused."
            raise InvalidKeyError("optimizer", message)
        if self.uses_fsdp and self.load_in_8bit:
            raise InvalidKeyError("load_in_8bit", "FSDP cannot shard int8 weights. Use adapter: qlora.")
        return self

    @model_validator(mode="after")
    def _validate_batch_size(self) -> Self:
        micro_batch_size, accumulation_steps = self.batch_factors
        expected_batch_size = micro_batch_size * accumulation_steps
        if self.batch_size and self.batch_size != expected_batch_size:
            raise InvalidKeyError(
                "batch_size",
                f"batch_size is {self.batch_size}, but micro_batch_size {micro_batch_size} times "
                f"gradient_accumulation_steps {accumulation_steps} is {expected_batch_size}. Make them equal.",
            )
        return self

    @property
    def batch_factors(self) -> tuple[int, int]:
        """The micro-batch size and the gradient accumulation steps. An unset one is derived from `batch_size`."""
        batch_size = self.batch_size or 1
        if accumulation_steps := self.gradient_accumulation_steps:
            return self.micro_batch_size or max(batch_size // accumulation_steps, 1), accumulation_steps
        micro_batch_size = self.micro_batch_size or 1
        return micro_batch_size, max(batch_size // micro_batch_size, 1)

    @property
    def optimizer_arguments(self) -> dict[str, Any]:
        """The entries of `optim_args` that are set and that the optimizer accepts."""
        return self.optim_args.model_dump(include=set(get_argument_names(self.optimizer)), exclude_none=True)

    @property
    def uses_torchao(self) -> bool:
        return self.optimizer in ("adamw_torch_8bit", "adamw_torch_4bit")

    @property
    def uses_bitsandbytes_optimizer(self) -> bool:
        return self.optimizer not in (*_TORCH_OPTIMIZERS, "adafactor", "muon") and not self.uses_torchao

    @property
    def uses_fsdp(self) -> bool:
        return bool(self.fsdp) or self.fsdp_config is not None

    @property
    def resolved_fsdp_config(self) -> FsdpConfig:
        """`fsdp_config`, with its unset values taken from the `fsdp` option list."""
        fsdp_config = self.fsdp_config or FsdpConfig()
        options = self.fsdp if isinstance(self.fsdp, tuple) else ()
        default_strategy = next((option.upper() for option in options if "shard" in option), "FULL_SHARD")
        strategy = fsdp_config.sharding_strategy or default_strategy
        should_reshard = fsdp_config.reshard_after_forward
        if should_reshard is None:
            should_reshard = strategy in ("FULL_SHARD", "HYBRID_SHARD")
        resolved = {
            "sharding_strategy": strategy,
            "reshard_after_forward": should_reshard,
            "offload_params": fsdp_config.offload_params or "offload" in options,
        }
        return fsdp_config.model_copy(update=resolved)

    @property
    def checkpointing_mode(self) -> bool | Literal["full", "offload"]:
        """`gradient_checkpointing` with its default resolved. FSDP's `activation_checkpointing` also enables it."""
        requested = not self.device_map if self.gradient_checkpointing is None else self.gradient_checkpointing
        return requested or self.resolved_fsdp_config.activation_checkpointing

    @property
    def has_eval_data(self) -> bool:
        return bool(self.val_set_size or self.test_datasets)

    @property
    def should_load_best_model(self) -> bool:
        requested = self.load_best_model_at_end
        return bool(self.early_stopping_patience) if requested is None else requested

    @property
    def uses_sample_packing(self) -> bool:
        return bool(self.pretraining_dataset) if self.sample_packing is None else self.sample_packing
