"""Open-loop sending: each job starts when it is due, whether or not the last was answered."""

import asyncio
import contextlib
import gc
import math
import time
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import uvloop

from schedd.client import Client, HoldOverrun, JobError, Result, Unavailable
from schedd.client.calls import Encoding
from schedd.protocol.messages import Timing
from schedd.tensors import Array, decode_text
from schedd.trials.daemon import TrialDaemon

Outcome = TypeVar("Outcome")
_SPIN_S = 0.002  # the event loop's timers are only good to a millisecond
_LAST_SPIN_S = 50e-6  # longer than a turn of the event loop, which would make a job late
# A trial's holds do no work, so one overruns only on a busy machine, which its latencies show.
warnings.filterwarnings("ignore", category=HoldOverrun, module=r"schedd\.trials\.")


class Stream(NamedTuple):
    """A source that sends one job for each of the inputs."""

    workload: str
    jobs: Sequence[Mapping[str, Array]]
    rate_hz: float
    client: str = "source"
    encoding: Encoding | None = None
    deadline_ms: float | None = None
    hold_ms: float | None = None  # for an external workload: how long to hold each turn
    url: str | None = None  # if not the broker's


class Answer(NamedTuple):
    latency_ms: float  # from when the job was due; infinite for a miss
    timing: Timing | None = None
    result: Result | None = None
    problem: str | None = None


def percentile(latencies_ms: Sequence[float] | Array, percent: float) -> float:
    return float(np.percentile(latencies_ms, percent, method="inverted_cdf"))


async def on_time(
    dues: Sequence[float], send: Callable[[int, float], Awaitable[Outcome]]
) -> list[Outcome]:
    """Calls `send` with each job's number and its due time, which is on the monotonic clock."""

    unanswered = 0

    async def spin_then_send(number: int, due: float) -> Outcome:
        nonlocal unanswered
        while time.monotonic() < due - (0 if unanswered else _LAST_SPIN_S):
            await asyncio.sleep(0)  # replies to earlier jobs are read meanwhile
        unanswered += 1
        while time.monotonic() < due:
            pass
        outcome = await send(number, due)
        unanswered -= 1
        return outcome

    tasks = []
    gc.disable()  # or this process's own collections would show as latency
    try:
        for number, due in enumerate(dues):
            await asyncio.sleep(due - _SPIN_S - time.monotonic())
            tasks.append(asyncio.create_task(spin_then_send(number, due)))
        if tasks:
            await tasks[-1]  # first, so that gathering does not delay it
        return await asyncio.gather(*tasks)
    finally:
        gc.enable()


def send_streams(
    daemon: TrialDaemon, streams: Sequence[Stream], on_answer: Callable[[], None] = lambda: None
) -> list[list[Answer]]:
    """All start at once, and each job is sent on time whether or not the last was answered."""
    clients = [Client(s.url or daemon.url, node=daemon.node, name=s.client) for s in streams]
    streams = [_in_place(*pair) for pair in zip(streams, clients, strict=True)]
    schedule = sorted(
        (number / stream.rate_hz, index, number)
        for index, stream in enumerate(streams)
        for number in range(len(stream.jobs))
    )

    async def send(position: int, due: float) -> Answer:
        _, index, number = schedule[position]
        answer = await _send(clients[index], streams[index], number, due)
        on_answer()
        return answer

    async def run() -> list[Answer]:
        async with contextlib.AsyncExitStack() as stack:
            for client in clients:
                await (await stack.enter_async_context(client)).wait_ready()
            start = time.monotonic() + 0.05
            return await on_time([start + offset for offset, _, _ in schedule], send)

    answers: list[list[Answer]] = [[] for _ in streams]
    for (_, index, _), answer in zip(schedule, uvloop.run(run()), strict=True):
        answers[index].append(answer)
    return answers


def _in_place(stream: Stream, client: Client) -> Stream:
    """A camera writes its frames straight to shared memory, so no copy is part of their latency."""
    if stream.encoding != "shm":
        return stream
    different = {id(job): job for job in stream.jobs}
    shared = {key: share(client, job) for key, job in different.items()}
    return stream._replace(jobs=[shared[id(job)] for job in stream.jobs])


def share(client: Client, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Text travels in the request."""
    shared = {}
    for name, array in inputs.items():
        if array.dtype.kind == "S":
            shared[name] = decode_text(array)
        else:
            shared[name] = client.shared_array(array.shape, array.dtype)
            shared[name][...] = array
    return shared


async def _send(client: Client, stream: Stream, number: int, due: float) -> Answer:
    try:
        if stream.hold_ms:
            async with client.hold(stream.workload) as grant:
                await asyncio.sleep(stream.hold_ms / 1e3)
                return Answer((time.monotonic() - due) * 1e3, grant.timing)
        job, deadline_ms, encoding = stream.jobs[number], stream.deadline_ms, stream.encoding
        result = await client.infer(
            stream.workload, job, deadline_ms=deadline_ms, encoding=encoding
        )
        return Answer((time.monotonic() - due) * 1e3, result.timing, result)
    except (JobError, Unavailable) as error:
        return Answer(math.inf, problem=str(error))
