"""What the ROS 2 bridge adds to a bare rclpy node's echo of the same frame, at the publisher.

The echo takes the same `Image`, and publishes a ready answer of the same size under its header.
`direct` is the same job from schedd's own client, which copies the frame into shared memory too.
The models are those of bridges.py. Run `make test` first, which installs rclpy.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tomli_w

from benchmarks.bridges import HEADING, SHAPES, row, workloads_in
from tests.bridges.ros2.sandbox import ROOT, Sandbox

NODES = Path(__file__).with_name("ros2_nodes.py")
PROFILE = ROOT / "examples/ros2/large_frames.xml"


def measure(box, folder, names, jobs, rate_hz):
    config, file, url = folder / "schedd.toml", folder / "ros2.toml", f"unix://{folder}/socket"
    where = {"node": "bench", "socket": {"path": "socket"}, "broker": {"embedded": True}}
    workloads = workloads_in(folder, names, rate_hz)
    config.write_text(tomli_w.dumps({**where, "device": {"id": "cpu"}, "workloads": workloads}))
    box.start(sys.executable, "-m", "schedd", "serve", config, stderr=subprocess.DEVNULL)
    start = functools.partial(box.start_node, env={"FASTDDS_DEFAULT_PROFILES_FILE": str(PROFILE)})
    print(HEADING)
    for name in names:
        route = {
            "inputs": {"x": {"topic": "/bridge/in", "type": "Image", "qos": "reliable"}},
            "outputs": {"y": {"topic": "/bridge/out", "type": "Image"}},
        }
        file.write_text(tomli_w.dumps({"routes": {name: route}}))
        quiet = "--ros-args", "--log-level", "error"
        bridge = start("-m", "schedd", "bridge", "ros2", file, "-c", config, *quiet)
        echo = start(NODES, "echo", json.dumps([SHAPES[name]]))
        options = json.dumps([SHAPES[name], url, name, jobs, rate_hz])
        timer = start(NODES, "camera", options, stdout=subprocess.PIPE)
        print(row("ros2", np.prod(SHAPES[name]), *json.load(timer.stdout)), flush=True)
        for node in (bridge, echo):
            node.terminate()
            node.wait()
    print("\nMedians in ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500, help="for each cell")
    parser.add_argument("--payloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rate", type=float, default=0, metavar="HZ")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Sandbox() as box:
        measure(box, Path(folder), options.payloads, options.jobs, options.rate)


if __name__ == "__main__":
    main()
