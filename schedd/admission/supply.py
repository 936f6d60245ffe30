"""What a device and its partitions have to give."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from schedd.admission.bandwidth import SourcedValue
from schedd.admission.overhead import ASSUMED, Overheads
from schedd.admission.profile import ProfiledOn
from schedd.devices import DeviceRecord
from schedd.devices.partitions.layout import Partition


@dataclass(frozen=True)
class MemoryDomain:
    """Memory and its bandwidth: one for the device, or one for each datacenter MIG instance."""

    name: str
    bandwidth_gbps: SourcedValue | None
    memory_bytes: SourcedValue


@dataclass(frozen=True)
class Capacity:
    partition: Partition
    units: int  # SMs as CUDA counts them, or cores
    threads: int  # 0 on the CPU, where residency means nothing
    domain: MemoryDomain


@dataclass(frozen=True)
class Supply:
    device_name: str
    gpu: DeviceRecord | None
    capacities: Mapping[str, Capacity]
    overheads: Overheads = field(default_factory=lambda: ASSUMED)

    @property
    def partitions(self) -> dict[str, Partition]:
        return {name: capacity.partition for name, capacity in self.capacities.items()}

    def profiled_on(self, partition: str) -> ProfiledOn:
        capacity = self.capacities[partition]
        bandwidth = capacity.domain.bandwidth_gbps
        return ProfiledOn(self.device_name, capacity.units, bandwidth.value if bandwidth else None)

    def neighbours(self, partition: str) -> list[str]:
        """The other partitions that draw on the same memory."""
        domain = self.capacities[partition].domain
        return [n for n, c in self.capacities.items() if n != partition and c.domain == domain]
