"""What a background tenant's faults cost a critical workload that runs beside them all along."""

import argparse
import asyncio
import functools
import json
import math
import time
from pathlib import Path

import numpy as np
import uvloop

from schedd.client import Client, JobError, JobFailed
from schedd.samples import sample
from schedd.trials import catalog
from schedd.trials.bench.arrivals import periodic
from schedd.trials.bench.sender import send
from schedd.trials.bench.served import Served
from schedd.trials.daemon import trial_daemon
from schedd.trials.remote import Remote
from schedd.trials.traffic import on_time, percentile

PATIENCE_S = 120
AFTERMATH_S = 1
LONGEST_S = 600


class Metronome(Served):
    """Sends at a fixed rate until it is told to end."""

    async def begin(self, workload, rate_hz):
        async def job(number, due):
            self._sent.append(await send(self.jobs[workload], number, due))

        self._sent, dues = [], periodic(rate_hz, int(LONGEST_S * rate_hz), time.monotonic() + 0.1)
        self._sending = asyncio.create_task(on_time(dues, job))

    async def end(self):
        self._sending.cancel()
        await asyncio.sleep(0.2)
        return self._sent


def faulty(factory, dtype):
    return {"model": f"python:faulty:{factory}", "inputs": {"x": {"dtype": dtype, "shape": [1]}}}


async def expect_failure(client, workload, x):
    try:
        await client.infer(workload, x=x)
    except JobFailed as error:
        return str(error)[:160]
    raise SystemExit(f"{workload} did not fail")


async def quiet(client, seconds):
    await asyncio.sleep(seconds)


async def device_assert(client):
    """Lasts until the worker's replacement has answered."""
    pid = client.status.workloads["asserts"].worker_pid
    told = await expect_failure(client, "asserts", np.int64([99]))
    async with asyncio.timeout(PATIENCE_S):
        while client.status.workloads["asserts"].worker_pid in (pid, None):
            await asyncio.sleep(0.05)
    await client.infer("asserts", x=np.int64([1]))
    return told


async def out_of_memory(client):
    told = await expect_failure(client, "greedy", np.int64([-1]))
    await client.wait_ready(PATIENCE_S)
    await client.infer("greedy", x=np.int64([1]))
    return told


async def reload(client, daemon, workloads):
    """Lasts until the new model has answered."""
    status = await asyncio.to_thread(daemon.reload, PATIENCE_S, workloads=workloads)
    if status.reload.problem:
        raise SystemExit(f"the reload was rejected: {status.reload.problem}")
    await client.infer("vit", sample(status.workloads["vit"].inputs, 0), encoding="shm")


async def run_phases(daemon, url, phases):
    spans = {}
    async with Client(url, node=daemon.node, timeout_s=PATIENCE_S) as client:
        for name, phase in phases.items():
            began = time.monotonic()
            try:
                told = await phase(client)
            except (JobError, SystemExit, TimeoutError) as error:  # the others are still of use
                told = f"THE PHASE WENT WRONG: {error!r}"
            await asyncio.sleep(AFTERMATH_S)
            spans[name] = began, time.monotonic(), told
    return spans


def how(job):
    return f"sent {(job.called - job.due) * 1e3:.2f} late; {job.problem or job.timing}"


def summarize(name, span, jobs, deadline_ms):
    began, ended, told = span
    jobs = [((job.ended - job.due) * 1e3, job) for job in jobs if began <= job.due < ended]
    worst = sorted(jobs, key=lambda each: -each[0])[:5]
    latencies = [ms for ms, _ in jobs]
    return {
        "phase": name,
        "seconds": round(ended - began, 1),
        "jobs": len(jobs),
        "misses": sum(bool(job.problem) or ms > deadline_ms for ms, job in jobs),
        **{f"p{p}_ms": round(percentile(latencies or [math.nan], p), 3) for p in (50, 99)},
        "worst_ms": round(max(latencies, default=math.nan), 3),
        "five_worst": [
            {"at_s": round(job.due - began, 2), "ms": round(ms, 3), "how": how(job)}
            for ms, job in worst
        ],
        "background_was_told": told,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help='"cpu" tries it out on small models')
    parser.add_argument("--rate-hz", type=float, default=100)
    parser.add_argument("--deadline-ms", type=float, default=10)
    parser.add_argument("--quiet-s", type=float, default=4)
    parser.add_argument("--log", type=Path, help="where to save the daemon's log")
    options = parser.parse_args()
    models = catalog.CPU_MODELS if options.device == "cpu" else catalog.GPU_MODELS
    workloads = {
        "control": models["resnet"] | catalog.critical(options.rate_hz, options.deadline_ms),
        "asserts": faulty("Lookup", "int64"),
        "greedy": faulty("Greedy", "int64"),
    }
    settings = {"device": {"id": options.device}, "model_dir": str(Path(__file__).parent)}
    with trial_daemon(settings | {"workloads": workloads}) as daemon:
        try:
            url = daemon.wait_ready(PATIENCE_S).socket
            phases = {
                "quiet": functools.partial(quiet, seconds=options.quiet_s),
                "device-side assert": device_assert,
                "out of memory": out_of_memory,
                "reload": functools.partial(
                    reload, daemon=daemon, workloads=workloads | {"vit": models["vit"]}
                ),
            }
            # In a process of its own, so that nothing here shows as its latency.
            with Remote("faults:Metronome") as metronome:
                metronome.tell("connect", url, daemon.node, None)
                metronome.tell("prepare", "control", 1)
                metronome.ask("begin", "control", options.rate_hz)
                time.sleep(0.5)
                spans = uvloop.run(run_phases(daemon, url, phases))
                jobs = metronome.ask("end")
        finally:
            if options.log:
                options.log.write_text(daemon.log)
    for name, span in spans.items():
        print(json.dumps(summarize(name, span, jobs, options.deadline_ms)))


if __name__ == "__main__":
    main()
