"""What every contender's client does in the same way: send jobs on time, and time them."""

import asyncio
import functools
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeAlias

import msgspec

from schedd.client import JobError, Unavailable
from schedd.protocol.messages import Timing
from schedd.samples import sample
from schedd.signature import Signature
from schedd.tensors import JPEG, Array
from schedd.trials.traffic import on_time

Job: TypeAlias = Callable[[int], Awaitable[Timing | None]]
DIFFERENT_INPUTS = 16
_TRYING_S = 0.15
_APART_S = 0.025  # after which this client may take another's place as a source


class Latencies(msgspec.Struct, omit_defaults=True):
    """In ms from when each job was due. None is a miss."""

    client: list[float | None] = []
    in_daemon: list[float | None] = []
    way_in: list[float | None] = []
    problem: str | None = None  # the first miss's
    differing: int = 0  # results that were not, bit for bit, the first that their input had
    running: list[float | None] = []  # `timing.run_ms`
    late: list[float] = []  # when the sender made its call
    due_s: list[float] = []  # on the monotonic clock
    ended_s: list[float] = []  # also of a miss
    lost_steps: int = 0  # of a state, in uncounted jobs too


class Sent(NamedTuple):
    due: float
    called: float
    ended: float
    timing: Timing | None
    problem: str | None


class Sender:
    """A subclass fills `jobs`."""

    def __init__(self) -> None:
        super().__init__()
        self.jobs: dict[str, Job] = {}

    async def play(self, name: str, dues: Sequence[float], skip: int = 0) -> Latencies:
        """The first `skip` jobs are sent and not counted."""
        sent = await on_time(dues, functools.partial(send, self.jobs[name]))
        latencies = _latencies(sent[skip:])
        latencies.lost_steps = lost_steps(sent)
        return latencies

    async def one_by_one(self, name: str, seconds: float) -> Latencies:
        """Each job starts when the last has ended, so none waits. The first is not counted."""
        await send(self.jobs[name], 0, 0)
        sent: list[Sent] = []
        end = time.monotonic() + seconds
        while not sent or time.monotonic() < end:
            sent.append(await send(self.jobs[name], len(sent), time.monotonic()))
        return _latencies(sent)

    async def rough_s(self, name: str, good_s: float) -> float:
        """The quickest of a few calls. A first call may be slow, and a slow one is not repeated."""
        best, give_up = math.inf, time.monotonic() + _TRYING_S
        while best > good_s and time.monotonic() < give_up:
            await asyncio.sleep(_APART_S)
            start = time.monotonic()
            await self.jobs[name](0)
            best = min(best, time.monotonic() - start)
        return best


async def send(job: Job, number: int, due: float) -> Sent:
    """The clock is read before anything else is done, for schedd and without it alike."""
    called = time.monotonic()
    try:
        timing = await job(number)
    except (JobError, Unavailable) as error:
        return Sent(due, called, time.monotonic(), None, str(error))
    return Sent(due, called, time.monotonic(), timing, None)


def _latencies(sent: Sequence[Sent]) -> Latencies:
    timings = [each.timing for each in sent] if any(each.timing for each in sent) else []
    return Latencies(
        [None if each.problem else round((each.ended - each.due) * 1e3, 4) for each in sent],
        [timing.total_ms if timing else None for timing in timings],
        [timing.transit_ms if timing else None for timing in timings],
        next((each.problem for each in sent if each.problem), None),
        running=[timing.run_ms if timing else None for timing in timings],
        late=[round((each.called - each.due) * 1e3, 4) for each in sent],
        due_s=[round(each.due, 6) for each in sent],
        ended_s=[round(each.ended, 6) for each in sent],
    )


def lost_steps(sent: Sequence[Sent]) -> int:
    """The jobs that failed, and those whose state was not the one that the last job left."""
    in_order = sorted(sent, key=lambda each: each.called)  # a stall can swap two that are due
    steps = [each.timing.step for each in in_order if each.timing]
    skips = sum(a is not None and b != a + 1 for a, b in itertools.pairwise(steps))
    return skips + sum(bool(each.problem) for each in sent)


def varied_inputs(signature: Signature, count: int = DIFFERENT_INPUTS) -> list[dict[str, Array]]:
    variants = [  # a JPEG cannot be sent as a tensor
        variant
        for variant in signature.variants()
        if not any(spec.frame and spec.frame.format == JPEG for spec in variant.values())
    ]
    return [sample(variants[seed % len(variants)], seed) for seed in range(count)]


def with_misses(latencies: Sequence[float | None]) -> list[float]:
    return [math.inf if ms is None else ms for ms in latencies]
