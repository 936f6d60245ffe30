"""Says which critical jobs are about to come, so that their way can be cleared just in time.

A source with a steady beat is expected ahead of it. Any other job is expected from when its topic
is seen. Only background work is held for an expected job, so no promise depends on a forecast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from schedd.scheduler.clock import Alarm, Clock
from schedd.scheduler.period import PeriodEstimator
from schedd.scheduler.workload import Workload

SPIN_NS = 250_000  # enough to bring a context in
SLACK_NS = 50_000  # for the decision, and for a gate's word to reach the device
APPROACH_NS = 2_200_000  # for the daemon and the worker to wake and warm up, on a slow host too
READY_NS = 600_000  # the least of that to come before the gates shut
BLOCKING_MARGIN = 1.1  # kernels run slower under sustained load than when they were timed
_LONGEST_LEAD = 0.35  # of the period
_MOST_NO_SHOWS = 3
_SIGHT_NS = 3_000_000
_BLOCKING_LASTS_NS = 200_000_000


class Expected(NamedTuple):
    workload: Workload
    spin_at_ns: float | None  # when the background will have parked; None if the job is here
    until_ns: float


@dataclass(slots=True, eq=False)
class _Source:
    workload: Workload
    beat: PeriodEstimator | None  # None for a job that has been sighted
    alarm: Alarm | None = None
    no_shows: int = 0


class Foresight:
    def __init__(
        self,
        clock: Clock,
        on_approach: Callable[[Expected, float], None],
        on_expect: Callable[[Expected], None],
        on_no_show: Callable[[Workload], None],
    ) -> None:
        self._clock = clock
        self._on_approach = on_approach
        self._on_expect = on_expect
        self._on_no_show = on_no_show
        self._sources: dict[Workload, dict[str, _Source]] = {}
        self._sighted: dict[Workload, _Source] = {}
        self._blocking: dict[str, tuple[float, int]] = {}  # by partition, and when it was seen
        self.expected: dict[_Source, Expected] = {}

    def note_background(self, workload: Workload, now_ns: int) -> None:
        """Leads are set by the work that is running lately, not by all that might."""
        partition = workload.partition.name
        if workload.blocking_ns >= self._blocking_ns(partition, now_ns):
            self._blocking[partition] = workload.blocking_ns, now_ns

    def expects(self, workload: Workload) -> bool:
        return workload in [each.workload for each in self.expected.values()]

    def sight(self, workload: Workload) -> None:
        if not self.expects(workload):
            source = self._sighted[workload] = _Source(workload, None)
            self._expect(source, None, self._clock.now_ns() + _SIGHT_NS)

    def lose_sight(self, workload: Workload) -> bool:
        source = self._sighted.pop(workload, None)
        return source is not None and self._settle(source)

    def arrived(self, workload: Workload, client: str) -> None:
        self.lose_sight(workload)
        if source := self._sources.get(workload, {}).get(client):
            workload.foreseen += self._settle(source)

    def learn(self, workload: Workload, client: str, arrived_ns: int) -> None:
        """Apart from `arrived`, so that it is done while the job runs."""
        config, sources = workload.terms.config, self._sources.setdefault(workload, {})
        assert config.rate_hz is not None
        source = sources.pop(client, None) or _Source(
            workload, PeriodEstimator(1e9 / config.rate_hz)
        )
        sources[client] = source
        if len(sources) > config.sources:
            self._settle(sources.pop(next(iter(sources))))
        assert source.beat is not None
        source.beat.observe(arrived_ns)
        source.no_shows = 0
        self._look_ahead(source)

    def forget(self, workload: Workload) -> None:
        self.lose_sight(workload)
        for source in self._sources.pop(workload, {}).values():
            self._settle(source)

    def _look_ahead(self, source: _Source) -> None:
        beat, now = source.beat, self._clock.now_ns()
        window = beat.window(1 + source.no_shows) if beat else None
        if not (beat and window and source.no_shows < _MOST_NO_SHOWS):
            return
        first_ns, last_ns = window
        blocking_ns = self._blocking_ns(source.workload.partition.name, now)
        most_ns = _LONGEST_LEAD * beat.period_ns
        lead_ns = min(SPIN_NS + SLACK_NS + BLOCKING_MARGIN * blocking_ns, most_ns)
        approach_ns = first_ns - min(max(APPROACH_NS, lead_ns + READY_NS), most_ns)

        def clear() -> None:
            self._expect(source, first_ns - SPIN_NS, last_ns)

        def approach() -> None:
            source.alarm = self._clock.poll_until(first_ns - lead_ns, clear)
            self._on_approach(Expected(source.workload, None, last_ns), first_ns - lead_ns)

        if source.workload.brief and approach_ns > now:
            source.alarm = self._clock.alarm(approach_ns, approach, exact=True)
        else:
            source.alarm = self._clock.alarm(first_ns - lead_ns, clear, exact=True)

    def _expect(self, source: _Source, spin_at_ns: float | None, until_ns: float) -> None:
        expected = self.expected[source] = Expected(source.workload, spin_at_ns, until_ns)
        self._on_expect(expected)
        exact = source.beat is not None
        source.alarm = self._clock.alarm(until_ns, lambda: self._give_up(source), exact=exact)

    def _give_up(self, source: _Source) -> None:
        if source.beat is None:
            self.lose_sight(source.workload)
        else:
            self._settle(source)
            source.no_shows += 1
            source.workload.no_shows += 1
            self._look_ahead(source)
        self._on_no_show(source.workload)

    def _settle(self, source: _Source) -> bool:
        """True if a job of it was expected."""
        if source.alarm:
            source.alarm.cancel()
            source.alarm = None
        return self.expected.pop(source, None) is not None

    def _blocking_ns(self, partition: str, now_ns: int) -> float:
        blocking_ns, seen_ns = self._blocking.get(partition, (0, 0))
        return blocking_ns if now_ns - seen_ns < _BLOCKING_LASTS_NS else 0
