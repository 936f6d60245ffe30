"""Prometheus metrics. Labels come from the config, never from a client."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from schedd.daemon.job import Outcome
from schedd.daemon.workload import Workload
from schedd.protocol.messages import Failure, Reason, Success

UNKNOWN = "(unknown)"
BUCKETS_S = [
    *(float(f"{step}e{power}") for power in range(-4, 1) for step in (1, 1.5, 2, 3, 5, 7)),
    10.0,
]
_STATUSES = ("ok", "refused", "expired", "failed")
_CLIENTS_OWN_DOING = (Reason.BAD_INPUT, Reason.CANCELLED)


class WorkloadMetrics(NamedTuple):
    ok: Counter
    misses: Counter
    restarts: Counter
    overruns: Counter
    paused: Counter
    queue: Histogram
    run: Histogram
    latency: Histogram


class Metrics:
    def __init__(self, workloads: Iterable[Workload], is_ready: Callable[[], bool]) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()
        prometheus_client.ProcessCollector(namespace="schedd", registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"schedd_{name}", meaning, ["workload", *labels], registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            full_name = f"schedd_job_{name}_seconds"
            return Histogram(full_name, meaning, ["workload"], registry=registry, buckets=BUCKETS_S)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"schedd_{name}", meaning, labels, registry=registry)

        self._jobs = counter("jobs", "Jobs by outcome.", "status")
        self._failures = counter("jobs_not_ok", "Jobs that were not ok, by reason.", "reason")
        self._ignored = Counter(
            "schedd_messages_ignored", "Messages that got no reply.", ["reason"], registry=registry
        )
        counters = (
            counter("deadline_misses", "Valid jobs with a deadline that were not ok."),
            counter("worker_restarts", "Times that its worker was lost or failed to load again."),
            counter("hold_overruns", "Holds cut off at their declared time."),
            counter("paused_seconds", "Time that ok jobs spent paused."),
        )
        histograms = (
            histogram("queue", "From an ok job's arrival to its start."),
            histogram("run", "An ok job's time on the device, pauses left out."),
            histogram("latency", "From an ok job's arrival to its result."),
        )
        gauge("ready", "1 while every workload can take jobs.").set_function(is_ready)
        ready = gauge("workload_ready", "1 while the workload can take jobs.", "workload")
        queued = gauge("jobs_waiting", "Jobs in the queue.", "workload")
        deadline = gauge("deadline_seconds", "The deadline in the config.", "workload")

        def register(workload: Workload) -> WorkloadMetrics:
            name = workload.name
            ready.labels(name).set_function(lambda: workload.executor is not None)
            queued.labels(name).set_function(lambda: len(workload.waiting))
            if workload.config.deadline_ms:
                deadline.labels(name).set(workload.config.deadline_ms / 1e3)
            # Each series starts at 0, or its first increase would not show.
            ok, *_ = (self._jobs.labels(name, status) for status in _STATUSES)
            misses, restarts, overruns, paused = (c.labels(name) for c in counters)
            queue, run, latency = (h.labels(name) for h in histograms)
            return WorkloadMetrics(ok, misses, restarts, overruns, paused, queue, run, latency)

        self._by_workload = {workload: register(workload) for workload in workloads}

    def of(self, workload: Workload) -> WorkloadMetrics:
        return self._by_workload[workload]

    def ignored(self, reason: str) -> None:
        self._ignored.labels(reason).inc()

    def record(self, workload: Workload | None, outcome: Outcome, *, had_deadline: bool) -> None:
        if isinstance(outcome, Failure):
            name = workload.name if workload else UNKNOWN
            self._jobs.labels(name, outcome.status).inc()
            self._failures.labels(name, outcome.reason).inc()
            if workload and had_deadline and outcome.reason not in _CLIENTS_OWN_DOING:
                self.of(workload).misses.inc()
        elif workload:
            series, timing = self.of(workload), outcome.timing
            series.ok.inc()
            series.queue.observe(timing.queue_ms / 1e3)
            series.latency.observe(timing.total_ms / 1e3)
            if isinstance(outcome, Success):
                series.run.observe(timing.run_ms / 1e3)
                series.paused.inc(timing.paused_ms / 1e3)
