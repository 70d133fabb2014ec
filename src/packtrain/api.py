"""The public Python API, with one function per command.

The functions import heavy libraries lazily, so that `import packtrain` and `packtrain --help` stay fast.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packtrain.config.loading import ConfigSource, load_config, parse_options
from packtrain.config.resources import copy_resources
from packtrain.config.schema.root import Config
from packtrain.config.schema.sampling import SamplingParams
from packtrain.data.sources.in_memory import InMemoryData, add_test_data, check_same_examples, read_training_data
from packtrain.errors import RunError, UserError, require_extra
from packtrain.runtime.startup import defer_unused_imports, freeze_imported_objects, is_command
from packtrain.training.signals import SignalHandler
from packtrain.utils.logging import configure_logging, replace_flags

if TYPE_CHECKING:
    from packtrain.data.prepared import PreparedData
    from packtrain.diagnostics.results import DiagnosticReport
    from packtrain.evaluation.standalone import EvaluationResults
    from packtrain.exporters.safetensors import MergeResult
    from packtrain.planning.run_estimate import RunEstimate
    from packtrain.results.inference_session import InferenceSession
    from packtrain.results.saved_model import SavedModel
    from packtrain.runs.model_lookup import ModelReference

# `base` (the base model), `result` (the final model), a checkpoint's step number, or a model directory.
ModelName = str | int | Path

log = logging.getLogger(__name__)


def _wrap_api_call[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to configure logging for the call, and to restore the process's state afterwards.

    If it is called from Python instead of from a command, messages name its keyword arguments instead of flags.
    """

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        argument_names: dict[str, str] = {}
        if not is_command():
            names: tuple[str, ...] = (
                *inspect.signature(function).parameters,
                *map(str, kwargs),
                *SamplingParams.model_fields,
            )
            argument_names = {name: name for name in names} | {"overwrite": "overwrite=True"}
            if "checkpoints" in names:
                argument_names["checkpoint"] = "checkpoints"
        with configure_logging(argument_names=argument_names):
            try:
                return function(*args, **kwargs)
            except (UserError, RunError) as error:
                error.args = (replace_flags(str(error), argument_names),)
                raise

    return call_function


@_wrap_api_call
def check(config: ConfigSource, /, **overrides: object) -> Config:
    """Validate a config and return it. Nothing is downloaded.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        **overrides: Values that replace top-level keys of `config`.

    Raises:
        UserError: The config is invalid. The message lists every error.
    """
    return _load_config_and_data(config, None, overrides)[0]


@_wrap_api_call
def preprocess(config: ConfigSource, /, data: object = None, **overrides: object) -> "PreparedData":
    """Tokenize the datasets into the cache, and return the prepared data.

    `train`, `plan` and `evaluate` accept the result as their `data`.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        data: A list of rows, a DataFrame or a `datasets.Dataset` to train on instead of the config's dataset. In a
            `DatasetDict` or a mapping of these, `train` is the training split and the others are evaluation splits.
        **overrides: Values that replace top-level keys of `config`.
    """
    from packtrain.data.prepare import prepare_run_data
    from packtrain.data.preview import format_histogram, format_totals
    from packtrain.runs.directory import RunDirectory

    loaded_config, memory_data = _load_config_and_data(config, data, overrides)
    prepared = prepare_run_data(
        _apply_recorded_config(loaded_config),
        1,
        memory_data,
        RunDirectory(loaded_config, overwrite=False).get_resumed_identity(),
    )
    log.info("%s\n%s", format_totals(prepared.train, prepared.evals), format_histogram(prepared.train))
    return prepared


