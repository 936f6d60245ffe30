"""How quickly a control loop's backlog of steps drains, and what each step costs the daemon.

Steps that overlap cannot ring, so a loop catches up only if the daemon takes less than its period
for each. It measures whichever schedd is first on PYTHONPATH.
"""

import argparse
import asyncio
import json
import statistics
import time

import uvloop

from schedd.client import Client
from schedd.samples import sample
from schedd.system.processes import cpu_clock_of
from schedd.trials.catalog import CPU_MODELS, GPU_MODELS, critical
from schedd.trials.daemon import trial_daemon

IN_FLIGHT, EACH = 16, 50  # steps at once, and how many follow each of them in a round


async def measure(daemon, rounds):
    clock, rows = cpu_clock_of(daemon.process.pid), []
    async with Client("unix://", node=daemon.node, name="loop") as client:
        observation = sample((await client.wait_ready()).workloads["policy"].inputs, 0)

        async def steps():
            for _ in range(EACH):
                await client.infer("policy", observation)

        for _ in range(1 + rounds):
            wall, cpu = time.monotonic(), time.clock_gettime(clock)
            await asyncio.gather(*(steps() for _ in range(IN_FLIGHT)))
            rows.append((time.monotonic() - wall, time.clock_gettime(clock) - cpu))
    medians = map(statistics.median, zip(*rows[1:], strict=True))
    return [round(seconds / IN_FLIGHT / EACH * 1e3, 3) for seconds in medians]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    model = (CPU_MODELS if options.device == "cpu" else GPU_MODELS)["policy"]
    policy = model | critical(100, 1000, burst=IN_FLIGHT)
    with trial_daemon(
        {"device": {"id": options.device}, "workloads": {"policy": policy}}
    ) as daemon:
        daemon.wait_ready()
        step_ms, daemon_ms = uvloop.run(measure(daemon, options.rounds))
    print(json.dumps({"step_ms": step_ms, "daemon_cpu_ms": daemon_ms}))


if __name__ == "__main__":
    main()
