"""Clients that load a daemon: one at a fixed rate, and one that never lets up."""

import asyncio
import contextlib
import gc
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import uvloop

from schedd.client import Client, JobError, Result, Unavailable
from schedd.processes import tie_to_parent
from schedd.tensors import Array, sample
from schedd.trials.daemon import TrialDaemon


class Answer(NamedTuple):
    latency_ms: float  # from when the job was due; infinite for a miss
    result: Result | None


def percentile(latencies_ms: Sequence[float], percent: float) -> float:
    return float(np.percentile(latencies_ms, percent, method="inverted_cdf"))


def send_periodically(
    daemon: TrialDaemon,
    workload: str,
    inputs: Sequence[Mapping[str, Array]],
    rate_hz: float,
    deadline_ms: float | None = None,
    on_answer: Callable[[], None] = lambda: None,
) -> list[Answer]:
    """One job for each of the inputs, each sent on time whether or not the last was answered."""

    async def send(client: Client, job: Mapping[str, Array], due: float) -> Answer:
        try:
            result = await client.infer(workload, job, deadline_ms=deadline_ms)
            return Answer((time.monotonic() - due) * 1e3, result)
        except (JobError, Unavailable):
            return Answer(math.inf, None)
        finally:
            on_answer()

    async def run() -> list[Answer]:
        async with Client(daemon.url, node=daemon.node) as client:
            await client.wait_ready()
            gc.freeze()  # or this client's own collections would show as latency
            start, tasks = time.monotonic() + 0.05, []
            for number, job in enumerate(inputs):
                due = start + number / rate_hz
                await asyncio.to_thread(_sleep_until, due)  # the loop's timers are too coarse
                tasks.append(asyncio.create_task(send(client, job, due)))
            return await asyncio.gather(*tasks)

    return uvloop.run(run())


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


class Throughput:
    """Filled in when the load ends."""

    jobs_per_s = 0.0
    results: Sequence[tuple[int, dict[str, Array]]] = ()  # each with the seed of its inputs


@contextlib.contextmanager
def closed_loop(daemon: TrialDaemon, workload: str, *, keep: bool = False) -> Iterator[Throughput]:
    """Keeps the workload busy through `shm`, from another process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = (os.getpid(), theirs, daemon.url, daemon.node, workload, keep)
    process = context.Process(target=_keep_busy, args=arguments)
    process.start()
    theirs.close()
    throughput = Throughput()
    try:
        ours.recv()
        yield throughput
        ours.send("stop")
        throughput.jobs_per_s, throughput.results = ours.recv()
    except BaseException:
        process.kill()
        raise
    finally:
        process.join()


def _keep_busy(
    parent: int, pipe: Connection, url: str, node: str, workload: str, keep: bool
) -> None:
    tie_to_parent(parent)
    finished: list[float] = []
    results: list[tuple[int, dict[str, Array]]] = []

    async def repeat(client: Client, seed: int) -> None:
        specs = (await client.wait_ready()).workloads[workload].inputs
        inputs = {name: client.shared_array(s.shape, s.dtype) for name, s in specs.items()}
        for name, values in sample(specs, seed).items():
            inputs[name][...] = values
        while not pipe.poll():
            result = await client.infer(workload, inputs)
            finished.append(time.monotonic())
            if len(finished) == 1:
                pipe.send("running")
            if keep:
                results.append((seed, dict(result)))

    async def run() -> None:
        async with Client(url, node=node, timeout_s=120) as client:
            await asyncio.gather(repeat(client, 0), repeat(client, 1))  # one runs, one waits

    uvloop.run(run())
    during = finished[:-2] if len(finished) > 3 else finished  # the last two ended after the stop
    pipe.send(((len(during) - 1) / (during[-1] - during[0]), results))
