"""Prepares a run's data and identity before loading any model, so a finished or incompatible run exits quickly."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from packtrain.config.normalize import RunSpec, normalize_config
from packtrain.config.schema.root import Config
from packtrain.data.prepare import prepare_data
from packtrain.data.prepared import PreparedData
from packtrain.data.sources.in_memory import InMemoryData
from packtrain.errors import UserError
from packtrain.model.fingerprint import compute_initial_digest, fingerprint_initial_files
from packtrain.packing.schedule import BatchSchedule
from packtrain.planning.schedule import build_training_schedule
from packtrain.runs.directory import RunDirectory
from packtrain.runs.fingerprint import compute_run_identity, list_identity_differences
from packtrain.runs.history import RunHistory
from packtrain.runs.integrity import verify_weights
from packtrain.runs.reporting import hub
from packtrain.runs.reporting.html import write_report
from packtrain.runs.reporting.model_card import get_model_card_path, write_model_card
from packtrain.runtime.device import configure_cpu_training, configure_thread_count, detect_topology
from packtrain.runtime.distributed import DistributedContext
from packtrain.runtime.startup import freeze_imported_objects
from packtrain.training.signals import SignalHandler
from packtrain.utils.hub import download_snapshot

log = logging.getLogger(__name__)


def launch_training(config: Config, memory_data: InMemoryData, overwrite: bool, signal_handler: SignalHandler) -> Path:
    """Start or resume the run of `config` on this rank, and return its output directory."""
    spec = normalize_config(config, detect_topology())
    if spec.device == "cpu":
        configure_cpu_training(spec.topology)
    elif spec.has_offloaded_optimizer:
        configure_thread_count(spec.topology)
    run_directory = RunDirectory(config, overwrite)
    dist_context = DistributedContext(spec)
    config = config.model_copy(update=dist_context.run_on_rank_zero(lambda: _resolve_pinned_keys(run_directory)))
    spec = replace(spec, config=config)
    if config.hub_model_id:
        dist_context.run_on_rank_zero(hub.require_token)
    with ExitStack() as exit_stack:
        dist_context.run_on_rank_zero(lambda: exit_stack.enter_context(run_directory.acquire_lock()))
        resumed_identity = dist_context.run_on_rank_zero(run_directory.get_resumed_identity)
        # The cache's lock lets one rank on each file system prepare the data.
        data = prepare_data(config, spec.topology.world_size, memory_data, resumed_identity)
        spec = normalize_config(data.resolve_config(config), spec.topology)
        identity = compute_run_identity(spec, data.get_identity())
        dist_context.run_on_rank_zero(lambda: run_directory.check_compatibility(identity))
        schedule = build_training_schedule(spec, data.train)
        dist_context.run_on_rank_zero(lambda: _check_new_run_memory(spec, data, schedule, run_directory))
        identity["base model"] = compute_initial_digest(config)
        verified_checksums = dist_context.run_on_rank_zero(
            lambda: verify_weights(config.base_model, config.lora_model_dir)
        )
        identity |= dist_context.run_on_rank_zero(lambda: fingerprint_initial_files(config, verified_checksums))
        dist_context.run_on_rank_zero(lambda: run_directory.check_compatibility(identity))
        rank_zero_identity = dist_context.run_on_rank_zero(lambda: identity)
        if identity_changes := list_identity_differences(rank_zero_identity, identity):
            raise UserError(f"rank {spec.topology.rank} and rank 0 disagree on {'; '.join(identity_changes)}.")
        if is_finished := dist_context.run_on_rank_zero(lambda: run_directory.is_finished(identity)):
            log.info("The run in %s is finished. Pass --overwrite to train it again.", run_directory.path)
        else:
            with freeze_imported_objects():
                from packtrain.training.builder import run_training

            run_training(spec, data, schedule, run_directory, identity, dist_context, signal_handler)
        dist_context.run_on_rank_zero(lambda: _finalize_run(run_directory, has_trained=not is_finished))
    dist_context.destroy_groups()
    return run_directory.path


def _resolve_pinned_keys(run_directory: RunDirectory) -> dict[str, Any]:
    """Return the config keys that a run fixes at its start, such as the hub model's commit, which may later change."""
    config = run_directory.config
    pinned_keys = run_directory.get_pinned_keys()
    if not (config.revision_of_model or pinned_keys.get("revision_of_model") or Path(config.base_model).is_dir()):
        snapshot_directory = download_snapshot(config.base_model, None, ["config.json"], "base_model")
        pinned_keys["revision_of_model"] = snapshot_directory.name
    return pinned_keys


def _check_new_run_memory(
    spec: RunSpec, data: PreparedData, schedule: BatchSchedule, run_directory: RunDirectory
) -> None:
    """Check the memory requirements before the weights are downloaded. A run that has taken steps is known to fit."""
    if run_directory.overwrite or not run_directory.metrics_log.has_steps():
        with freeze_imported_objects():
            from packtrain.planning.run_estimate import check_memory_requirements

        check_memory_requirements(spec, data, schedule)


def _finalize_run(run_directory: RunDirectory, has_trained: bool) -> None:
    """Write the model card and the report, and push to the hub. Without `has_trained`, do only what is missing."""
    if not has_trained and "config" not in run_directory.metadata:
        return
    history = RunHistory.from_directory(run_directory.path)
    hub_model_id = run_directory.config.hub_model_id
    if has_trained or not get_model_card_path(run_directory.path).exists():
        write_model_card(history)
    if has_trained or not (run_directory.path / "report.html").exists():
        write_report([history], run_directory.path / "report.html")
    if hub_model_id and run_directory.metadata.get("pushed_to") != hub_model_id:
        hub.push_model(run_directory.config, history)
        run_directory.update_metadata({"pushed_to": hub_model_id})
