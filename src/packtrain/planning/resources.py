"""Defines the memory and disk space that a machine has, and that a run requires."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from packtrain.config.normalize import RunSpec
from packtrain.runtime import memory
from packtrain.storage.atomic_io import get_free_disk_bytes
from packtrain.storage.schema import JsonRecord, json_key

GIB = 2**30


@dataclass(frozen=True)
class HardwareLimits(JsonRecord):
    """A machine's capacities in bytes. An unknown limit is None."""

    device_memory: Annotated[int, json_key("device_memory")]
    host_memory: Annotated[int | None, json_key("host_memory")] = None
    disk: Annotated[int | None, json_key("disk")] = None

    @classmethod
    def from_local_host(cls, spec: RunSpec) -> "HardwareLimits":
        disk_bytes = get_free_disk_bytes(Path(spec.config.output_dir).expanduser())
        host_bytes = memory.get_capacity_bytes("cpu")
        if spec.device == "cpu":
            device_bytes = host_bytes // spec.topology.local_world_size
        else:
            device_bytes = memory.get_capacity_bytes(spec.device)
        if spec.config.device_map:
            device_bytes *= spec.topology.device_count
        return cls(device_bytes, host_bytes, disk_bytes)


@dataclass(frozen=True)
class DeviceMemory(JsonRecord):
    """One device's peak memory usage by category, in bytes."""

    weights: Annotated[int, json_key("weights")]
    gradients: Annotated[int, json_key("gradients")]
    optimizer: Annotated[int, json_key("optimizer")]
    activations: Annotated[int, json_key("activations")]
    other: Annotated[int, json_key("other")]
    """The process's own memory, scratch space and temporarily gathered weights."""

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())

    @property
    def model_state_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer


@dataclass(frozen=True)
class ResourceRequirements:
    device_memory: DeviceMemory
    transient_bytes: int
    """The additional device memory that DeepSpeed's optimizer step may allocate temporarily."""
    host_memory_bytes: int
    disk_bytes: int
    recomputed_layers: int
    layer_count: int

    def list_insufficient_resources(self, hardware_limits: HardwareLimits) -> list[str]:
        """Return the names of the resources whose requirement exceeds its limit in `hardware_limits`."""
        resources = [
            ("device memory", self.device_memory.total_bytes, hardware_limits.device_memory),
            ("host memory", self.host_memory_bytes, hardware_limits.host_memory),
            ("disk", self.disk_bytes, hardware_limits.disk),
        ]
        return [name for name, required, limit in resources if limit is not None and required > limit]
