"""Decides which worker process runs each model, and which models need to be pausable. Pure."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from schedd.config import Config
from schedd.daemon.workload import Workload
from schedd.errors import ScheddError
from schedd.partitions.layout import Partition, cuda_environment
from schedd.partitions.shares import Want
from schedd.policies.base import Policy
from schedd.runtimes.base import Source
from schedd.worker.messages import Load


class Assignment(NamedTuple):
    """One worker process."""

    loads: dict[str, Load]
    cores: tuple[int, ...]
    green: dict[str, Want]
    environment: dict[str, str]


def assign(
    config: Config,
    policy: Policy,
    partitions: Mapping[str, Partition],
    workloads: Collection[Workload],
) -> list[Assignment]:
    """A process for each model, so that one's fault is not another's, unless they must share."""
    green = {name: partition.want for name, partition in partitions.items() if partition.want}
    processes = defaultdict(list)
    for workload in workloads:
        if workload.config.kind == "model":
            group = workload.config.group
            # Green contexts run side by side only within one process.
            key = () if green else ("group", group) if group else ("own", workload.name)
            processes[key].append(workload)

    assignments = []
    for first, *others in processes.values():
        for other in others:
            if other.partition != first.partition and not green:
                raise ScheddError(
                    f"workloads.{other.name}.group: it shares a process with {first.name}, so it "
                    f'must be on the same partition: set partition = "{first.partition.name}"'
                )
        loads = {w.name: _load(config, policy, w, workloads) for w in (first, *others)}
        environment = cuda_environment(config, first.partition)
        if first.partition.cores:
            environment["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the daemon
        assignments.append(Assignment(loads, first.partition.cores, green, environment))
    return assignments


def _load(
    config: Config, policy: Policy, workload: Workload, workloads: Collection[Workload]
) -> Load:
    assert workload.config.model is not None
    rivals = [w for w in workloads if w.partition == workload.partition or not w.fenced]
    rank = policy.rank(workload.traits)
    urgency = len({other for w in rivals if (other := policy.rank(w.traits)) < rank})
    inputs = {name: declared.spec for name, declared in workload.config.inputs.items()}
    return Load(
        source=Source(workload.config.model, str(config.folder), inputs, workload.config.args),
        partition=workload.partition.name,
        critical=workload.config.critical,
        urgency=urgency,
        pausable=urgency > 0,
        without_gates=None if config.device.gates else "device.gates is false",
    )
