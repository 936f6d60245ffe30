"""The partitions that a config asks for, what each isolates, and which workloads go there. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from schedd.config import Config, WorkloadConfig
from schedd.devices.mig.state import Instance
from schedd.devices.partitions.shares import SmRequest, profile_weight, share_cores

WHOLE = "device"


@dataclass(frozen=True)
class Partition:
    name: str
    kind: Literal["whole", "mig", "green", "cores"]
    graphics: bool
    instance: Instance | None = None
    sm_request: SmRequest | None = None  # a worker resolves it: only CUDA knows the groups
    cores: tuple[int, ...] = ()

    @property
    def isolates(self) -> tuple[str, ...]:
        """What the split itself keeps from other partitions."""
        if self.instance:
            own_memory = ("memory", "bandwidth") if self.instance.own_memory else ()
            return ("sms", *own_memory, "faults")
        return {"whole": (), "green": ("sms",), "cores": ("cores",)}[self.kind]


def _is_split(config: Config) -> bool:
    device = config.device
    return bool(config.partitions) and (device.split != "none" or device.gpu_index is None)


def partition_names(config: Config) -> list[str]:
    return list(config.partitions) if _is_split(config) else [WHOLE]


def lay_out(
    config: Config, instances: Mapping[str, Instance], usable_cores: Sequence[int]
) -> dict[str, Partition]:
    wanted = config.partitions
    on_cpu = config.device.gpu_index is None
    if not _is_split(config):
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
            name: Partition(
                name, "green", p.graphics, sm_request=SmRequest(p.sms, profile_weight(p.profile))
            )
            for name, p in wanted.items()
        }
    return {n: Partition(n, "mig", p.graphics, instance=instances[n]) for n, p in wanted.items()}


def fixed_partition(name: str, config: Config, partitions: Mapping[str, Partition]) -> str | None:
    """Where a workload has to be, or None if schedd may choose."""
    workload = config.workloads[name]
    if workload.partition in partitions:
        return workload.partition
    if workload.graphics:
        return next(p.name for p in partitions.values() if p.graphics)
    first = next(iter(partitions.values()))
    if workload.group and not first.sm_request:  # a group moves as one, so not at all
        named = (w.partition for w in config.workloads.values() if w.group == workload.group)
        return next((partition for partition in named if partition in partitions), first.name)
    return None


def place(
    config: Config, partitions: Mapping[str, Partition], current: Mapping[str, str] = {}
) -> dict[str, str]:
    """Where to try each workload first: where it is, or where the fewest critical ones are."""
    placed = {
        name: partition
        for name in config.workloads
        if (partition := fixed_partition(name, config, partitions) or current.get(name))
    }
    for name in sorted(config.workloads, key=lambda name: not config.workloads[name].critical):
        crowd = Counter(p for other, p in placed.items() if config.workloads[other].critical)
        placed.setdefault(name, min(partitions, key=lambda p: (crowd[p], partitions[p].graphics)))
    return {name: placed[name] for name in config.workloads}


def process_of(name: str, workload: WorkloadConfig, partition: Partition) -> tuple[str, ...]:
    """A process for each model, so that one's fault is not another's, unless they must share."""
    if workload.kind == "model" and partition.sm_request:
        return ("green",)  # green contexts run side by side only within one process
    return ("group", workload.group) if workload.group else ("own", name)


def is_confined(workload: WorkloadConfig, partition: Partition) -> bool:
    """Green contexts bind only schedd's own process. An outside program takes the whole GPU."""
    return not (workload.kind == "external" and partition.sm_request)


def cuda_environment(config: Config, partition: Partition) -> dict[str, str]:
    """What makes the partition a process's only CUDA device. It must be set before CUDA starts."""
    return only_visible(partition.instance.uuid if partition.instance else config.device.gpu_index)


def only_visible(gpu: int | str | None) -> dict[str, str]:
    """Takes a GPU's number as nvidia-smi counts, a MIG UUID, or None for no GPU."""
    visible = "" if gpu is None else str(gpu)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}