@_wrap_api_call
def plan(
    config: ConfigSource,
    /,
    data: object = None,
    *,
    num_processes: int = 1,
    gpus: int | None = None,
    gpu_memory: str | float | None = None,
    host_memory: str | float | None = None,
    gpu_tflops: str | float | None = None,
    **overrides: object,
) -> "RunEstimate":
    """Estimate the steps, memory, disk space and time that training would take. No weights are loaded.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        data: In-memory data as for `preprocess`, or the result of `preprocess`.
        num_processes: Estimate for this many processes on this machine.
        gpus: Estimate for another machine with this many GPUs. This requires `gpu_memory`.
        gpu_memory: The memory of each GPU of the other machine, such as "24GB".
        host_memory: The CPU memory of the other machine.
        gpu_tflops: The peak TFLOP/s of each GPU of the other machine, for the time estimate.
        **overrides: Values that replace top-level keys of `config`.
    """
    loaded_config, memory_data = _load_config_and_data(config, data, overrides)
    loaded_config = _apply_recorded_config(loaded_config)
    if (gpus or host_memory or gpu_tflops) and not gpu_memory:
        raise UserError("planning for another machine needs --gpu_memory, such as 24GB.")
    defer_unused_imports(loaded_config)
    from packtrain.planning.run_estimate import TargetHardware, estimate_run

    target_hardware = TargetHardware(gpus or num_processes, gpu_memory, host_memory, gpu_tflops) if gpu_memory else None
    return estimate_run(loaded_config, memory_data, num_processes, target_hardware)


@_wrap_api_call
def train(config: ConfigSource, /, data: object = None, *, overwrite: bool = False, **overrides: object) -> Path:
    """Train a model, or resume the run in `output_dir`, and return the output directory.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        data: In-memory data as for `preprocess`, or the result of `preprocess`.
        overwrite: Replace the run in `output_dir` with a new one, instead of resuming it.
        **overrides: Values that replace top-level keys of `config`.
    """
    loaded_config, memory_data = _load_config_and_data(config, data, overrides)
    with SignalHandler().install_handlers() as signal_handler:
        defer_unused_imports(loaded_config)
        with freeze_imported_objects():
            from packtrain.training.launch import launch_training

        return launch_training(loaded_config, memory_data, overwrite, signal_handler)


@_wrap_api_call
def evaluate(
    config: ConfigSource, /, data: object = None, *, checkpoints: Sequence[ModelName] = (), **overrides: object
) -> "EvaluationResults":
    """Evaluate models on each evaluation dataset, and return the metrics by model and then by dataset.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        data: In-memory data as for `preprocess`, or the result of `preprocess`.
        checkpoints: The models to evaluate. Each is "base", "result" (the final model), a checkpoint's step number or a
            model directory. The default is the base model, and the final model if it exists.
        **overrides: Values that replace top-level keys of `config`.
    """
    from packtrain.runs.model_lookup import BASE_MODEL_NAME, RESULT_MODEL_NAME, has_result, resolve_model_reference

    loaded_config, memory_data = _load_config_and_data(config, data, overrides)
    if not loaded_config.has_eval_data:
        raise UserError("there is no evaluation data. Set val_set_size or test_datasets.", "config")
    model_names = checkpoints
    if not model_names:
        model_names = [BASE_MODEL_NAME, RESULT_MODEL_NAME] if has_result(loaded_config) else [BASE_MODEL_NAME]
    base_model, *models = _open_saved_models(
        loaded_config,
        [resolve_model_reference(loaded_config, name) for name in (BASE_MODEL_NAME, *model_names)],
        overrides,
    )

    from packtrain.evaluation.standalone import evaluate_models

    return evaluate_models(models, base_model, memory_data)


@_wrap_api_call
def merge_lora(
    config: ConfigSource, /, *, checkpoint: ModelName | None = None, dtype: str | None = None, **overrides: object
) -> "MergeResult":
    """Merge the adapter into its base model, and write the merged model to OUTPUT_DIR/merged.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        checkpoint: A checkpoint's step number or an adapter directory. The default is the final adapter.
        dtype: "bf16", "fp16" or "fp32". The default is the run's precision, or fp32 if rounding to that precision would
            lose part of the adapter's update.
        **overrides: Values that replace top-level keys of `config`.
    """
    saved_model = _open_saved_model(config, checkpoint, overrides)
    from packtrain.exporters.safetensors import merge_adapter

    return merge_adapter(saved_model, dtype)


