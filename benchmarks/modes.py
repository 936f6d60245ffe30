"""How soon a switch of mode is in force, and what switches cost a workload that is in both."""

import argparse
import asyncio
import contextlib
import json
import random
import time
from collections import Counter

from common import summary

from schedd.client import Client, JobError
from schedd.samples import Samples
from schedd.trials.bench.served import closed_loop
from schedd.trials.catalog import CPU_MODELS, GPU_MODELS, critical
from schedd.trials.daemon import trial_daemon
from schedd.trials.traffic import share


def settings(device, deadline_ms):
    models = CPU_MODELS if device == "cpu" else GPU_MODELS
    quick = models["resnet"]
    workloads = {
        "both": quick | critical(50, deadline_ms),
        "changing": quick | critical(30, 2 * deadline_ms),
        "drive": quick | critical(30, 0.9 * deadline_ms),  # these two outrank it
        "grasp": quick | critical(30, 0.9 * deadline_ms),
        "heavy": models["vit"],
    }
    slower = {"rate_hz": 10, "deadline_ms": 4 * deadline_ms}
    modes = {
        "navigate": {"workloads": {"changing": {}, "drive": {}}},
        "manipulate": {"workloads": {"changing": slower, "grasp": {}}},
    }
    return {"device": {"id": device}, "workloads": workloads, "mode": "navigate", "modes": modes}


async def send(client, name, rate_hz, outcomes, latencies):
    """Each job is timed from when it is sent, so a late sender is no miss of schedd's."""
    served = client.status.workloads[name]
    inputs = share(client, Samples(None, served.sizes).get(served.inputs))
    due = time.monotonic()
    while True:
        due = max(due + 1 / rate_hz, time.monotonic())
        await asyncio.sleep(due - time.monotonic())
        began = time.monotonic()
        try:
            await client.infer(name, inputs)
        except JobError as error:
            outcomes[error.reason] += 1
        else:
            outcomes["ok"] += 1
            latencies.append((time.monotonic() - began) * 1e3)


async def measure(daemon, url, count, gap_ms, *, switching):
    """Without `switching`, it asks as often for the mode that is in force."""
    rng, switches_ms = random.Random(0), []
    rates = {"both": 50, "changing": 10, "drive": 30, "grasp": 30}
    outcomes, latencies = {name: Counter() for name in rates}, {name: [] for name in rates}
    async with contextlib.AsyncExitStack() as stack:
        operator = await stack.enter_async_context(Client(url, node=daemon.node))
        await operator.set_mode("navigate")
        for name, rate_hz in rates.items():
            client = await stack.enter_async_context(Client("unix://", node=daemon.node, name=name))
            await client.wait_ready()
            sender = send(client, name, rate_hz, outcomes[name], latencies[name])
            stack.callback(asyncio.create_task(sender).cancel)
        for number in range(count):
            await asyncio.sleep(rng.uniform(0, gap_ms / 1e3))
            began = time.monotonic()
            await operator.set_mode("manipulate" if switching and number % 2 == 0 else "navigate")
            switches_ms.append((time.monotonic() - began) * 1e3)
    took = summary(switches_ms)
    return {
        "switches": count * switching,
        "set_mode_ms": {key: took[key] for key in ("p50", "p99", "p100")},
        "over_20_ms": sum(ms > 20 for ms in switches_ms),
        "both_ms": {key: ms for key, ms in summary(latencies["both"]).items() if key[0] == "p"},
        "outcomes": outcomes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--switches", type=int, default=1000)
    parser.add_argument("--short", action="store_true", help="switch sooner, and skip the control")
    parser.add_argument("--deadline-ms", type=float, help="default: 15 on a GPU, 40 on the CPU")
    parser.add_argument("--broker", help="switch through this broker, and not the socket")
    options = parser.parse_args()
    config = settings(
        options.device, options.deadline_ms or (40 if options.device == "cpu" else 15)
    )
    config |= {"broker": {"url": options.broker}} if options.broker else {}
    with trial_daemon(config) as daemon:
        daemon.wait_ready()
        for switching in (True,) if options.short else (False, True):
            with closed_loop(daemon, "heavy") as load:
                url, gap_ms = options.broker or "unix://", 10 if options.short else 30
                rounds = measure(daemon, url, options.switches, gap_ms, switching=switching)
                row = asyncio.run(rounds)
            print(json.dumps(row | {"heavy_jobs_per_s": round(load.jobs_per_s, 1)}), flush=True)


if __name__ == "__main__":
    main()
