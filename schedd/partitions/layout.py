"""The partitions that a config asks for, what each isolates, and which workloads go there. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from schedd.config import Config
from schedd.partitions.mig import Instance
from schedd.partitions.shares import Want, profile_weight, share_cores

WHOLE = "device"


@dataclass(frozen=True)
class Partition:
    name: str
    kind: Literal["whole", "mig", "green", "cores"]
    graphics: bool
    instance: Instance | None = None
    want: Want | None = None  # a worker turns this into SMs, since only CUDA knows the groups
    cores: tuple[int, ...] = ()

    @property
    def isolates(self) -> tuple[str, ...]:
        """What the split itself keeps from other partitions."""
        if self.instance:
            own_memory = ("memory", "bandwidth") if self.instance.own_memory else ()
            return ("sms", *own_memory, "faults")
        return {"whole": (), "green": ("sms",), "cores": ("cores",)}[self.kind]


def lay_out(
    config: Config, instances: Mapping[str, Instance], usable_cores: Sequence[int]
) -> dict[str, Partition]:
    wanted = config.partitions
    on_cpu = config.device.gpu_index is None
    if not wanted or (config.device.split == "none" and not on_cpu):
        cores = tuple(usable_cores) if on_cpu else ()
        return {WHOLE: Partition(WHOLE, "whole", graphics=True, cores=cores)}
    if on_cpu:
        shares = share_cores(
            {name: p.cores for name, p in wanted.items() if p.cores},
            {name: p.sms or profile_weight(p.profile) for name, p in wanted.items() if not p.cores},
            usable_cores,
        )
        return {n: Partition(n, "cores", p.graphics, cores=shares[n]) for n, p in wanted.items()}
    if config.device.split == "green":
        return {
            name: Partition(name, "green", p.graphics, want=Want(p.sms, profile_weight(p.profile)))
            for name, p in wanted.items()
        }
    return {n: Partition(n, "mig", p.graphics, instance=instances[n]) for n, p in wanted.items()}


def place(config: Config, partitions: Mapping[str, Partition]) -> dict[str, Partition]:
    """Each workload's partition. One that names none goes where the fewest critical ones are."""
    placed = {}
    for name, workload in config.workloads.items():
        if workload.partition and workload.partition in partitions:
            placed[name] = partitions[workload.partition]
        elif workload.graphics:
            placed[name] = next(p for p in partitions.values() if p.graphics)
    for name in sorted(config.workloads, key=lambda name: not config.workloads[name].critical):
        crowd = Counter(p.name for other, p in placed.items() if config.workloads[other].critical)
        placed.setdefault(name, min(partitions.values(), key=lambda p: (crowd[p.name], p.graphics)))
    return {name: placed[name] for name in config.workloads}


def cuda_environment(config: Config, partition: Partition) -> dict[str, str]:
    """What makes the partition a process's only CUDA device. It must be set before CUDA starts."""
    index = config.device.gpu_index
    visible = partition.instance.uuid if partition.instance else "" if index is None else str(index)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}
