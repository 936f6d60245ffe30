"""Prometheus metrics of state, read from the deployment at each scrape."""

import math
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from schedd.admission.schedulability import METRIC_UNITS
from schedd.daemon.control.deployment import Deployment
from schedd.daemon.programs.program import Program
from schedd.daemon.telemetry.gpu_process_metrics import GpuProcessMetrics
from schedd.devices.users import resident_bytes
from schedd.scheduler.workload import Workload

_Reading = Callable[[Deployment, Workload], float | None]


def _seconds(ms: float | None) -> float | None:
    return None if ms is None else ms / 1e3


def _of_programs(read: Callable[[Workload], float | None]) -> _Reading:
    return lambda _, w: read(w) if w.reservation.config.is_program else None


def _except_programs(read: Callable[[Workload], float | None]) -> _Reading:
    return lambda _, w: None if w.reservation.config.is_program else read(w)


def _blocking_s(workload: Workload) -> float | None:
    how = workload.model.execution
    if how is None or workload.executor is None:
        return None
    return math.inf if how.blocking_ms is None else how.blocking_ms / 1e3


# A name that ends in _total is a counter's. A reading of None leaves the series out.
_PER_WORKLOAD: dict[str, tuple[str, _Reading]] = {
    "workload_ready": (
        "1 while it can take jobs.",
        _except_programs(lambda w: not w.unready_because),
    ),
    "workload_taken_out": ("1 while it rests for failing.", lambda d, w: d.is_quarantined(w)),
    "jobs_waiting": ("Jobs in its queue.", _except_programs(lambda w: len(w.waiting))),
    "deadline_seconds": ("Its deadline.", lambda _, w: _seconds(w.reservation.config.deadline_ms)),
    "predicted_latency_seconds": (
        "Its worst latency, by the run times of now.",
        lambda d, w: _seconds(d.predicted_ms.get(w.name)),
    ),
    "promise_made": (
        "0 if it is critical, but its policy promises no latency.",
        lambda d, w: (
            w.name in d.predicted_ms if d.admission.admitted[w.name].config.critical else None
        ),
    ),
    "promise_kept": (
        "1 while its worst latency is within its deadline.",
        lambda d, w: w.name not in d.violations if w.name in d.predicted_ms else None,
    ),
    "slowdown_ratio": ("Its recent run time over its run time alone.", Deployment.slowdown),
    "bandwidth_limit_bytes_per_second": (
        "The least of its cap and what is left of its pool.",
        lambda _, w: min((each.gbps * 1e9 for each in w.buckets), default=None),
    ),
    "memory_traffic_bytes_total": (
        "Estimated off-chip bytes.",
        lambda _, w: w.counters.bytes_moved,
    ),
    "paused_seconds_total": (
        "Time that its jobs were paused.",
        lambda _, w: w.counters.paused_ns / 1e9,
    ),
    "throttled_seconds_total": (
        "Time held for bandwidth.",
        lambda _, w: w.counters.throttled_ns / 1e9,
    ),
    "worker_restarts_total": ("Times that its worker was replaced.", lambda d, w: d.restarts(w)),
    "tokens_total": (
        "Parts that it streamed.",
        lambda _, w: w.counters.parts if w.model.streams else None,
    ),
    "states": (
        "Clients' states held.",
        lambda _, w: len(w.states) if w.reservation.config.state else None,
    ),
    "jobs_armed_total": (
        "Jobs that an armed worker started by itself.",
        lambda _, w: w.counters.armed if w.reservation.config.critical else None,
    ),
    "jobs_foreseen_total": (
        "Jobs whose way was cleared before they came.",
        lambda _, w: w.counters.predicted if w.reservation.config.critical else None,
    ),
    "no_shows_total": (
        "Times that its way was cleared and no job came.",
        lambda _, w: w.counters.mispredicted if w.reservation.config.critical else None,
    ),
    "hold_overruns_total": (
        "Holds cut off at their declared time.",
        lambda _, w: w.counters.overruns if w.reservation.config.run_ms else None,
    ),
    "program_attached": (
        "1 while a program runs as it.",
        _of_programs(lambda w: w.executor is not None),
    ),
    "program_blocking_seconds": (
        "How long its program runs on after it is preempted.",
        _of_programs(_blocking_s),
    ),
    "program_device_seconds_total": (
        "Time that its programs ran on the device.",
        _of_programs(lambda w: w.counters.run_ns / 1e9),
    ),
    "workload_host_memory_bytes": (
        "Its processes' resident memory.",
        lambda d, w: (
            w.executor.report.resident_bytes
            if isinstance(w.executor, Program)
            else resident_bytes(d.occupants.pids(w))
        ),
    ),
}


