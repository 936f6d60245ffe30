"""A small critical job's latency with and without real-time priority, beside CPU hogs or not.

Run it with `ulimit -r 2`. Daemons with and without the limit take turns.
"""

import argparse
import contextlib
import os
import resource
import subprocess
import time
from collections import defaultdict

import numpy as np

from schedd.client import BlockingClient
from schedd.system.real_time import is_granted
from schedd.trials.catalog import critical, small
from schedd.trials.daemon import trial_daemon

PERIOD_S = 0.01
JOB = {"x": np.zeros((1, 256), "float32")}


@contextlib.contextmanager
def client_of_a_daemon(device, priority):
    limits = resource.getrlimit(resource.RLIMIT_RTPRIO)
    resource.setrlimit(resource.RLIMIT_RTPRIO, limits if priority else (0, limits[1]))
    workloads = {"small": small() | critical(1 / PERIOD_S, 50, late="run")}
    with trial_daemon({"device": {"id": device}, "workloads": workloads}) as daemon:
        resource.setrlimit(resource.RLIMIT_RTPRIO, limits)
        with BlockingClient(daemon.wait_ready().socket, node=daemon.node) as client:
            client.wait_ready()
            time.sleep(0.3)  # until it has seen that its processes sleep
            yield client


@contextlib.contextmanager
def hogs(count):
    """Each is in a session of its own, as another service is."""
    command = ["timeout", "60", "sh", "-c", "while :; do :; done"]
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            hog = stack.enter_context(subprocess.Popen(command, start_new_session=True))
            stack.callback(hog.terminate)
        yield


def latencies_ms(client, jobs):
    start = time.monotonic()
    for number in range(1, jobs + 1):
        time.sleep(max(0, start + number * PERIOD_S - time.monotonic()))
        sent = time.monotonic()
        client.infer("small", JOB)
        yield (time.monotonic() - sent) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=200)
    options = parser.parse_args()
    if not is_granted():
        parser.error("run `ulimit -r 2` first")
    found = defaultdict(list)
    for priority in [False, True] * options.rounds:
        with client_of_a_daemon(options.device, priority) as client:
            for count in (0, 2 * len(os.sched_getaffinity(0))):
                with hogs(count):
                    found[count, priority] += latencies_ms(client, options.jobs)
    for (count, priority), each in sorted(found.items()):
        figures = np.percentile(each, [50, 99, 100]).round(2)
        print(f"{count} hogs, priority {'on' if priority else 'off'}: p50, p99, worst {figures}")


if __name__ == "__main__":
    main()
