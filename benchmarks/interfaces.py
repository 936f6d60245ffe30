"""Round trips through each encoding, for a model that does next to nothing. Needs a broker.

Jobs are 10 ms apart, as a robot's are, so every process on the way has gone to sleep. The echo is
the same payload sent to a second connection, which answers with one byte: the broker's own share.
"""

import argparse
import asyncio
import math
import time

import numpy as np
import uvloop
from common import MODEL_DIR, critical

from schedd.addresses import broker_address
from schedd.client import BlockingClient, Client
from schedd.mqtt import Broker, Link
from schedd.trials.daemon import trial_daemon
from schedd.trials.traffic import percentile

SHAPES = {"tiny": [1, 64], "frame": [1, 224, 224, 3], "full-hd": [1, 1080, 1920, 3]}
SECONDS = 2


def show(size, way, times):
    print(size, way, *(f"{percentile(times, p):.2f}" for p in (50, 99)), len(times), sep=" | ")


async def timed(call):
    times, end = [], time.monotonic() + SECONDS
    await call()
    while time.monotonic() < end:
        await asyncio.sleep(0.01)
        start = time.monotonic()
        await call()
        times.append((time.monotonic() - start) * 1e3)
    return times


async def echo(url, payload):
    back, broker = asyncio.Queue(), Broker(broker_address(url))
    handlers = {
        "ping": lambda link, _: link.publish("pong", b"1"),
        "pong": lambda *_: back.put_nowait(0),
    }
    links = [
        Link(broker, topic, [topic], on, lambda: None, qos=0) for topic, on in handlers.items()
    ]
    for link in links:
        link.start()
    while not all(link.connected for link in links):
        await asyncio.sleep(0.01)

    async def call():
        links[1].publish("ping", payload)
        await back.get()

    times = await timed(call)
    for link in links:
        await link.close()
    return times


async def measure(daemon, size, x):
    show(size, "echo", await echo(daemon.url, x.tobytes()))
    async with Client(daemon.url, node=daemon.node, name="timer") as client:
        shared = client.shared_array(x.shape, x.dtype)
        ways = {"json": (x, "json"), "tensors": (x, "tensors"), "shm": (shared, "shm")}
        for way, (array, encoding) in ways.items():
            if way != "json" or math.prod(x.shape) < 1e6:
                show(
                    size,
                    way,
                    await timed(lambda a=array, e=encoding: client.infer(size, x=a, encoding=e)),
                )
    with BlockingClient(daemon.url, node=daemon.node, name="timer") as client:

        async def call():
            client.infer(size, x=x)

        show(size, "tensors, blocking", await timed(call))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883", help='a URL, or "embedded"')
    parser.add_argument("--device", default="cuda:0")
    options = parser.parse_args()
    workloads = {
        size: {"model": "python:loads:glance", "inputs": {"x": {"dtype": "uint8", "shape": shape}}}
        | critical(100, 1000)
        for size, shape in SHAPES.items()
    }
    settings = {"device": {"id": options.device}, "model_dir": MODEL_DIR, "workloads": workloads}
    if options.broker != "embedded":
        settings["broker"] = {"url": options.broker}
    with trial_daemon(settings) as daemon:
        daemon.wait_ready()
        for size, shape in SHAPES.items():
            uvloop.run(
                measure(daemon, size, np.random.default_rng(0).integers(0, 256, shape, np.uint8))
            )


if __name__ == "__main__":
    main()
