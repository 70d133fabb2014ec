"""Provides the collectives with which ranks coordinate. They run on the CPU through Gloo, so they never block a GPU."""

import atexit
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import distributed

from packtrain.config.normalize import RunSpec
from packtrain.errors import RunError, UserError
from packtrain.runtime.rendezvous import join_process_group

# Rank 0 may be downloading a model or writing a large checkpoint.
_TIMEOUT = timedelta(hours=6)


class DistributedContext:
    """The process group for coordination between ranks. With one process, every method works locally."""

    def __init__(self, spec: RunSpec) -> None:
        """Join the groups. Call this before slow work, so that no rank waits for that work under a short timeout."""
        self.topology = topology = spec.topology
        self.is_distributed = topology.world_size > 1
        self.is_rank_zero = topology.rank == 0
        join_process_group(spec)
        self._group: distributed.ProcessGroup | None = None
        if self.is_distributed:
            # Every rank is a member, so `new_group` does not return its non-member sentinel.
            self._group = cast(distributed.ProcessGroup, distributed.new_group(backend="gloo", timeout=_TIMEOUT))

    def destroy_groups(self) -> None:
        """Destroy the groups on all ranks together. A group's threads abort the process if they are active at exit."""
        if self.is_distributed:
            self.wait_for_all_ranks()
            distributed.destroy_process_group(self._group)
            self._group = None
            atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)

    def wait_for_all_ranks(self) -> None:
        self.all_reduce_max(0)

    def all_reduce_max(self, *values: int) -> list[int]:
        return [int(value) for value in self._all_reduce_scalars(values, distributed.ReduceOp.MAX)]

    def all_reduce_sum(self, *values: float) -> list[float]:
        return self._all_reduce_scalars(values, distributed.ReduceOp.SUM)

    def all_reduce_sum_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum the CPU `tensor` over all ranks in place, and return it."""
        return self._all_reduce_tensor(tensor, distributed.ReduceOp.SUM)

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 after a barrier. Every rank returns its result, or raises its UserError or
        RunError.
        """
        if not self.is_distributed:
            return function()
        self.wait_for_all_ranks()
        result_and_error: list[Any] = [None, None]
        if self.is_rank_zero:
            try:
                result_and_error[0] = function()
            except (UserError, RunError) as error:
                result_and_error[1] = error
        with _translate_collective_errors():
            distributed.broadcast_object_list(result_and_error, src=0, group=self._group)
        if result_and_error[1]:
            raise result_and_error[1]
        return result_and_error[0]

    def all_gather_object[T](self, value: T) -> list[T]:
        values = [value] * self.topology.world_size
        if self.is_distributed:
            with _translate_collective_errors():
                distributed.all_gather_object(values, value, group=self._group)
        return values

    def is_shared_directory(self, directory: Path) -> bool:
        """Return whether `directory` is the same directory on all ranks, as on a shared file system."""
        if self.topology.local_world_size == self.topology.world_size:
            return True
        marker_path = directory / self.run_on_rank_zero(lambda: f".seen-{uuid.uuid4().hex}")
        self.run_on_rank_zero(marker_path.touch)
        (is_missing,) = self.all_reduce_max(not marker_path.exists())
        self.run_on_rank_zero(marker_path.unlink)
        return not is_missing

    def broadcast_files(self, source_directory: Path, file_names: Iterable[str], target_directory: Path) -> None:
        """Copy rank 0's files in `source_directory` to `target_directory` on every other machine."""
        is_receiver = self.topology.local_rank == 0 and not self.is_rank_zero
        for name in file_names:
            # Every rank takes part in the broadcasts, but only one per machine writes the file.
            path = Path(os.devnull)
            if self.is_rank_zero:
                path = source_directory / name
            elif is_receiver:
                path = target_directory / name
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("rb") if self.is_rank_zero else path.open("wb") as file:
                while chunk := self.run_on_rank_zero(partial(file.read, 1 << 26)):
                    if is_receiver:
                        file.write(chunk)
        self.wait_for_all_ranks()

    def _all_reduce_scalars(
        self, values: tuple[float, ...], operation: "distributed.ReduceOp.RedOpType"
    ) -> list[float]:
        return self._all_reduce_tensor(torch.tensor(values, dtype=torch.float64), operation).tolist()

    def _all_reduce_tensor(self, tensor: torch.Tensor, operation: "distributed.ReduceOp.RedOpType") -> torch.Tensor:
        if self.is_distributed:
            with _translate_collective_errors():
                distributed.all_reduce(tensor, operation, self._group)
        return tensor


@contextmanager
def _translate_collective_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError("lost contact with another rank. See that rank's output for the cause.") from error
