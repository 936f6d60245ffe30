"""Puts the daemon's state into the status message and the log. Pure."""

import math
import operator
from collections.abc import Iterator

from msgspec.structs import replace

from schedd.admission.supply import Capacity
from schedd.config import WorkloadConfig
from schedd.daemon.control.deployment import Deployment
from schedd.protocol.status import Execution, PartitionStatus, Reload, State, Status, WorkloadStatus
from schedd.scheduler.arming import why_not_armed
from schedd.scheduler.workload import Workload

_MOST_UNMANAGED = 32
_WEAKER = {
    "deadline_ms": operator.gt,
    **dict.fromkeys(["rate_hz", "sources", "burst", "jitter_ms", "run_ms"], operator.lt),
}


def build_status(state: State, deployment: Deployment | None, reload: Reload | None) -> Status:
    if deployment is None:
        return Status(state)
    config, supply = deployment.config, deployment.admission.supply
    return Status(
        state,
        config.device.id,
        {name: _partition(c, config.policy_name(name)) for name, c in supply.capacities.items()},
        {name: _workload(name, deployment) for name in config.workloads},
        reload,
        unmanaged=tuple(deployment.occupants.unmanaged[:_MOST_UNMANAGED]),
        unmanaged_note=deployment.occupants.note,
        mode=config.mode,
        modes=tuple(config.modes),
    )


def why_no_promise(name: str, deployment: Deployment) -> str | None:
    """Of an admitted workload. None if it has a promise, or is not critical in this mode."""
    if name in deployment.predicted_ms or not deployment.admission.admitted[name].config.critical:
        return None
    policy = deployment.config.policy_name(deployment.workloads[name].partition)
    return f'no latency is promised under policy "{policy}"'


def shortfalls(new: Deployment, old: Deployment | None) -> Iterator[str]:
    """What it does not serve or promise, and where it promises less than the one before."""
    for name, refusal in new.admission.refused.items():
        yield f"{name} is left out: {refusal}"
    for name in new.workloads:
        if why := why_no_promise(name, new):
            yield f"{name}: {why}"
    yield from (f"{name}: {why}" for name, why in new.socket_only.items())
    if old is None:
        return
    if old.config.mode not in (None, new.config.mode):
        instead = f", so the mode is now {new.config.mode}" if new.config.mode else ""
        yield f"mode {old.config.mode} is gone{instead}"
    for name in old.predicted_ms:
        was, now = old.config.workloads[name], new.config.workloads.get(name)
        if not (now and now.critical):
            yield f"{name}: its promise ends, as it is {'not critical' if now else 'removed'}"
        elif not new.config.is_active(name):
            yield f"{name}: its promise ends, as it is not in mode {new.config.mode}"
        elif name in new.predicted_ms and (changes := ", ".join(_weakened_keys(was, now))):
            yield f"{name}: its promise is weaker: {changes}"


def _weakened_keys(was: WorkloadConfig, now: WorkloadConfig) -> Iterator[str]:
    """A promise is a deadline, which is kept for jobs that come as declared."""
    for key, weaker in _WEAKER.items():
        before, after = getattr(was, key), getattr(now, key)
        if before is not None and after is not None and weaker(after, before):
            yield f"{key} went from {before:g} to {after:g}"


def summarize(workload: Workload, predicted_ms: float | None) -> str:
    parts = [f"partition {workload.partition}"]
    if workload.reservation.config.is_program:
        parts.append("a program is attached" if workload.executor else "no program is attached")
    elif how := _execution(workload):
        parts[0] += f" ({how.sms} SMs)" if how.sms else ""
        parts += [
            f"{workload.runs.typical_ns / 1e6:.2f} ms a job on {how.device}",
            "graph replay" if how.launch == "graph" else "eager",
            how.describe_pausing(),
        ]
    if workload.inactive:
        parts.append("outside the mode")
    if predicted_ms:
        parts.append(
            f"worst latency {predicted_ms:.3g} of {workload.reservation.config.deadline_ms:g} ms"
        )
    return f"{workload.name}: {', '.join(parts)}"


def _execution(workload: Workload) -> Execution | None:
    how = workload.model.execution
    if how is None or workload.reservation.preemptible:
        return how
    note = how.note if how.launch == "eager" and how.sms else None  # others are about preemption
    return replace(how, pausing="none", pause_points=None, blocking_ms=None, note=note)


def _partition(capacity: Capacity, policy: str) -> PartitionStatus:
    partition = capacity.partition
    return PartitionStatus(
        kind=partition.kind,
        policy=policy,
        graphics=partition.graphics,
        isolates=partition.isolates,
        sms=None if partition.cores else capacity.units,
        cores=partition.cores,
        profile=partition.instance.profile if partition.instance else None,
        uuid=partition.instance.uuid if partition.instance else None,
    )


def _workload(name: str, deployment: Deployment) -> WorkloadStatus:
    config = deployment.config.workloads[name]
    status = WorkloadStatus(
        kind=config.kind,
        class_=config.class_,
        ready=False,
        rate_hz=config.rate_hz,
        deadline_ms=config.deadline_ms,
        inactive=not deployment.config.is_active(name),
    )
    if (workload := deployment.workloads.get(name)) is None:
        return replace(status, problem=f"left out: {deployment.admission.refused[name]}")
    if config.is_program:
        return _program(status, workload)
    predicted_ms = deployment.predicted_ms.get(name)
    unkept = deployment.violations.get(name) or why_no_promise(name, deployment)
    may_be_armed = config.critical and config.kind == "model"
    policy = deployment.config.policy_of(workload.partition)
    not_armed = why_not_armed(workload, policy) if may_be_armed else None
    return replace(
        status,
        armed=may_be_armed and not not_armed,
        not_armed=not_armed,
        ready=not workload.unready_because,
        partition=workload.partition,
        run_ms=round(workload.runs.typical_ns / 1e6, 3),
        predicted_ms=round(predicted_ms, 3) if predicted_ms and predicted_ms < math.inf else None,
        promise_kept=name not in deployment.violations if predicted_ms else None,
        promised_via=deployment.promises[name].way if predicted_ms else None,
        inputs=workload.model.signature.inputs,
        sizes=workload.model.signature.sizes,
        pictures=workload.model.signature.pictures,
        stateful=bool(config.state),
        streams=workload.model.streams,
        outputs=dict(workload.model.outputs),
        execution=_execution(workload),
        worker_pid=workload.model.worker_pid if workload.executor else None,
        problem=workload.unready_because or unkept,
        taken_out=deployment.is_quarantined(workload),
        pids=tuple(sorted(deployment.occupants.pids(workload))) if config.run_ms else (),
    )


def _program(status: WorkloadStatus, workload: Workload) -> WorkloadStatus:
    """It is ready for a program whether or not one runs."""
    status = replace(status, ready=True, partition=workload.partition, attached=False)
    if workload.executor is None:
        return status
    how = _execution(workload)
    unpausable = how and how.blocking_ms is None and workload.reservation.preemptible
    return replace(
        status,
        attached=True,
        pids=workload.model.pids,
        execution=how,
        problem=f"its program cannot be preempted: {how.note}" if how and unpausable else None,
    )
