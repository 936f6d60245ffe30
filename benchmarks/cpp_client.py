"""A call from C++ beside one from Python: one daemon, shared memory, and rounds that alternate.

It needs g++, nlohmann's JSON and the torch extra. It fails if C++ is the slower at a steady rate.
Back to back, both go at the pace at which the daemon books their jobs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from schedd.client import BlockingClient
from schedd.trials.daemon import trial_daemon

HERE = Path(__file__).parent
VALUES = {"state": 32, "frame": 3 * 224 * 224}  # of float32, in and out
RATE_HZ = 200
PERIODS_US = {"back to back": 0, f"at {RATE_HZ} Hz": 10**6 // RATE_HZ}
JOBS = 50  # in a round


def negate():
    return lambda x: {"y": -x}


def settings(device):
    # A late job still runs, so that jobs may also come faster than the rate.
    pace = {
        "class": "critical",
        "rate_hz": RATE_HZ,
        "sources": 2,
        "deadline_ms": 1e4,
        "late": "run",
    }
    shared = {"model": "python:cpp_client:negate", "group": "all", **pace}
    workloads = {
        name: {"inputs": {"x": {"dtype": "float32", "shape": [values]}}, **shared}
        for name, values in VALUES.items()
    }
    return {"device": {"id": device}, "model_dir": str(HERE), "workloads": workloads}


def from_python(client, workload, x, period_us):
    first = time.perf_counter()
    for job in range(JOBS):
        if period_us:
            time.sleep(max(0, first + job * period_us / 1e6 - time.perf_counter()))
        x[0] = job
        start = time.perf_counter()
        result = client.infer(workload, x=x)
        yield (time.perf_counter() - start) * 1e3
        assert result["y"][0] == -job


def from_cpp(caller, workload, period_us):
    print(workload, VALUES[workload], JOBS, period_us, file=caller.stdin, flush=True)
    return json.loads(caller.stdout.readline())


def measure(daemon, program, rounds):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"SCHEDD_NODE": daemon.node}
    with (
        subprocess.Popen(program, env=environment, **options) as caller,
        BlockingClient("unix://", node=daemon.node) as client,
    ):
        for workload, values in VALUES.items():
            x = client.shared_array((values,), "float32")
            for pace, period_us in reversed(PERIODS_US.items()):
                python, cpp = [], []
                for _ in range(rounds):
                    python += from_python(client, workload, x, period_us)
                    cpp += from_cpp(caller, workload, period_us)
                yield f"{workload}, {pace}", median(python), median(cpp)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help=f"of {JOBS} jobs, for each cell")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, trial_daemon(settings(options.device)) as daemon:
        program, include = Path(folder, "caller"), HERE.parent / "clients/cpp/include"
        flags = ["-std=c++17", "-O2", "-I", include]
        subprocess.run(["g++", *flags, HERE / "cpp_caller.cpp", "-o", program], check=True)
        daemon.wait_ready()
        rows = list(measure(daemon, program, options.rounds))
    print(f"{'median ms':20} {'Python':>7} {'C++':>7}")
    for title, python, cpp in rows:
        print(f"{title:20} {python:7.3f} {cpp:7.3f}")
    return any(cpp > python for title, python, cpp in rows if title.endswith("Hz"))


if __name__ == "__main__":
    sys.exit(main())