@_wrap_api_call
def export(
    config: ConfigSource,
    /,
    *,
    format: str = "gguf",
    quantization: str = "f16",
    checkpoint: ModelName | None = None,
    **overrides: object,
) -> Path:
    """Export the model to OUTPUT_DIR/gguf for llama.cpp and Ollama, and return the path of the GGUF file.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        format: The file format. Only "gguf" is supported.
        quantization: The data type of the weights, "f16" or "q8_0".
        checkpoint: A checkpoint's step number or a model directory. The default is the final model.
        **overrides: Values that replace top-level keys of `config`.
    """
    if format != "gguf":
        raise UserError("the only supported format is gguf. For safetensors, use packtrain merge-lora.", "--format")
    require_extra("gguf", "export", "export")
    saved_model = _open_saved_model(config, checkpoint, overrides)
    from packtrain.exporters.gguf import export_gguf

    return export_gguf(saved_model, quantization.lower())


@_wrap_api_call
def inference(config: ConfigSource, /, *, checkpoint: ModelName | None = None, **options: object) -> "InferenceSession":
    """Load a model for generation, and return a session whose `ask` method generates a completion for a prompt.

    Args:
        config: The path of a YAML file, or a mapping of config keys.
        checkpoint: "base", a checkpoint's step number or a model directory. The default is the final model.
        **options: Generation options, and values that replace top-level keys of `config`. The generation options are
            `temperature`, `top_p`, `top_k`, `min_p`, `stop`, `samples`, `system`, `max_new_tokens`, `max_input_tokens`
            and `parallel`. Decoding is greedy unless `temperature` is set.
    """
    sampling_params = parse_options(
        SamplingParams, {key: options.pop(key) for key in SamplingParams.model_fields if key in options}
    )
    sampling_keys = {"samples", "top_p", "top_k", "min_p"} & sampling_params.model_fields_set
    if sampling_keys and not sampling_params.temperature:
        raise UserError(f"--{min(sampling_keys)} needs a --temperature above 0.")
    saved_model = _open_saved_model(config, checkpoint, options)
    from packtrain.results.inference_session import InferenceSession

    return InferenceSession(saved_model, sampling_params)


@_wrap_api_call
def report(folder: str | Path, *others: str | Path, output: str | Path | None = None) -> Path:
    """Write an HTML report of a run, or a comparison of several runs, and return its path.

    Args:
        folder: The output directory of a run, which need not be finished.
        *others: The output directories of other runs to compare it with.
        output: The file to write. The default is report.html in `folder`.
    """
    from packtrain.runs.history import RunHistory
    from packtrain.runs.reporting.html import write_report

    histories = [RunHistory.from_directory(Path(directory).expanduser()) for directory in (folder, *others)]
    return write_report(histories, Path(output).expanduser() if output else histories[0].directory / "report.html")


@_wrap_api_call
def doctor(config: ConfigSource | None = None, /) -> "DiagnosticReport":
    """Check this machine's software and storage, benchmark its hardware, and return the report.

    Args:
        config: A config whose directories are checked instead of the default ones.
    """
    loaded_config = load_config(config or {"base_model": "none"}, data_optional=True)
    from packtrain.diagnostics.runner import run_diagnostics

    return run_diagnostics(loaded_config)


