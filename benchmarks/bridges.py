"""What a bridge adds to its transport's own echo of the same payload, at the real client.

The echo is a bare aiohttp server that reads the same request and sends a ready answer of the same
size. `direct` is the same job from schedd's own client, with no bridge. The model takes the first
row of a frame, so it costs next to nothing. Calls come back to back, or with --rate as
periodically as a camera's. Run `make test` first, which installs the clients.
"""

import argparse
import asyncio
import contextlib
import http.client
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.turns import medians_ms
from schedd.client import BlockingClient
from schedd.trials.daemon import free_port, trial_daemon

CLIENTS = Path(sys.prefix, "clients")
SHAPES = {"state": (1, 1, 48), "224": (224, 224, 3), "vga": (480, 640, 3), "1080p": (1080, 1920, 3)}
HEADING = (
    "| Bridge | Bytes | Echo | Bridge | Added | Direct | Added beyond direct |\n" + "|---" * 7 + "|"
)
GRAPH = """<ir_version: 9, opset_import: ["" : 18]> g (uint8{shape} x) => (uint8[1,1,{last}] y)
<int64[2] from = {{0, 0}}, int64[2] to = {{1, 1}}> {{ y = Slice(x, from, to) }}"""


@contextlib.contextmanager
def listening(*command, **options):
    """Runs a server that takes --listen, and gives its process and its port."""
    port = free_port()
    arguments = [sys.executable, *map(str, command), "--listen", f"127.0.0.1:{port}"]
    with subprocess.Popen(arguments, **options) as process:
        try:
            while not is_open(port):
                assert process.poll() is None, f"{command} ended"
                time.sleep(0.02)
            yield process, port
        finally:
            process.terminate()


def start_bridge(stack, *arguments):
    command = ["-m", "schedd", "bridge", *arguments]
    return stack.enter_context(listening(*command, stderr=subprocess.DEVNULL))[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def serve_echo(address):
    """A PUT says what to answer from then on."""
    from aiohttp import web

    from schedd.system.malloc import keep_freed_memory

    keep_freed_memory()  # as a bridge does
    answer = {}

    async def handle(request):
        if request.method == "PUT":
            kept = {k: v for k, v in request.headers.items() if k.startswith("Inference")}
            answer.update(body=await request.read(), headers=kept)
            return web.Response()
        if request.method == "POST":
            b"".join([chunk async for chunk in request.content.iter_any()])
            return web.Response(**answer)
        link = web.WebSocketResponse(compress=False, max_msg_size=0)
        await link.prepare(request)
        await link.send_bytes(b"\x80")
        async for _ in link:
            await link.send_bytes(answer["body"])
        return link

    host, port = address.split(":")
    server = web.Server(handle, access_log=None)
    await (await asyncio.get_running_loop().create_server(server, host, int(port))).serve_forever()


def exchange(port, method, path, body, headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.read(), {k: v for k, v in response.getheaders() if "Inference" in k}


def kserve_calls(stack, where, workload, x, echo, binary=True):
    from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput

    port = start_bridge(stack, "kserve", *where)
    inputs = [InferInput("x", list(x.shape), "UINT8").set_data_from_numpy(x, binary)]
    outputs = [InferRequestedOutput("y", binary)]
    body, length = InferenceServerClient.generate_request_body(inputs, outputs)
    headers = {"Inference-Header-Content-Length": length} if length else {}
    answer = exchange(port, "POST", f"/v2/models/{workload}/infer", body, headers)
    exchange(echo, "PUT", "/", *answer)

    def call_to(port):
        client = stack.enter_context(InferenceServerClient(f"127.0.0.1:{port}"))
        return lambda: client.infer(workload, inputs, outputs=outputs).as_numpy("y")

    return call_to(echo), call_to(port)


def kserve_json_calls(*arguments):
    return kserve_calls(*arguments, binary=False)


def openpi_calls(stack, where, workload, x, echo):
    from openpi_client import msgpack_numpy
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    port = start_bridge(stack, "openpi", workload, *where)
    bare, policy = (WebsocketClientPolicy("127.0.0.1", each) for each in (echo, port))
    stack.callback(bare._ws.close)
    exchange(echo, "PUT", "/", msgpack_numpy.packb(policy.infer({"x": x})), {})
    return lambda: bare.infer({"x": x})["y"], lambda: policy.infer({"x": x})["y"]


def direct_call(client, workload, x):
    shared = client.shared_array(x.shape, x.dtype)

    def call():
        shared[...] = x
        return client.infer(workload, x=shared)["y"]

    return call


def corner():
    """The same model for a GPU, where ONNX Runtime may be missing."""
    return lambda x: {"y": x[:1, :1] + 0}


def workloads_in(folder, names, rate_hz, device="cpu"):
    # Critical, or the worker would give way to everything else that runs here.
    pace = {"class": "critical", "rate_hz": rate_hz or 1, "sources": 3, "deadline_ms": 1e4}
    workloads = {name: {"group": "all", "late": "run", **pace} for name in names}
    for name, workload in workloads.items():
        if device == "cpu":
            import onnx.parser

            text = GRAPH.format(shape=list(SHAPES[name]), last=SHAPES[name][-1])
            onnx.save(onnx.parser.parse_model(text), path := folder / f"{name}.onnx")
            workload["model"] = str(path)
        else:
            workload["model"] = "python:benchmarks.bridges:corner"
            workload["inputs"] = {"x": {"dtype": "uint8", "shape": list(SHAPES[name])}}
    return workloads


def row(title, size, bare, bridged, direct):
    figures = (bare, bridged, bridged - bare, direct, bridged - bare - direct)
    return f"| {title} | {size:,} | {' | '.join(f'{ms:.2f}' for ms in figures)} |"


def measure(stack, names, jobs, rate_hz, device):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    workloads = workloads_in(folder, names, rate_hz, device)
    daemon = stack.enter_context(trial_daemon({"device": {"id": device}, "workloads": workloads}))
    daemon.wait_ready()
    client = stack.enter_context(BlockingClient("unix://", node=daemon.node))
    _, echo = stack.enter_context(listening(__file__))
    bridges = {"kserve": kserve_calls, "kserve, JSON": kserve_json_calls, "openpi": openpi_calls}
    print(HEADING)
    for title, calls in bridges.items():
        for name in names:
            x = np.random.default_rng(0).integers(256, size=SHAPES[name], dtype=np.uint8)
            if calls is kserve_json_calls and x.size > 1000:
                continue
            with contextlib.ExitStack() as own:
                pair = calls(own, ["--config", daemon.config_path], name, x, echo)
                three = [*pair, direct_call(client, name, x)]
                print(row(title, x.size, *medians_ms(three, x[:1, :1], jobs, rate_hz)), flush=True)
    print("\nMedians in ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500, help="for each cell")
    parser.add_argument("--payloads", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rate", type=float, default=0, metavar="HZ")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--listen", help=argparse.SUPPRESS)  # be the echo
    options = parser.parse_args()
    if options.listen:
        import uvloop

        uvloop.run(serve_echo(options.listen))
    sys.path.append(str(CLIENTS))
    with contextlib.ExitStack() as stack:
        measure(stack, options.payloads, options.jobs, options.rate, options.device)


if __name__ == "__main__":
    main()