class StateMetrics:
    def __init__(
        self, deployment: Callable[[], Deployment | None], is_ready: Callable[[], bool]
    ) -> None:
        self._deployment = deployment
        self._is_ready = is_ready
        self._gpu_processes = GpuProcessMetrics(deployment)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("schedd_ready", "1 while all is served.", self._is_ready())
        if deployment := self._deployment():
            yield from _workloads(deployment)
            yield from _modes(deployment)
            yield from _pipeline_steps(deployment)
            yield from _partitions(deployment)
            yield from self._gpu_processes.collect()


def _workloads(deployment: Deployment) -> Iterator[Metric]:
    admitted = GaugeMetricFamily("schedd_workload_admitted", "0 if left out.", labels=["workload"])
    for name in deployment.config.workloads:
        admitted.add_metric([name], name in deployment.workloads)
    yield admitted
    for metric, (meaning, read) in _PER_WORKLOAD.items():
        kind = CounterMetricFamily if metric.endswith("_total") else GaugeMetricFamily
        family = kind(f"schedd_{metric}", meaning, labels=["workload"])
        for name, workload in deployment.workloads.items():
            if (value := read(deployment, workload)) is not None:
                family.add_metric([name], value)
        yield family


def _modes(deployment: Deployment) -> Iterator[Metric]:
    config = deployment.config
    if not config.modes:
        return
    modes = GaugeMetricFamily("schedd_mode", "1 for the mode in force.", labels=["mode"])
    for name in config.modes:
        modes.add_metric([name], name == config.mode)
    active = GaugeMetricFamily("schedd_workload_active", "0 outside the mode.", labels=["workload"])
    for name in deployment.workloads:
        active.add_metric([name], config.is_active(name))
    yield from (modes, active)


def _pipeline_steps(deployment: Deployment) -> Iterator[Metric]:
    name, labels = "schedd_pipeline_step", ["workload", "step"]
    runs = CounterMetricFamily(f"{name}_runs_total", "Runs of a step.", labels=labels)
    time = CounterMetricFamily(f"{name}_seconds_total", "Their time, with pauses.", labels=labels)
    for workload in deployment.workloads.values():
        for step in workload.reservation.config.steps:
            count, ns = workload.counters.steps.get(step.name, (0, 0))
            runs.add_metric([workload.name, step.name], count)
            time.add_metric([workload.name, step.name], ns / 1e9)
    yield from (runs, time)


def _partitions(deployment: Deployment) -> Iterator[Metric]:
    labels = ["partition", "kind", "policy", "graphics", "isolates"]
    layout = GaugeMetricFamily("schedd_partition_units", "Its SMs or cores.", labels=labels)
    for name, capacity in deployment.admission.supply.capacities.items():
        p, policy = capacity.partition, deployment.config.policy_name(name)
        values = [name, p.kind, policy, str(p.graphics).lower(), ",".join(p.isolates)]
        layout.add_metric(values, capacity.units)
    yield layout
    for budget, (unit, scale) in METRIC_UNITS.items():
        for side in ("used", "limit"):
            meaning = f"The {budget} budget: {'reserved' if side == 'used' else 'available'}."
            name = f"schedd_budget_{budget}_{side}_{unit}"
            family = GaugeMetricFamily(name, meaning, labels=["partition"])
            for partition, uses in deployment.uses.items():
                for use in uses:
                    if use.budget == budget:
                        family.add_metric([partition], getattr(use, side) * scale)
            yield family