@_wrap_api_call
def init(model: str | Path, data: str | Path, *, output: str | Path = "config.yml", **overrides: object) -> Path:
    """Write a starter config for a model and a dataset, and return its path.

    Args:
        model: A Hugging Face Hub id, a model directory, or the output directory of an earlier run to fine-tune further.
        data: A data file, a directory of data files, or a dataset id on the Hub.
        output: The config file to write. It must not exist.
        **overrides: Top-level keys, dataset keys or field mapping keys to set, such as `field_output="intent"`.
    """
    from packtrain.data.detection.starter_config import build_starter_config
    from packtrain.results.inherited_prompt import get_prompt_keys
    from packtrain.runs.model_lookup import get_starting_model_keys

    config_path = Path(output).expanduser()
    if config_path.exists():
        raise UserError("this file exists. Choose another path with --output.", str(config_path))
    output_dir = f"outputs/{'first-run' if config_path.stem == 'config' else config_path.stem}"
    initial_keys = get_starting_model_keys(str(model)) | get_prompt_keys(str(model))
    text = build_starter_config(initial_keys, str(data), output_dir, overrides)
    try:
        config_path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write the config: {error.strerror}.", str(config_path)) from None
    return config_path


@_wrap_api_call
def examples(folder: str | Path = ".") -> list[Path]:
    """Copy the example configs and the DeepSpeed configs to the directory `folder`, and return the new files.

    Existing files are not overwritten.
    """
    return copy_resources(Path(folder).expanduser())


def _load_config_and_data(
    source: ConfigSource, data: object, overrides: Mapping[str, Any]
) -> tuple[Config, InMemoryData]:
    """Return the config, with an entry for each in-memory dataset, and the rows of those datasets."""
    prepared = None
    if data is not None:
        from packtrain.data.prepared import PreparedData

        prepared = data if isinstance(data, PreparedData) else None
    memory_data = prepared.in_memory_data if prepared else read_training_data(data)
    if not memory_data.test_partitions or "test_datasets" in overrides:
        memory_data = _add_test_data(memory_data, source, overrides)
    config = load_config(
        source,
        {**overrides, **memory_data.overrides},
        in_memory=bool(memory_data.train),
        evaluation_splits=list(memory_data.splits),
    )
    memory_data.check_training_split(config)
    if prepared:
        check_same_examples(config, prepared.config, overrides)
    return config, memory_data


def _add_test_data(memory_data: InMemoryData, source: ConfigSource, overrides: Mapping[str, Any]) -> InMemoryData:
    keys = {**source, **overrides} if isinstance(source, Mapping) else overrides
    return add_test_data(memory_data, keys.get("test_datasets"))


def _apply_recorded_config(config: Config) -> Config:
    """Return `config` with the values that an existing run in its `output_dir` has pinned, as `train` would use it."""
    from packtrain.runs.directory import RunDirectory

    return config.model_copy(update=RunDirectory(config, overwrite=False).get_pinned_keys())


def _open_saved_model(config: ConfigSource, checkpoint: ModelName | None, overrides: dict[str, Any]) -> "SavedModel":
    """Open the model that `checkpoint` names. The default is the `lora_model_dir` override, or else the final model.

    axolotl's commands select the trained adapter with --lora_model_dir, so that key is removed from `overrides`.
    """
    from packtrain.runs.model_lookup import RESULT_MODEL_NAME, resolve_model_reference

    adapter_directory = overrides.pop("lora_model_dir", None)
    # A config that was trained on in-memory data may have keys that require evaluation data.
    overrides |= _add_test_data(InMemoryData(), config, overrides).overrides
    loaded_config = load_config(config, overrides, data_optional=True, evaluation_splits=["test"])
    model_reference = resolve_model_reference(loaded_config, checkpoint or adapter_directory or RESULT_MODEL_NAME)
    return _open_saved_models(loaded_config, [model_reference], overrides)[0]


def _open_saved_models(
    config: Config, models: Sequence["ModelReference"], override_keys: Collection[str]
) -> list["SavedModel"]:
    configs = [model.apply_recorded_config(config, override_keys) for model in models]
    defer_unused_imports(*configs)
    with freeze_imported_objects():
        from packtrain.results.saved_model import SavedModel
    return list(map(SavedModel, configs, models))
