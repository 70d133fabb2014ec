"""Chooses how many layers to recompute, verifies that with a worst-case pack, and retries when out of memory."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from packtrain.batching.dataloader import StepLoader
from packtrain.config.normalize import RunSpec
from packtrain.errors import RunError, UserError
from packtrain.model.introspection import get_decoder_layers
from packtrain.model.loading import LoadedModel
from packtrain.model.patches.activation_checkpointing import (
    ActivationProfile,
    configure_activation_checkpointing,
    profile_activations,
)
from packtrain.model.statistics import ParameterStats, estimate_activation_profile
from packtrain.packing.statistics import suggest_pack_tokens
from packtrain.packing.synthetic import SyntheticPackFactory
from packtrain.planning.sizes import (
    ActivationBudget,
    estimate_scratch_bytes,
    estimate_update_bytes,
    get_recomputation_mode,
)
from packtrain.runtime import memory
from packtrain.runtime.device import DTYPES
from packtrain.runtime.distributed import DistributedContext
from packtrain.training.execution.executor import StepExecutor

_PROFILE_PACK_TOKENS = 48
# A heap that is never trimmed grows to at most about this multiple of its allocated bytes.
_MAX_HEAP_OVERHEAD_FACTOR = 2
# Profiling is skipped if this multiple of the activations estimated from the model's shapes fits.
_SKIP_PROFILING_FACTOR = 6
# Suggested token limits are rounded down to a multiple of this.
_SUGGESTION_GRANULARITY = 128

log = logging.getLogger(__name__)


class OutOfMemoryError(RunError):
    """The device ran out of memory, and recomputing more layers is not possible or not allowed."""


class MemoryPlanner:
    def __init__(
        self,
        spec: RunSpec,
        loaded_model: LoadedModel,
        dist_context: DistributedContext,
        pack_factory: SyntheticPackFactory,
        max_pack_tokens: int,
    ) -> None:
        """`max_pack_tokens` is an upper bound on the tokens in any pack of the run."""
        self.spec = spec
        self.trained_model = loaded_model.model
        self.model = loaded_model.base_model
        self.dist_context = dist_context
        self.pack_factory = pack_factory
        self.max_pack_tokens = max_pack_tokens
        self.recomputation_mode = get_recomputation_mode(spec)
        self.layer_count = len(get_decoder_layers(self.model))
        if self.model.supports_gradient_checkpointing:
            # A model without known decoder layers is recomputed as a single unit.
            self.layer_count = max(self.layer_count, 1)
        elif spec.config.gradient_checkpointing:
            raise UserError(
                f"{type(self.model).__name__} cannot recompute its layers. Remove this key.", "gradient_checkpointing"
            )
        else:
            self.recomputation_mode = False
        self.activation_budget = ActivationBudget(spec, ActivationProfile(), 0)
        self.recomputed_layers = 0

    def plan_recomputation(self, executor: StepExecutor, *, has_optimizer_state: bool) -> None:
        """Choose and apply `recomputed_layers`. Every rank must call this, and all get the same number.

        The synthetic packs have a loss weight of 0, so a strategy that keeps their gradients only adds zeros.
        """
        gradient_bytes, pending_state_bytes = estimate_update_bytes(
            self.spec, ParameterStats.from_model(self.trained_model)
        )
        if has_optimizer_state or self.spec.config.device_map:
            pending_state_bytes = 0
        self._determine_budget(executor, gradient_bytes + pending_state_bytes)

        max_layer_count = self.layer_count if self.recomputation_mode else 0
        self._synchronize_recomputed_layers(
            self.activation_budget.count_layers_to_recompute(self.max_pack_tokens, max_layer_count)
        )
        # On a CPU, a worst-case pack takes seconds, so it is run only near the memory limit.
        has_ample_memory = self.spec.device == "cpu" and self._can_fit(_MAX_HEAP_OVERHEAD_FACTOR * self.max_pack_tokens)
        (needs_dry_run,) = self.dist_context.all_reduce_max(not has_ample_memory)
        if needs_dry_run:
            if not self._can_fit(self.max_pack_tokens):
                token_count = f"{self.max_pack_tokens:,}"
                log.warning("A pack of %s tokens may not fit in memory. %s", token_count, self._format_oom_hint())
            run_dry_run = partial(self._run_worst_case_pack, executor, pending_state_bytes)
            self.retry_on_oom(run_dry_run, can_retry=not self.spec.has_sharded_gradients)
            self._synchronize_recomputed_layers(self.recomputed_layers)
        if self.recomputed_layers:
            log.info("Recomputing %d of %d layers.", self.recomputed_layers, self.layer_count)

    def retry_on_oom[T](self, function: Callable[[], T], *, can_retry: bool) -> T:
        """Return `function()`, recomputing more layers after each out-of-memory error.

        `can_retry` must be false if other ranks wait for this one inside `function`. Raise OutOfMemoryError if no
        retry is possible.
        """
        while True:
            try:
                return function()
            except (RuntimeError, MemoryError) as error:
                if not memory.is_out_of_memory(error):
                    raise
            # The traceback references the activations until the handler has exited.
            memory.release_memory()
            if not (can_retry and self.recomputation_mode and self.recomputed_layers < self.layer_count):
                raise OutOfMemoryError(f"{self.spec.device} ran out of memory. {self._format_oom_hint()}")
            increment = max(self.recomputed_layers, self.layer_count // 4, 1)
            self._set_recomputed_layers(min(self.recomputed_layers + increment, self.layer_count))
            log.warning(
                "Out of memory. Trying again with %d of %d layers recomputed.", self.recomputed_layers, self.layer_count
            )

    def suggest_larger_packs(self, loader: StepLoader) -> None:
        """Log a larger `pack_tokens` if it would fit and let the examples of `loader` share more prefixes."""
        partition_config = loader.partition_config
        if not partition_config.layout.share_prefixes:
            return
        larger_sizes = [partition_config.pack_tokens << shift for shift in range(1, 6)]
        candidate_sizes = [size for size in larger_sizes if size // 2 < loader.max_step_tokens and self._can_fit(size)]
        if suggestion := suggest_pack_tokens(loader.schedule, loader.dataset, partition_config, candidate_sizes):
            pack_tokens, saved_fraction = suggestion
            log.info(
                "pack_tokens: %d would fit, and would compute %.0f%% fewer tokens.", pack_tokens, 100 * saved_fraction
            )

    def _can_fit(self, token_count: int) -> bool:
        return self.activation_budget.can_fit(token_count, self.recomputed_layers)

    def _determine_budget(self, executor: StepExecutor, update_bytes: int) -> None:
        """Set `activation_budget`, reserving `update_bytes` for gradients and optimizer state yet to be allocated."""
        is_estimate_sufficient = False
        if self.spec.device == "cpu" and self.model.forward_config.attention != "stock":
            element_bytes = DTYPES[self.spec.precision].itemsize
            self._set_budget(estimate_activation_profile(self.model, element_bytes), update_bytes)
            is_estimate_sufficient = self.activation_budget.can_fit(_SKIP_PROFILING_FACTOR * self.max_pack_tokens, 0)
        (needs_profiling,) = self.dist_context.all_reduce_max(not is_estimate_sufficient)
        if needs_profiling:
            activation_profile, transient_bytes = self._profile_activations(executor)
            self._set_budget(activation_profile, transient_bytes + update_bytes)

    def _profile_activations(self, executor: StepExecutor) -> tuple[ActivationProfile, int]:
        """Run a small pack, and return its activation profile and the bytes that it allocated temporarily."""
        device = self.spec.device
        pack = self.pack_factory.create_pack(min(_PROFILE_PACK_TOKENS, self.max_pack_tokens))
        if device != "cpu":
            memory.release_memory()
        with executor.discard_gradients(), profile_activations(self.model, len(pack.tokens)) as activation_profile:
            run_pack = partial(executor.accumulate_gradients, [pack], 0, ends_step=False)
            transient_bytes = memory.measure_transient_bytes(device, run_pack)
        return activation_profile, transient_bytes

    def _run_worst_case_pack(self, executor: StepExecutor, pending_state_bytes: int) -> None:
        """Run the largest possible pack after a minimal one, which allocates the gradients.

        A buffer of `pending_state_bytes` takes the place of the optimizer state that the first update will allocate.
        """
        with executor.discard_gradients():
            reserved_buffer = torch.ones(pending_state_bytes, dtype=torch.uint8, device=self.spec.device)
            packs = [self.pack_factory.create_pack(2), self.pack_factory.create_pack(self.max_pack_tokens)]
            executor.accumulate_gradients(packs, 0, ends_step=False)
            del reserved_buffer

    def _set_budget(self, activation_profile: ActivationProfile, reserved_bytes: int) -> None:
        available_bytes = memory.get_available_bytes(self.spec.device, self.spec.topology.local_world_size)
        workspace_bytes = estimate_scratch_bytes(self.spec, ParameterStats.from_model(self.model))
        self.activation_budget = ActivationBudget.from_available_bytes(
            self.spec, activation_profile, available_bytes, reserved_bytes + workspace_bytes
        )

    def _synchronize_recomputed_layers(self, local_layer_count: int) -> None:
        """Recompute the largest `local_layer_count` of any rank."""
        (layer_count,) = self.dist_context.all_reduce_max(local_layer_count)
        self._set_recomputed_layers(layer_count)

    def _set_recomputed_layers(self, layer_count: int) -> None:
        """Recompute `layer_count` layers. On a CPU, freed memory is kept for reuse only if there is ample memory."""
        self.recomputed_layers = layer_count
        configure_activation_checkpointing(self.model, layer_count, offload=self.activation_budget.is_offloading)
        if self.spec.device != "cpu":
            return
        heap_tokens = _MAX_HEAP_OVERHEAD_FACTOR * self.max_pack_tokens
        if not layer_count and self._can_fit(heap_tokens):
            memory.enable_heap_retention(self.activation_budget.estimate_peak_bytes(heap_tokens, 0))
        else:
            memory.disable_heap_retention()

    def _format_oom_hint(self) -> str:
        """Return a sentence that names the config changes with which the activations are predicted to fit."""
        config = self.spec.config
        budget = self.activation_budget
        max_length = self.pack_factory.max_length
        suggestions = []
        if not self.recomputation_mode and self.layer_count:
            suggestions.append("gradient_checkpointing: true")
        elif self.recomputation_mode is True and self.recomputed_layers < self.layer_count:
            suggestions.append("gradient_checkpointing: full")

        bytes_per_token = max(budget.estimate_peak_bytes(1, self.layer_count), 1)
        max_tokens = max(budget.budget_bytes, 0) // bytes_per_token
        max_tokens -= max_tokens % _SUGGESTION_GRANULARITY
        if 0 < max_tokens < self.max_pack_tokens:
            config_key = "pack_tokens" if max_tokens >= max_length else "sequence_len"
            suggestions.append(f"{config_key}: {max_tokens}")

        if not suggestions or not budget.can_fit(min(max_length, self.max_pack_tokens), self.layer_count):
            if self.spec.device != "cpu" and self.recomputation_mode != "offload":
                suggestions.append("gradient_checkpointing: offload")
            if not config.quantization:
                suggestions.append("adapter: qlora" if config.adapter else "adapter: lora")
        return f"Try {', or '.join(suggestions or ['a lower sequence_len or micro_batch_size'])}."
