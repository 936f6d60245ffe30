"""The response-time test: the longest that a critical job can take under fixed ranks.

The worst moment is when every source of equal or earlier rank sends all that it may, just after
later-ranked work has begun its longest non-preemptible section. A job then waits for the
equals that came no later than it did, and for every earlier-ranked job that comes before it ends.
Each arrival in that busy time is tried, since with bursts the first is not always the slowest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from schedd.admission.overhead import Way
from schedd.admission.time_slicing import TIME_SLICE_MS, lost_to_one_ms
from schedd.policies.base import Rank

_GIVE_UP_AFTER_STEPS = 20_000
_ROUNDING_MS = 1e-6
Terms = Sequence[tuple[str, float]]  # what a sum is made of


class Task(NamedTuple):
    name: str
    rank: Rank
    cost_ms: float  # infinite for a background program, whose work never ends
    blocking_ms: float | None  # None if it cannot be preempted
    gpu_process: object = None  # None on the CPU, where no driver slices time
    period_ms: float = math.inf
    lead_ms: float = 0
    sources: int = 1
    cold_ms: float = 0  # what a job costs extra after idling

    @property
    def load(self) -> float:
        return self.sources * self.cost_ms / self.period_ms if self.period_ms < math.inf else 0

    def jobs_within(self, window_ms: float) -> int:
        return self.sources * self._rounds(window_ms)

    def arrival_after(self, moment_ms: float) -> float:
        return self._rounds(moment_ms) * self.period_ms - self.lead_ms

    def _rounds(self, window_ms: float) -> int:
        return 1 + math.floor((window_ms + self.lead_ms + _ROUNDING_MS) / self.period_ms)


class Response(NamedTuple):
    total_ms: float
    terms: Terms = ()
    overhead_ms: float = 0  # of the total
    way: Way = "socket"  # the slowest by which it holds


def response_time(task: Task, others: Sequence[Task], unmanaged: int = 0) -> Response:
    """`unmanaged` counts the busy processes on the GPU that are no workload's."""
    equals = [task, *(other for other in others if other.rank == task.rank)]
    ahead = [other for other in others if other.rank < task.rank]
    behind = [other for other in others if other.rank > task.rank]
    endless = [t for t in behind if t.blocking_ms is None and t.cost_ms == math.inf]
    if endless and task.gpu_process is None:
        return Response(math.inf, [(f"{endless[0].name} cannot be preempted", math.inf)])
    rivals = unmanaged + len(endless)
    sliced = (t.sources * rivals * lost_to_one_ms(t.cost_ms) / t.period_ms for t in equals + ahead)
    if (load := sum(each.load for each in equals + ahead)) >= 1:
        return Response(math.inf)
    if load + sum(sliced) >= 1:
        who = [t.name for t in endless] + [_processes(unmanaged)] * bool(unmanaged)
        return Response(math.inf, [(f"time slicing with {', '.join(who)} fills the GPU", math.inf)])

    worst, arrival, end = Response(0), 0.0, 0.0
    for _ in range(_GIVE_UP_AFTER_STEPS):
        counts = [(t, t.jobs_within(arrival)) for t in equals]
        counts += [(t, t.jobs_within(end)) for t in ahead]
        # In a busy time only each source's first job comes after idling.
        cold_ms = sum(t.sources * t.cold_ms for t, _ in counts)
        demand = cold_ms + sum(jobs * t.cost_ms for t, jobs in counts)
        lost_ms = sum(jobs * lost_to_one_ms(t.cost_ms) for t, jobs in counts)
        blocking = _blocking(task, behind, demand, lost_ms)
        blocking += [(_processes(unmanaged), unmanaged * lost_ms)] if unmanaged else []
        if (needed := demand + sum(ms for _, ms in blocking)) > end:
            end = needed
            continue
        if end - arrival > worst.total_ms:
            terms = [(f"{n} x {t.cost_ms:.3g} {t.name}", n * t.cost_ms) for t, n in counts]
            terms += [(f"{cold_ms:.3g} after idling", cold_ms)] if cold_ms else []
            terms += [(f"{ms:.3g} blocked by {name}", ms) for name, ms in blocking]
            if arrival:
                terms.append((f"{arrival:.3g} until this job comes", -arrival))
            worst = Response(end - arrival, terms)
        arrival = min(t.arrival_after(arrival) for t in equals)
        if arrival >= end:
            return worst
    return Response(math.inf)


def _blocking(
    task: Task, behind: Sequence[Task], demand_ms: float, lost_ms: float
) -> list[tuple[str, float]]:
    """One section of preemptible work, and all that may have started and cannot be preempted.

    `lost_ms` is what the driver would give to one process that never stopped.
    """

    def most_ms(other: Task) -> float:
        sliced = other.gpu_process != task.gpu_process
        if sliced and other.cost_ms == math.inf:
            return lost_ms
        if sliced and other.blocking_ms is None:  # one slice for each of ours
            return min(other.cost_ms, math.ceil(demand_ms / TIME_SLICE_MS) * TIME_SLICE_MS)
        return other.cost_ms

    sections = [(t.name, min(t.blocking_ms, most_ms(t))) for t in behind if t.blocking_ms]
    blocking = [max(sections, key=lambda section: section[1])] if sections else []
    return blocking + [(t.name, most_ms(t)) for t in behind if t.blocking_ms is None]


def _processes(unmanaged: int) -> str:
    return f"{unmanaged} unmanaged process{'es' if unmanaged > 1 else ''}"
