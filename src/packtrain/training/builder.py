"""Loads the model, builds the trainer and its components, and runs it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from transformers import TrainerCallback, TrainingArguments

from packtrain.batching.dataloader import StepLoader, build_step_loader
from packtrain.config.normalize import RunSpec
from packtrain.data.formats.prompts import build_saved_template
from packtrain.data.prepared import PreparedData
from packtrain.errors import UserError
from packtrain.evaluation.evaluator import Evaluator
from packtrain.generation.engine import GenerationEngine, collect_stop_token_ids
from packtrain.model.loading import LoadedModel, has_unused_parameters, load_model, probe_first_layers
from packtrain.model.statistics import ParameterStats
from packtrain.objectives.base import Objective, create_objective
from packtrain.objectives.reference import ReferenceLogprobCache
from packtrain.objectives.registry import get_objective_spec
from packtrain.packing.schedule import BatchSchedule
from packtrain.packing.statistics import estimate_workload
from packtrain.packing.synthetic import SyntheticPackFactory
from packtrain.planning.run_estimate import resolve_pack_tokens
from packtrain.planning.schedule import ScheduleTotals, compute_schedule_totals
from packtrain.runs.checkpoints import MANIFEST_FILE, Checkpoint
from packtrain.runs.directory import RunDirectory
from packtrain.runs.fingerprint import RunIdentity
from packtrain.runtime.distributed import DistributedContext
from packtrain.training.arguments import build_training_arguments
from packtrain.training.callbacks.completions import LogCompletionsCallback
from packtrain.training.callbacks.metrics_file import MetricsFileCallback
from packtrain.training.callbacks.profiler import ProfilerCallback
from packtrain.training.callbacks.progress_bar import ProgressBarCallback
from packtrain.training.callbacks.trackers import TrackerCallback
from packtrain.training.checkpoint_manager import CheckpointManager
from packtrain.training.execution.memory_planner import MemoryPlanner
from packtrain.training.model_writer import ModelWriter
from packtrain.training.optimizers.factory import get_optimizer_class_and_kwargs
from packtrain.training.progress import TrainingProgress
from packtrain.training.signals import SignalHandler
from packtrain.training.strategies import create_strategy
from packtrain.training.summary import build_run_metadata, format_run_summary
from packtrain.training.trainer import PackTrainer

log = logging.getLogger(__name__)


def run_training(
    spec: RunSpec,
    data: PreparedData,
    schedule: BatchSchedule,
    run_directory: RunDirectory,
    identity: RunIdentity,
    dist_context: DistributedContext,
    signal_handler: SignalHandler,
) -> None:
    """Train on `data`, starting or resuming the run in `run_directory`, and save the final model there."""
    strategy = create_strategy(spec, dist_context)
    start_checkpoint = dist_context.run_on_rank_zero(lambda: run_directory.find_resume_checkpoint(identity))
    if start_checkpoint and start_checkpoint.step > schedule.total_steps:
        raise UserError(
            f"its step {start_checkpoint.step} is past the end of a run of {schedule.total_steps} steps.",
            str(start_checkpoint.path),
        )
    checkpoint_path = _distribute_checkpoint(start_checkpoint, spec, run_directory, dist_context)

    # The probe must run before Trainer's arguments exist, since from then on ZeRO-3 shards every model that is loaded.
    probe_result = None
    if spec.has_sharded_weights:
        probe_result = dist_context.run_on_rank_zero(lambda: probe_first_layers(spec, data, checkpoint_path))
    tuned_spec = dist_context.run_on_rank_zero(
        lambda: resolve_pack_tokens(spec, data, schedule, run_directory.metadata if start_checkpoint else {})
    )
    staging_directory = run_directory.checkpoint_store.staging_directory
    arguments = build_training_arguments(
        spec, schedule.total_steps, staging_directory, strategy.build_trainer_arguments()
    )
    loaded_model = load_model(spec, data, checkpoint_path, probe_result)
    forward_config = loaded_model.base_model.forward_config
    # The tuned sizes assume the chunked head, which never holds the logits of a whole pack.
    if forward_config.chunked_head:
        spec = replace(spec, pack_tokens=tuned_spec.pack_tokens, eval_pack_tokens=tuned_spec.eval_pack_tokens)
    _configure_inference_defaults(spec, data, loaded_model)
    _configure_unused_parameters(spec, loaded_model, arguments)

    progress = _load_progress(start_checkpoint)
    parameter_stats = ParameterStats.from_model(loaded_model.model)
    checkpoint_manager = CheckpointManager(
        spec, schedule, run_directory, start_checkpoint, progress, parameter_stats, strategy, dist_context
    )
    loader = build_step_loader(spec, forward_config, schedule, data.train, spec.pack_tokens)
    objective = _create_objective(spec, loaded_model, identity, checkpoint_path)
    evaluator = Evaluator(objective, data.evals)
    objective.register_dataset(data.train, schedule.example_order)
    batch_source = objective.create_batch_source(loader, loaded_model.model)
    pack_factory = SyntheticPackFactory(forward_config.layout, data.max_branch_length, data.max_token_id)
    memory_planner = MemoryPlanner(spec, loaded_model, dist_context, pack_factory, batch_source.max_pack_tokens)

    def report_memory_plan() -> None:
        with checkpoint_manager.handle_write_errors("run.json"):
            run_directory.update_metadata({"recomputed_layers": memory_planner.recomputed_layers})
        memory_planner.suggest_larger_packs(loader)

    trainer = PackTrainer(
        spec=spec,
        loaded_model=loaded_model,
        schedule=schedule,
        objective=objective,
        batch_source=batch_source,
        evaluator=evaluator,
        strategy=strategy,
        dist_context=dist_context,
        memory_planner=memory_planner,
        report_memory_plan=report_memory_plan,
        checkpoint_manager=checkpoint_manager,
        model_writer=ModelWriter(spec, loaded_model, data.tokenizer),
        signal_handler=signal_handler,
        progress=progress,
        args=arguments,
        processing_class=data.tokenizer.hf_tokenizer,
        optimizer_cls_and_kwargs=get_optimizer_class_and_kwargs(spec, arguments, loaded_model.model),
    )

    def start_run() -> None:
        checkpoint_manager.check_disk_space()
        totals = _compute_totals(spec, loader)
        previous_precision = run_directory.metadata.get("precision", spec.precision)
        if start_checkpoint and previous_precision != spec.precision:
            log.warning("The run started in %s and continues in %s.", previous_precision, spec.precision)
        with checkpoint_manager.handle_write_errors("run.json"):
            run_directory.start_run(identity, start_checkpoint, build_run_metadata(spec, loaded_model, totals, data))
        resume_notice = f"\nResuming from {start_checkpoint.path}" if start_checkpoint else ""
        log.info("%s%s", format_run_summary(spec, loaded_model, totals), resume_notice)

    with signal_handler.set_interruptible(False), ExitStack() as exit_stack:
        dist_context.run_on_rank_zero(start_run)
        if dist_context.is_rank_zero:
            trainer.add_callback(MetricsFileCallback(run_directory.metrics_log, checkpoint_manager.handle_write_errors))
            for callback in _iter_reporting_callbacks(spec, data, loaded_model, run_directory, exit_stack):
                trainer.add_callback(callback)
        trainer.run(checkpoint_path)


def _distribute_checkpoint(
    start_checkpoint: Checkpoint | None, spec: RunSpec, run_directory: RunDirectory, dist_context: DistributedContext
) -> str | None:
    """Return the path at which this rank can read `start_checkpoint`, copying it to this machine if necessary.

    Under DDP only rank 0 writes checkpoints, so the machines need not share a file system.
    """
    if dist_context.is_shared_directory(run_directory.path):
        return str(start_checkpoint.path) if start_checkpoint else None
    if not spec.uses_ddp:
        raise UserError(
            f"under {spec.strategy} every rank saves a shard, so all machines must share this directory.", "output_dir"
        )
    if not start_checkpoint:
        return None
    received_directory = run_directory.checkpoint_store.staging_directory / "received"
    dist_context.broadcast_files(start_checkpoint.path, start_checkpoint.manifest.checksums, received_directory)
    is_on_first_machine = spec.topology.rank < spec.topology.local_world_size
    return str(start_checkpoint.path if is_on_first_machine else received_directory)


def _configure_inference_defaults(spec: RunSpec, data: PreparedData, loaded_model: LoadedModel) -> None:
    """Set the chat template and stop tokens that are saved, so that a server prompts the model as it was trained."""
    data.tokenizer.hf_tokenizer.chat_template = build_saved_template(spec.config, data)
    generation_config = loaded_model.base_model.generation_config
    stop_token_ids = collect_stop_token_ids(generation_config, *data.stop_token_ids)
    if stop_token_ids != collect_stop_token_ids(generation_config):
        generation_config.eos_token_id = stop_token_ids


def _configure_unused_parameters(spec: RunSpec, loaded_model: LoadedModel, arguments: TrainingArguments) -> None:
    """Make DDP search for unused parameters only if the config or the model requires it."""
    if spec.uses_ddp:
        is_required = spec.config.ddp_find_unused_parameters or has_unused_parameters(spec, loaded_model)
        arguments.ddp_find_unused_parameters = is_required


def _load_progress(start_checkpoint: Checkpoint | None) -> TrainingProgress:
    if not start_checkpoint:
        return TrainingProgress()
    return TrainingProgress.from_dict(start_checkpoint.manifest.progress, str(start_checkpoint.path / MANIFEST_FILE))


def _create_objective(
    spec: RunSpec, loaded_model: LoadedModel, identity: RunIdentity, checkpoint_path: str | None
) -> Objective:
    reference = None
    if get_objective_spec(spec.config).uses_reference:
        reference = ReferenceLogprobCache(spec, loaded_model.model, identity["base model"], checkpoint_path)
    return create_objective(spec.config, reference)


def _compute_totals(spec: RunSpec, loader: StepLoader) -> ScheduleTotals:
    token_count = loader.schedule.sum_over_examples(loader.dataset.token_counts)
    workload = estimate_workload(loader.schedule, loader.dataset, token_count, loader.partition_config)
    return compute_schedule_totals(loader.schedule, loader.dataset, spec.topology.world_size, workload)


def _iter_reporting_callbacks(
    spec: RunSpec, data: PreparedData, loaded_model: LoadedModel, run_directory: RunDirectory, exit_stack: ExitStack
) -> Iterator[TrainerCallback]:
    """Yield the callbacks that the config enables on rank 0. `exit_stack` closes those that hold resources."""
    config = spec.config
    yield exit_stack.enter_context(closing(TrackerCallback(config, run_directory)))
    yield exit_stack.enter_context(closing(ProgressBarCallback()))
    if config.profiler_steps:
        trace_path = run_directory.path / "profiler_trace.json"
        profiler_callback = ProfilerCallback(config.profiler_steps_start, config.profiler_steps, trace_path)
        yield exit_stack.enter_context(closing(profiler_callback))
    if config.eval_table_size and spec.has_sharded_weights:
        log.info("eval_table_size has no effect while the weights are sharded.")
    elif config.eval_table_size:
        tokenizer = data.tokenizer.hf_tokenizer
        stop_token_ids = collect_stop_token_ids(loaded_model.base_model.generation_config, tokenizer.eos_token_id)
        generation_engine = GenerationEngine(spec, loaded_model, tokenizer, stop_token_ids)
        yield LogCompletionsCallback(config, generation_engine, tokenizer, data.evals, run_directory.path)
