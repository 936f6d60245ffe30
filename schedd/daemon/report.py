"""Puts the daemon's state into the status message and the log. Pure."""

from collections.abc import Collection, Mapping

from schedd.config import Config
from schedd.daemon.workload import Workload
from schedd.partitions.layout import Partition
from schedd.protocol.status import PartitionStatus, State, Status, WorkloadStatus

_PAUSING = {
    "none": "never paused",
    "gates": "paused by gates",
    "host": "paused from the host",
    "signal": "paused by SIGSTOP",
    "between_jobs": "paused only between jobs",
}


def build_status(
    state: State,
    config: Config,
    partitions: Mapping[str, Partition],
    workloads: Collection[Workload],
) -> Status:
    # CUDA's own count: on Thor it differs from the one that the MIG profile lists.
    sms = {w.partition.name: w.execution.sms for w in workloads if w.execution}
    return Status(
        state,
        config.device.id,
        config.policy,
        {name: _partition(partition, sms.get(name)) for name, partition in partitions.items()},
        {workload.name: _workload(workload) for workload in workloads},
    )


def summarize(workload: Workload) -> str:
    how = workload.execution
    assert how is not None
    parts = [
        f"{workload.typical_ns / 1e6:.2f} ms a job on {how.device}",
        f"partition {workload.partition.name}" + (f" ({how.sms} SMs)" if how.sms else ""),
        "graph replay" if how.launch == "graph" else "eager",
        _PAUSING[how.pausing],
    ]
    if how.pause_points:
        parts[-1] += f" at {how.pause_points} points up to {how.longest_stretch_ms} ms apart"
    return f"{workload.name}: {', '.join(parts)}" + (f" ({how.note})" if how.note else "")


def _partition(partition: Partition, sms: int | None) -> PartitionStatus:
    return PartitionStatus(
        kind=partition.kind,
        graphics=partition.graphics,
        isolates=partition.isolates,
        sms=sms,
        cores=partition.cores,
        profile=partition.instance.profile if partition.instance else None,
        uuid=partition.instance.uuid if partition.instance else None,
    )


def _workload(workload: Workload) -> WorkloadStatus:
    return WorkloadStatus(
        kind=workload.config.kind,
        class_=workload.config.class_,
        partition=workload.partition.name,
        ready=workload.executor is not None,
        rate_hz=workload.config.rate_hz,
        deadline_ms=workload.config.deadline_ms,
        run_ms=round(workload.typical_ns / 1e6, 3) or None,
        inputs=dict(workload.inputs),
        outputs=dict(workload.outputs),
        execution=workload.execution,
        worker_pid=workload.worker_pid,
        problem=workload.problem,
    )
