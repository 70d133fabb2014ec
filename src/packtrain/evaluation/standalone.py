"""Implements `packtrain evaluate`: loads each of a run's models in turn and evaluates it."""

from collections.abc import Sequence
from dataclasses import replace

from packtrain.data.prepare import prepare_run_data
from packtrain.data.prepared import PreparedData
from packtrain.data.sources.in_memory import InMemoryData
from packtrain.errors import UserError
from packtrain.evaluation.evaluator import Evaluator
from packtrain.evaluation.held_out import RunMetadata, prepare_held_out_data
from packtrain.model.fingerprint import compute_initial_digest
from packtrain.model.loading import create_autocast_context
from packtrain.objectives.base import create_objective
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.objectives.reference import ReferenceLogprobCache, ReferenceProvider
from packtrain.objectives.registry import get_objective_spec
from packtrain.results.saved_model import SavedModel
from packtrain.runtime.distributed import DistributedContext
from packtrain.runtime.memory import release_memory

# Maps a model's name, a dataset's name and a metric's name to the value.
EvaluationResults = dict[str, dict[str, dict[str, float]]]


def evaluate_models(
    models: Sequence[SavedModel], initial_model: SavedModel, memory_data: InMemoryData
) -> EvaluationResults:
    """Return the metrics of `models`. `initial_model` is the model that the run started from."""
    config = models[-1].config
    initial_reference = initial_model.model_reference
    run_metadata_list = _list_run_metadata(models)
    if run_metadata_list:
        data = prepare_held_out_data(config, memory_data, run_metadata_list)
    else:
        world_size = initial_reference.run_metadata.get("world_size", 1)
        data = prepare_run_data(config, world_size, memory_data, initial_reference.identity)

    requested_models = {model.model_reference.name: model for model in models}
    models_to_load = requested_models
    if get_objective_spec(config).uses_reference:
        if run_metadata_list:
            _check_initial_weights(initial_model)
        # The first model that is loaded computes the reference log-probabilities.
        models_to_load = {initial_reference.name: initial_model} | requested_models

    results = {}
    reference = None
    for name, model in models_to_load.items():
        results[name], reference = _evaluate_model(model, data, reference, is_requested=name in requested_models)
        release_memory()
    return {name: results[name] for name in requested_models}


def _list_run_metadata(models: Sequence[SavedModel]) -> list[RunMetadata]:
    """Return the run.json of each distinct run that produced one of `models`."""
    metadata_by_run_id = {}
    for model in models:
        model_reference = model.model_reference
        if model_reference.directory and model_reference.identity:
            metadata_by_run_id[model_reference.run_metadata["run_id"]] = model_reference.run_metadata
    return list(metadata_by_run_id.values())


def _check_initial_weights(initial_model: SavedModel) -> None:
    """Raise UserError if the weights of `initial_model` differ from those that the run recorded."""
    recorded_digest = initial_model.model_reference.identity.get("base model")
    if recorded_digest and recorded_digest != compute_initial_digest(initial_model.config):
        raise UserError(
            "the run started from other weights, which are the reference for its rewards. "
            "Set base_model and lora_model_dir as they were in training.",
            "lora_model_dir",
        )


def _evaluate_model(
    saved_model: SavedModel, data: PreparedData, reference: ReferenceProvider | None, *, is_requested: bool
) -> tuple[dict[str, dict[str, float]], ReferenceProvider | None]:
    """Return the metrics of `saved_model` by dataset, and the reference for the next model.

    If the objective needs a reference and `reference` is None, this model becomes the reference. A model that is only
    loaded for that purpose has `is_requested` false and gets no metrics.
    """
    saved_model = replace(saved_model, config=data.resolve_config(saved_model.config))
    spec = saved_model.spec
    loaded_model = saved_model.load_weights(data)
    if reference is None and get_objective_spec(spec.config).uses_reference:
        reference = ReferenceLogprobCache(spec, loaded_model.model, compute_initial_digest(spec.config), None)
    objective = create_objective(spec.config, reference)
    evaluator = Evaluator(objective, data.evals)
    logprob_computer = LogprobComputer(
        spec, loaded_model.model, loaded_model.base_model.forward_config, spec.device, DistributedContext(spec)
    )
    with create_autocast_context(spec):
        objective.setup(logprob_computer)
        metrics_by_dataset = evaluator.evaluate_model(logprob_computer).by_dataset if is_requested else {}
    for name, metrics in metrics_by_dataset.items():
        dataset = data.evals[name]
        metrics |= objective.derive_metrics(metrics)
        metrics |= {"examples": len(dataset), "tokens": int(dataset.supervised_counts.sum())}
    return metrics_by_dataset, reference
