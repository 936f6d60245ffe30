"""Tells the slow jobs that a stall of the host explains from those that it does not. Pure."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from schedd.trials.bench.records import Record, Round
from schedd.trials.bench.sender import Latencies
from schedd.trials.bench.setups import SETUPS
from schedd.trials.bench.timer import Stall

SLOW_MS = 1


class SlowJob(msgspec.Struct):
    """In ms."""

    setup: str
    background: str | None
    latency: float  # infinite for a miss
    excess: float  # over its round's median, both without the wait for earlier jobs
    stalled: float  # how long the timer was held up meanwhile
    by_host: bool
    late: float
    way_in: float | None
    in_daemon: float | None
    running: float | None


class Watched(msgspec.Struct):
    setup: str
    jobs: int
    stalls: int  # of the timer, that were long enough to make a job slow
    longest_stall: float
    by_host: int
    others: int
    worst_other: float | None  # the largest excess among those


def slow_jobs(records: Sequence[Record]) -> list[SlowJob]:
    """The worst come first."""
    found = [job for each in _watched(records) for job in slow_jobs_of(each)]
    return sorted(found, key=lambda job: -job.excess)


def slow_jobs_of(played: Round) -> Iterator[SlowJob]:
    for jobs in played.latencies.values():
        spans = list(_spans(jobs))
        usual_s = statistics.median(end - start for start, end in spans)
        for number, (start, end) in enumerate(spans):
            excess, latency = (end - start - usual_s) * 1e3, jobs.client[number]
            if excess >= SLOW_MS or latency is None:
                stalled = stalled_ms(played.stalls or (), start, end)
                parts = jobs.way_in, jobs.in_daemon, jobs.running
                yield SlowJob(
                    played.setup,
                    played.background,
                    math.inf if latency is None else latency,
                    excess,
                    stalled,
                    stalled > 0 and stalled >= excess / 2,
                    jobs.late[number],
                    *(part[number] if part else None for part in parts),
                )


def stalled_ms(stalls: Iterable[Stall], start: float, end: float) -> float:
    return sum(max(0, min(end, until) - max(start, since)) for since, until in stalls) * 1e3


def watched(records: Sequence[Record], slow: Sequence[SlowJob]) -> list[Watched]:
    rounds, rows = _watched(records), []
    for setup in dict.fromkeys(each.setup for each in rounds):
        own = [each for each in rounds if each.setup == setup]
        stalls = [(until - since) * 1e3 for each in own for since, until in each.stalls or ()]
        others = [job.excess for job in slow if job.setup == setup and not job.by_host]
        rows.append(
            Watched(
                setup,
                sum(len(part.client) for each in own for part in each.latencies.values()),
                sum(ms >= SLOW_MS / 2 for ms in stalls),
                max(stalls, default=0),
                sum(job.by_host for job in slow if job.setup == setup),
                len(others),
                max(others, default=None),
            )
        )
    return rows


def _watched(records: Sequence[Record]) -> list[Round]:
    """An alternative's jobs are slow for its background. Bare ones show what the timer misses."""
    rounds = (each for each in records if isinstance(each, Round) and each.stalls is not None)
    return [each for each in rounds if not SETUPS[each.setup].baseline]


def _spans(jobs: Latencies) -> Iterator[tuple[float, float]]:
    """From when each job was the oldest, so that a stall counts once, and a burst not at all."""
    free = 0.0
    for due, ended in zip(jobs.due_s, jobs.ended_s, strict=True):
        yield max(due, min(free, ended)), ended
        free = max(free, ended)
