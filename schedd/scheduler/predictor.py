"""Predicts critical jobs, so that the background can be preempted just before they come.

A periodic source is expected ahead of its next job. Any other job is expected from when its header
is seen. Only background work waits for an expected job, so no promise depends on a prediction.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from schedd.scheduler.events import Action, BusyPoll, CancelTimer, Event, SetTimer
from schedd.scheduler.job import Job
from schedd.scheduler.period import PeriodEstimator
from schedd.scheduler.workload import Workload

_SPIN_NS = 250_000  # enough to bring a context in
_SLACK_NS = 50_000  # for the decision, and for a gate's word to reach the device
_APPROACH_NS = 2_200_000  # for the daemon and the worker to wake and warm up, on a slow host too
_READY_NS = 600_000  # the least of that to come before the gates shut
_BLOCKING_MARGIN = 1.1  # kernels run slower under sustained load than when they were timed
_LONGEST_LEAD = 0.35  # of the period
_MOST_MISSES = 3
_HEADER_NS = 3_000_000
_BLOCKING_LASTS_NS = 200_000_000
_ENDING_NS = 400_000


@dataclass(slots=True, eq=False)
class Source:
    """With the times of its next job."""

    workload: Workload
    period: PeriodEstimator | None  # None for a job whose header has been seen
    misses: int = 0
    rings: bool = False  # its jobs come by a doorbell, with the daemon off their path
    via_broker: bool = False
    preempt_ns: float = math.inf
    spin_ns: float | None = None  # by when the background will have stopped
    until_ns: float = 0


class Predicted(Event):
    source: Source
    stage: Literal["approach", "preempt", "missed"]


class Predictor:
    """Each source has one timer, which its methods set and cancel."""

    def __init__(self) -> None:
        self.expected: dict[Source, Workload] = {}
        self._sources: dict[Workload, dict[str, Source]] = {}
        self._headers: dict[Workload, Source] = {}
        self._blocking: dict[str, tuple[float, int]] = {}  # by partition, and when it was seen

    def note_background(self, workload: Workload, partition: str, now_ns: int) -> None:
        """Leads are set by the work that is running lately, not by all that might."""
        if (blocking_ns := workload.blocking_ns) >= self._blocking_ns(partition, now_ns):
            self._blocking[partition] = blocking_ns, now_ns

    def on_header(self, workload: Workload, now_ns: int) -> Source | None:
        """None if a job of it is expected already."""
        if workload in self.expected.values():
            return None
        source = self._headers[workload] = Source(workload, None, until_ns=now_ns + _HEADER_NS)
        return source

    def drop_header(self, workload: Workload) -> list[Action]:
        source = self._headers.pop(workload, None)
        return self._settle(source) if source else []

    def expect(self, source: Source) -> list[Action]:
        self.expected[source] = source.workload
        missed = Predicted(source, "missed")
        return [SetTimer(source, source.until_ns, missed, "exact" if source.period else "coarse")]

    def expect_overdue(self, workload: Workload, now_ns: int) -> None:
        """Ahead of a late timer, or the background would be resumed just as the next job comes."""
        for source in self._sources.get(workload, {}).values():
            if source.preempt_ns <= now_ns:
                self.expected[source] = workload

    def on_job(self, workload: Workload, job: Job) -> list[Action]:
        client, arrived_ns = job.id.client, job.ticket.arrived_ns
        config, sources = workload.reservation.config, self._sources.setdefault(workload, {})
        assert config.rate_hz is not None
        source = sources.pop(client, None) or Source(
            workload, PeriodEstimator(1e9 / config.rate_hz)
        )
        sources[client], source.misses, source.rings = source, 0, bool(job.doorbell)
        source.via_broker = job.connection is None
        workload.counters.predicted += source in self.expected
        actions = self.drop_header(workload) + self._settle(source)
        if len(sources) > config.sources:
            actions += self._settle(sources.pop(next(iter(sources))))
        assert source.period is not None
        source.period.observe(arrived_ns)
        return actions + self._predict(source, arrived_ns)

    def on_miss(self, source: Source, now_ns: int) -> list[Action]:
        if source.period is None:
            return self.drop_header(source.workload)
        source.misses += 1
        source.workload.counters.mispredicted += 1
        return self._settle(source) + self._predict(source, now_ns)

    def forget(self, workload: Workload) -> list[Action]:
        sources = self._sources.pop(workload, {}).values()
        return self.drop_header(workload) + [a for each in sources for a in self._settle(each)]

    def next_preemption_ns(self, now_ns: int) -> float:
        sources = (source for each in self._sources.values() for source in each.values())
        return min((s.preempt_ns for s in sources if s.preempt_ns > now_ns), default=math.inf)

    def polling(self, running: Iterable[Workload]) -> BusyPoll:
        """The loop must be free when a critical job is about to come, or to end."""
        quiet_from_ns = quiet_until_ns = 0.0
        for source, workload in self.expected.items():
            if workload.model.may_busy_poll:
                quiet_until_ns = max(quiet_until_ns, source.until_ns)
        until_ns = quiet_until_ns
        for workload in running:
            job, typical_ns = workload.running, workload.runs.typical_ns
            if workload.busy_poll and job and (since_ns := job.running_since_ns) is not None:
                last_ns = since_ns + 2 * typical_ns + _ENDING_NS
                until_ns = max(until_ns, last_ns)
                if workload.critical:
                    quiet_from_ns, quiet_until_ns = since_ns + typical_ns - _ENDING_NS, last_ns
        return BusyPoll(until_ns, quiet_from_ns, quiet_until_ns)

    def _predict(self, source: Source, now_ns: int) -> list[Action]:
        period = source.period
        window = period.window(1 + source.misses) if period else None
        if not (period and window and source.misses < _MOST_MISSES):
            return []
        first_ns, source.until_ns = window
        blocking_ns = self._blocking_ns(source.workload.partition, now_ns)
        most_ns = _LONGEST_LEAD * period.period_ns
        lead_ns = min(_SPIN_NS + _SLACK_NS + _BLOCKING_MARGIN * blocking_ns, most_ns)
        source.preempt_ns, source.spin_ns = first_ns - lead_ns, first_ns - _SPIN_NS
        approach_ns = first_ns - min(max(_APPROACH_NS, lead_ns + _READY_NS), most_ns)
        if source.workload.busy_poll and approach_ns > now_ns:
            return [SetTimer(source, approach_ns, Predicted(source, "approach"), "exact")]
        return [SetTimer(source, source.preempt_ns, Predicted(source, "preempt"), "exact")]

    def _settle(self, source: Source) -> list[Action]:
        self.expected.pop(source, None)
        source.preempt_ns = math.inf
        return [CancelTimer(source)]

    def _blocking_ns(self, partition: str, now_ns: int) -> float:
        blocking_ns, seen_ns = self._blocking.get(partition, (0, 0))
        return blocking_ns if now_ns - seen_ns < _BLOCKING_LASTS_NS else 0
