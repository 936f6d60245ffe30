"""Clients that load a daemon: one at a fixed rate, and one that never lets up."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import uvloop

from schedd.client import Client, JobError, JobExpired, JobRefused, Result, Unavailable
from schedd.client.asynchronous import Encoding
from schedd.protocol.messages import Timing
from schedd.tensors import Array, Specs, sample
from schedd.trials.daemon import TrialDaemon
from schedd.trials.pacing import on_time
from schedd.trials.remote import Remote

_LOAD_TIMEOUT_S = 120


class Stream(NamedTuple):
    """A source that sends one job for each of the inputs."""

    workload: str
    jobs: Sequence[Mapping[str, Array]]
    rate_hz: float
    client: str = "source"
    encoding: Encoding | None = None
    deadline_ms: float | None = None
    hold_ms: float | None = None  # for an external workload: how long to hold each turn


class Answer(NamedTuple):
    latency_ms: float  # from when the job was due; infinite for a miss
    timing: Timing | None = None
    result: Result | None = None
    problem: str | None = None


def percentile(latencies_ms: Sequence[float] | Array, percent: float) -> float:
    return float(np.percentile(latencies_ms, percent, method="inverted_cdf"))


def send_streams(
    daemon: TrialDaemon, streams: Sequence[Stream], on_answer: Callable[[], None] = lambda: None
) -> list[list[Answer]]:
    """All start at once, and each job is sent on time whether or not the last was answered."""
    clients = [Client(daemon.url, node=daemon.node, name=stream.client) for stream in streams]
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
    shared = {name: client.shared_array(a.shape, a.dtype) for name, a in inputs.items()}
    for name, array in inputs.items():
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


class Throughput:
    """Filled in when the load ends."""

    jobs_per_s = 0.0


@contextlib.contextmanager
def closed_loop(daemon: TrialDaemon, workload: str) -> Iterator[Throughput]:
    """Keeps the workload busy through `shm`, from another process."""
    throughput = Throughput()
    with Remote(f"{__name__}:busy_client", daemon.url, daemon.node, workload) as load:
        load.answer(2 * _LOAD_TIMEOUT_S)
        yield throughput
        throughput.jobs_per_s = load.ask("stop", timeout_s=2 * _LOAD_TIMEOUT_S)


class _Load:
    def __init__(self, client: Client, workload: str, specs: Specs) -> None:
        self._client, self._workload = client, workload
        self._finished: list[float] = []
        self._busy = True
        frames = [share(client, sample(specs, seed)) for seed in (0, 1)]  # one runs, one waits
        self._loops = [asyncio.create_task(self._repeat(inputs)) for inputs in frames]

    async def stop(self) -> float:
        """Gives its jobs a second."""
        self._busy, finished = False, self._finished
        await asyncio.gather(*self._loops)
        during = finished[:-2] if len(finished) > 3 else finished  # two ended after the stop
        return (len(during) - 1) / (during[-1] - during[0]) if len(during) > 1 else 0

    async def _repeat(self, inputs: Mapping[str, Array]) -> None:
        while self._busy:
            try:
                await self._client.infer(self._workload, inputs, encoding="shm")
            except (JobRefused, JobExpired):  # a background deadline is no promise
                await asyncio.sleep(0.01)
                continue
            self._finished.append(time.monotonic())


@contextlib.asynccontextmanager
async def busy_client(url: str, node: str, workload: str) -> AsyncIterator[_Load]:
    async with Client(url, node=node, timeout_s=_LOAD_TIMEOUT_S) as client:
        yield _Load(client, workload, (await client.wait_ready()).workloads[workload].inputs)
