"""The real tritonclient and openpi-client, through both bridges, against one daemon."""

import asyncio
import concurrent.futures
import contextlib
import grp
import gzip
import http.client
import json
import os
import pwd
import socket
import subprocess
import sys
import types

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from PIL import Image
from typer.testing import CliRunner

from benchmarks.bridges import CLIENTS, listening
from schedd.bridges.kserve import sequences, server
from schedd.bridges.upstream import MAX_CALLERS, Caller, Upstream
from schedd.cli import app
from schedd.client import BlockingClient, Client
from schedd.errors import ScheddError
from schedd.protocol import segments
from schedd.trials.daemon import free_port
from tests.images import saved
from tests.onnx_text import write
from tests.support import connect, critical, eventually, external, metric, random, serving

pytestmark = [
    pytest.mark.usefixtures("clients"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:openpi_client"),
]
NOBODY, STRANGER = pwd.getpwnam("nobody"), 54321
X = random((1, 3))
TYPES = {
    "bool": "bool", "uint8": "uint8", "int8": "int8", "uint16": "uint16", "int16": "int16",
    "uint32": "uint32", "int32": "int32", "uint64": "uint64", "int64": "int64",
    "float16": "float16", "float32": "float", "float64": "double",
}  # fmt: skip
SUM = """(float[1,3] x, float[1,3] h) => (float[1,3] y, float[1,3] n)
{ y = Add(x, h)  n = Add(x, h) }"""
MODELS = {
    "negate": (
        """(float[1,3] x) => (float[1,3] y, int64[1] top)
        { y = Neg(x)  top = ArgMax<axis = 1, keepdims = 0>(x) }""",
        {"max_queued": 1},
    ),
    "types": (
        f"({', '.join(f'{t}[2,2] {n}_in' for n, t in TYPES.items())}) => "
        f"({', '.join(f'{t}[2,2] {n}_out' for n, t in TYPES.items())}) "
        f"{{ {'  '.join(f'{n}_out = Transpose({n}_in)' for n in TYPES)} }}",
        {},
    ),
    "text": (
        "(string[3] x, string tail) => (string[3] y, string z) "
        "{ y = StringConcat(x, tail)  z = Identity(tail) }",
        {},
    ),
    "rows": (
        "(float[n,3] x) => (float[n,3] y) { y = Neg(x) }",
        {
            "inputs": {"x": {"dtype": "float32", "shape": ["n", 3]}},
            "sizes": {"n": {"min": 0, "max": 100_000}},
        },
    ),
    "picture": ("(uint8[1,4,4,3] x) => (uint8[1,4,4,3] y) { y = Identity(x) }", {"image": {}}),
    "framed": (
        "(uint8[1,2,2,3] x, float[1,3] q) => (uint8[1,2,2,3] y, float[1,3] p) "
        "{ y = Identity(x)  p = Identity(q) }",
        {
            "image": {
                "resize": "stretch",
                "frames": [{"format": "bgr", "width": 161, "height": 145}],
            },
            **critical(100_000),
        },
    ),
    "pick": ("(float[3] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }", {}),
    "sum": (SUM, {"state": {"h": "n"}, "max_states": MAX_CALLERS}),
    "pair": (SUM, {"state": {"h": "n"}, "max_states": 2}),
    "act": (
        """(uint8[4,4,3] "images.top", float[3] "robot/joints", string prompt, float[3] h) =>
        (float[2,3] actions, string "info.said", float "info.seen", float[3] n)
        <float[2,1] steps = {1, 2}> {
        pixels = Cast<to = 1>("images.top")  "info.seen" = ReduceMean<keepdims = 0>(pixels)
        n = Add("robot/joints", h)  actions = Mul(steps, n)
        "info.said" = StringConcat(prompt, prompt) }""",
        {"state": {"h": "n"}, "max_states": MAX_CALLERS},
    ),
}


@pytest.fixture(scope="module")
def daemon(mosquitto, tmp_path_factory):
    folder, workloads = tmp_path_factory.mktemp("models"), {"holder": external(30_000)}
    for name, (text, keys) in MODELS.items():
        path = write(folder / f"{name}.onnx", text, opset=20)
        workloads[name] = {"model": str(path), "profile": {"run_ms": 1}, "group": "all", **keys}
    group = {"group": grp.getgrgid(NOBODY.pw_gid).gr_name} if os.geteuid() == 0 else {}
    with serving(mosquitto, workloads, socket=group) as daemon:
        yield daemon


@contextlib.contextmanager
def bridge(daemon, *arguments):
    path = daemon.config_path.with_name(f"{arguments[0]}.log")
    command = ["-m", "schedd", "bridge", *arguments, "--config", daemon.config_path]
    with path.open("w") as log, listening(*command, stderr=log) as (process, port):
        yield types.SimpleNamespace(process=process, port=port, log=path.read_text)
    assert "shared memory did not work" not in path.read_text()
    assert "Traceback" not in path.read_text(), path.read_text()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def kserve(daemon):
    with bridge(daemon, "kserve") as running:
        yield running


@pytest.fixture(scope="module")
def openpi(daemon):
    with bridge(daemon, "openpi", "act") as running:
        yield running


@pytest.fixture
def triton(kserve):
    from tritonclient.http import InferenceServerClient

    with InferenceServerClient(f"localhost:{kserve.port}", concurrency=8) as client:
        yield client


@pytest.fixture
def new_policy(openpi):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    with contextlib.ExitStack() as stack:

        def connect():
            policy = WebsocketClientPolicy(port=openpi.port)
            stack.callback(policy._ws.close)
            return policy

        yield connect


@contextlib.contextmanager
def holding(daemon):
    """Background jobs wait meanwhile."""
    with BlockingClient("unix://", node=daemon.node, name="h") as client, client.hold("holder"):
        yield


def tensors(binary=True, **arrays):
    from tritonclient.http import InferInput
    from tritonclient.utils import np_to_triton_dtype

    return [
        InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(a, binary)
        for name, a in arrays.items()
    ]


def wanted(*names, **options):
    from tritonclient.http import InferRequestedOutput

    return [InferRequestedOutput(name, **options) for name in names]


def fails(status, text):
    from tritonclient.utils import InferenceServerException

    return pytest.raises(InferenceServerException, match=rf"^\[{status}\].*{text}")


def step(triton, number, value, model="sum", start=False, end=False):
    inputs = tensors(x=np.full((1, 3), value, np.float32))
    flags = {"sequence_id": number, "sequence_start": start, "sequence_end": end}
    return triton.infer(model, inputs, **flags).as_numpy("y")[0, 0]


def post(bridge, body, headers={}, path="/v2/models/negate/infer", method="POST"):  # noqa: B006
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", bridge.port, 60)) as link:
        link.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = link.getresponse()
        return response.status, json.loads(response.read())


def request(**changes):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], **changes}]}


def observation(joints=(1, 2, 3), **changes):
    top = np.arange(48, dtype=np.uint8).reshape(3, 4, 4).transpose(1, 2, 0)
    return {"images": {"top": top}, "robot/joints": np.float64(joints), "prompt": "tä", **changes}


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("negate") and triton.is_model_ready("negate", "1")
    assert not any(triton.is_model_ready(*m) for m in (["nope"], ["holder"], ["negate", "2"]))
    assert "sequence" in triton.get_server_metadata()["extensions"]
    assert {each["name"] for each in triton.get_model_repository_index()} == set(MODELS)
    about = triton.get_model_metadata("negate")
    assert about["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [1, 3]}]
    assert about["outputs"][1] == {"name": "top", "datatype": "INT64", "shape": [1]}
    assert triton.get_model_metadata("rows", "1")["inputs"][0]["shape"] == [-1, 3]
    config = triton.get_model_config("sum")
    assert [(each["name"], each["data_type"], each["dims"]) for each in config["input"]] == [
        ("x", "TYPE_FP32", [1, 3])
    ]
    assert "sequence_batching" in config.keys() - triton.get_model_config("negate").keys()
    assert triton.get_model_config("text")["input"][0]["data_type"] == "TYPE_STRING"
    with fails(404, "did you mean 'negate'"):
        triton.get_model_metadata("negat")
    with fails(404, "does not serve"):
        triton.load_model("negate")


@pytest.mark.parametrize("binary", [True, False])
def test_every_type_arrives_whole(triton, binary):
    arrays = {"bool": np.array([[True, True], [False, True]])}
    for name in list(TYPES)[1:]:
        if "float" in name:
            arrays[name] = np.array([[np.nan, -np.inf], [np.finfo(name).max, 0.1]], name)
        else:
            arrays[name] = np.array([[0, np.iinfo(name).min], [np.iinfo(name).max, 7]], name)
    inputs = tensors(binary, **{f"{name}_in": array for name, array in arrays.items()})
    outputs = wanted(*(f"{name}_out" for name in TYPES), binary_data=binary)
    result = triton.infer("types", inputs, outputs=outputs)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array.T, strict=True)
        assert ("data" in result.get_output(f"{name}_out")) != binary


@pytest.mark.parametrize("binary", [True, False])
def test_text_stays_text(triton, binary):
    texts = ["größe", "", "NaN\0"]
    x, tail = np.array([t.encode() for t in texts], object), np.array([b"!"], object)
    outputs = wanted("y", "z", binary_data=binary)
    result = triton.infer("text", tensors(binary, x=x, tail=tail), outputs=outputs)
    form = str.encode if binary else str
    assert result.as_numpy("y").tolist() == [form(f"{text}!") for text in texts]
    assert result.as_numpy("z").tolist() == form("!")


def test_a_picture_as_bytes_is_decoded(triton):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    file = np.array([saved(Image.fromarray(pixels))], object)
    np.testing.assert_array_equal(triton.infer("picture", tensors(x=file)).as_numpy("y")[0], pixels)


def test_requested_outputs(triton):
    outputs = [*wanted("top", binary_data=False), *wanted("y")]
    result = triton.infer("negate", tensors(x=X), outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert result.as_numpy("top") == X.argmax() and (result.as_numpy("y") == -X).all()
    only = triton.infer(
        "negate", tensors(x=np.float32([[2, -3, 1]])), outputs=wanted("y", class_count=2)
    )
    assert only.as_numpy("y").tolist() == [[b"3.000000:1", b"-1.000000:2"]]
    assert only.get_output("top") is None


def test_jobs_of_any_size_at_once_get_their_own_answers(triton):
    jobs = [random((rows, 3), rows) for rows in (0, 1, 100_000, 7, 50_000, 30_000, 2, 99_999)]
    packing = [None, "gzip", None, "deflate"] * 2
    calls = [
        triton.async_infer("rows", tensors(x=x), request_compression_algorithm=algorithm)
        for x, algorithm in zip(jobs, packing, strict=True)
    ]
    for x, call in zip(jobs, calls, strict=True):
        np.testing.assert_array_equal(call.get_result().as_numpy("y"), -x, strict=True)


def test_each_outcome_has_its_status(daemon, triton):
    with fails(400, r"expected float32\[1, 3\], got FP64"):
        triton.infer("negate", tensors(x=np.float64(X)))
    with fails(400, r"expected float32\[1, 3\], got float32\[3, 1\]"):
        triton.infer("negate", tensors(x=X.T))
    with fails(400, "no output 'z'"):
        triton.infer("negate", tensors(x=X), outputs=wanted("z"))
    with fails(400, "utf-8"):
        triton.infer("text", tensors(x=np.array([b"\xff"] * 3), tail=np.array([b"a"])))
    with fails(500, "model_error"):
        triton.infer("pick", tensors(x=X[0], at=np.int64([9])))
    with holding(daemon), fails(504, "deadline|too_late"):
        triton.infer("negate", tensors(x=X), timeout=50_000)
    assert (triton.infer("negate", tensors(x=X), timeout=60_000_000).as_numpy("y") == -X).all()


def test_a_client_that_leaves_cancels_its_job(daemon, kserve):
    with holding(daemon):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", kserve.port)) as link:
            link.request("POST", "/v2/models/negate/infer", json.dumps(request(data=[1, 2, 3])))
            eventually(lambda: metric(daemon, "schedd_jobs_waiting", workload="negate"))
            status, answer = post(kserve, request(data=[1, 2, 3]))
            assert status == 429 and "queue_full" in answer["error"]
        eventually(lambda: not metric(daemon, "schedd_jobs_waiting", workload="negate"), 20)


def test_sequences_have_states_of_their_own(daemon, triton):
    assert [step(triton, n, v, start=True) for n, v in ((1, 1), ("1", 10))] == [1, 10]
    with fails(400, "expected float32"):
        triton.infer("sum", tensors(x=X.T), sequence_id=1, sequence_end=True)
    assert [step(triton, 1, 2), step(triton, "1", 20), step(triton, 1, 3, end=True)] == [3, 30, 6]
    with fails(400, "send sequence_start"):
        step(triton, 1, 1)
    with fails(400, "needs a sequence_id"):
        step(triton, 0, 1)
    assert step(triton, "1", 5, start=True) == 5
    with fails(400, "expected float32"):  # this start must not inherit the state of sequence 1
        triton.infer("sum", tensors(x=X.T), sequence_id=2, sequence_start=True)
    with fails(400, "send sequence_start"):
        step(triton, 2, 1)
    for number in range(2, 12):
        assert step(triton, number, number, start=True, end=True) == number
    assert metric(daemon, "schedd_states", workload="sum") == 2
    one = tensors(x=np.ones((1, 3), np.float32))
    calls = [triton.async_infer("sum", one, sequence_id="1") for _ in range(6)]
    assert {call.get_result().as_numpy("y")[0, 0] for call in calls} == set(range(6, 12))
    step(triton, "1", 0, end=True)


def test_a_sequence_whose_state_was_evicted_does_not_go_on_afresh(triton):
    for number in (1, 2, 3):
        step(triton, number, number, "pair", start=True)
    with fails(409, "state_lost"):
        step(triton, 1, 1, "pair")
    with fails(400, "was lost"):
        step(triton, 1, 1, "pair")
    assert step(triton, 2, 1, "pair") == 3


def test_sequences_are_bounded(triton):
    numbers = range(1, MAX_CALLERS + 1)
    assert [step(triton, n, n, start=True) for n in numbers] == list(numbers)
    with fails(429, f"{MAX_CALLERS} sequences"):
        step(triton, "more", 1, start=True)
    assert [step(triton, n, 1, end=True) - 1 for n in numbers] == list(numbers)
    assert [step(triton, n, 7, start=True) for n in range(1, 9)] == [7] * 8


async def test_idle_sequences_stalled_bodies_and_floods_give_way(daemon, monkeypatch):
    monkeypatch.setattr("schedd.bridges.upstream.MAX_CALLERS", 2)
    monkeypatch.setattr(sequences, "IDLE_S", 0)
    monkeypatch.setattr(server, "MAX_HELD_BYTES", 1000)

    def new_client(name):
        return Client(daemon.url, node=daemon.node, name=name)  # through the broker

    async with (
        connect(daemon) as watcher,
        Upstream(watcher, daemon.url, new_client) as upstream,
        await asyncio.get_running_loop().create_server(
            web.Server(server.KServe(upstream).handle), "127.0.0.1", port := free_port()
        ),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):

        async def ask(number, start):
            parameters = {"sequence_id": number, "sequence_start": start}
            body = request(data=[1, 1, 1]) | {"parameters": parameters}
            async with session.post("/v2/models/pair/infer", json=body) as response:
                return response.status

        assert [await ask(n, True) for n in (1, 2, 1, 3)] == [200] * 4
        assert [await ask(n, False) for n in (1, 2, 3)] == [200, 400, 200]

        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = b"POST /v2/models/pair/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000"
        writer.write(head + b"\r\n\r\n" + b" " * 2000)
        while await ask(1, False) != 429:
            pass
        monkeypatch.setattr(server, "SILENCE_S", 0.01)
        writer.write(b" ")
        assert b" 408 " in await reader.readline()
        monkeypatch.setattr(server, "SILENCE_S", 10)
        writer.close()
        assert await ask(1, False) == 200


def test_declared_frames_pass_through_and_skip_the_daemon(daemon, triton):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    def by_kserve(frame, binary=True):
        result = triton.infer("framed", tensors(binary, x=frame, q=X))
        return {name: result.as_numpy(name)[0] for name in ("y", "p", "placement")}

    def by_openpi(frame):
        return policy.infer({"x": frame, "q": X[0]})

    def armed_jobs_after(call, *options):
        blue = next(levels)
        result = call(np.full((145, 161, 3), (blue, 100, 200), np.uint8), *options)
        assert result["y"].tolist() == [[[200, 100, blue]] * 2] * 2
        assert (result["p"] == X[0]).all() and result["placement"][4:].tolist() == [161, 145]
        return metric(daemon, "schedd_jobs_armed_total", workload="framed")

    levels = iter(range(99))
    with bridge(daemon, "openpi", "framed", "--name", "kserve") as running:
        policy = WebsocketClientPolicy(port=running.port)
        with policy._ws:
            eventually(lambda: armed_jobs_after(by_openpi))
    before = armed_jobs_after(by_kserve, False)
    eventually(lambda: armed_jobs_after(by_kserve) > before)


async def test_large_inputs_are_copied_if_the_daemon_has_another_dev_shm(
    daemon, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(segments, "FOLDER", str(tmp_path))
    caller, x = Caller("rows", lambda: Client("unix://", node=daemon.node), True), random((9000, 3))
    for _ in range(2):
        np.testing.assert_array_equal((await caller.infer({"x": x}))["y"], -x)
    await caller.disconnect()
    assert caplog.text.count("shared memory did not work") == 1


BINARY = json.dumps(request(parameters={"binary_data_size": 12})).encode()
SPLIT = {"Inference-Header-Content-Length": len(BINARY)}


@pytest.mark.parametrize(
    ("body", "headers", "status", "text"),
    [
        (b"", {}, 400, "expected an inference request"),
        (b'{"x": ' + b"[" * 100_000, {}, 400, "expected an inference request"),
        (b"[" + b"[]," * 600_000, {}, 400, "items"),
        (request(), {}, 400, "either data or"),
        (request(data=[1, 2]), {}, 400, "expected 3 values"),
        (request(data=[1, 2, "x"]), {}, 400, 'the value "x"'),
        (request(data=[1, 2, 1e300]), {}, 400, "range"),
        (request(data=[], shape=[0, 2**62]), {}, 400, "input 'x'"),
        (request(data=[1], shape=[-1]), {}, 400, "shape"),
        (request(data=[1, 2, 3], name="z"), {}, 400, "expected inputs x"),
        ({"inputs": request(data=[1, 2, 3])["inputs"] * 2}, {}, 400, "each input once"),
        (request(parameters={"shared_memory_region": "r"}), {}, 400, "shared memory"),
        (BINARY + bytes(11), SPLIT, 400, "11 bytes are left"),
        (BINARY + bytes(13), SPLIT, 400, "belong to no input"),
        (BINARY, {"Inference-Header-Content-Length": "-1"}, 400, "from 1 to"),
        (b"not gzip", {"Content-Encoding": "gzip"}, 400, "cannot be read"),
        (b"", {"Content-Length": 10**12}, 413, "may take"),
        (gzip.compress(bytes(40 << 20), 1), {"Content-Encoding": "gzip"}, 413, "may take"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(kserve, body, headers, status, text):
    got, answer = post(kserve, body, headers)
    assert got == status and text in answer["error"]


def test_a_request_as_people_write_it(kserve):
    body = b"\xef\xbb\xbf" + json.dumps(request(data=[[1, 2, 3]]) | {"outputs": []}).encode()
    status, answer = post(kserve, iter([body[:9], body[9:]]), {"Expect": "100-continue"})
    assert (status, answer["outputs"][0]["data"]) == (200, [-1, -2, -3])


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.test", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_web_pages_are_turned_away(kserve, openpi, headers):
    assert post(kserve, request(data=[1, 2, 3]), headers)[0] == 403
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "A" * 22 + "=="
    assert post(openpi, None, upgrade | headers, "/", "GET")[0] == 403


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be other users")
def test_only_the_sockets_users_are_let_in(kserve, openpi):
    def answer(uid, bridge, path):
        script = (
            f"exec 3<>/dev/tcp/127.0.0.1/{bridge.port}; "
            rf"printf 'GET {path} HTTP/1.0\r\n\r\n' >&3; cat <&3"
        )
        who = {"user": uid, "group": uid, "extra_groups": [], "cwd": "/"}
        return subprocess.run(["bash", "-c", script], capture_output=True, text=True, **who).stdout

    for running, path in ((kserve, "/v2"), (openpi, "/healthz")):
        assert " 200 " in answer(NOBODY.pw_uid, running, path)
        assert " 403 " in answer(STRANGER, running, path)
        assert f"turned away user {STRANGER}" in running.log()


def test_a_policy_gets_nested_observations_and_a_prompt(openpi, new_policy):
    from openpi_client.action_chunk_broker import ActionChunkBroker

    policy = new_policy()
    assert policy.get_server_metadata()["inputs"]["images.top"]["shape"] == [4, 4, 3]
    result = policy.infer(observation(depth={"raw": np.zeros((480, 640))}))
    np.testing.assert_array_equal(
        result["actions"], np.float32([[1, 2, 3], [2, 4, 6]]), strict=True
    )
    assert result["info"] == {"said": "tätä", "seen": 23.5}
    assert result["server_timing"]["infer_ms"] > 0
    assert "ignores, ['depth']" in openpi.log()
    broker = ActionChunkBroker(policy, 2)
    assert [broker.infer(observation())["actions"][0] for _ in range(4)] == [2, 4, 3, 6]


def test_each_connection_has_its_own_state_and_outlasts_an_error(new_policy):
    def total(policy, value):
        return policy.infer(observation([value] * 3))["actions"][0, 0]

    first, second = new_policy(), new_policy()
    assert [total(first, 1), total(second, 10), total(first, 1)] == [1, 10, 2]
    with pytest.raises(RuntimeError, match=r"bad_input.*expected float32\[3\]"):
        first.infer(observation([1, 2]))
    first._ws.send("hello")
    assert "got text" in first._ws.recv()
    assert [total(first, 1), total(second, 10)] == [3, 20]
    first._ws.close()
    third = new_policy()
    with pytest.raises(RuntimeError, match="expected float32"):
        third.infer(observation([1, 2]))
    assert total(third, 5) == 5


def test_pings_are_answered_while_a_job_waits(daemon, new_policy):
    policy = new_policy()
    with concurrent.futures.ThreadPoolExecutor() as threads, holding(daemon):
        job = threads.submit(policy.infer, observation())
        eventually(lambda: metric(daemon, "schedd_jobs_waiting", workload="act"))
        assert policy._ws.ping().wait(20) and not job.done()
    assert job.result()["actions"][0, 0] == 1


def test_an_oversized_observation_closes_its_connection(openpi):
    with socket.create_connection(("127.0.0.1", openpi.port), 60) as link:
        link.sendall(
            b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: " + b"A" * 22 + b"==\r\n\r\n"
        )
        link.recv(1)
        link.sendall(b"\x82\xff" + (1 << 30).to_bytes(8) + bytes(5))
        assert link.makefile("rb").read().endswith(b"\x88\x02" + (1009).to_bytes(2))


def test_the_clients_work_on_the_versions_that_they_pin(kserve, openpi):
    script = f"""
import numpy as np, tritonclient.http as http
from openpi_client.websocket_client_policy import WebsocketClientPolicy
x = http.InferInput("x", [1, 3], "FP32").set_data_from_numpy(np.ones((1, 3), "f"))
y = http.InferenceServerClient("127.0.0.1:{kserve.port}").infer("negate", [x]).as_numpy("y")
seen = {{"images": {{"top": np.ones((4, 4, 3), "B")}}, "robot/joints": [4, 5, 6], "prompt": b"go"}}
result = WebsocketClientPolicy("localhost", {openpi.port}).infer(seen)
print(np.__version__[0], y[0, 0], result["actions"][1, 2], result["info"]["said"])
"""
    environment = os.environ | {"PYTHONPATH": str(CLIENTS)}
    printed = subprocess.check_output([sys.executable, "-Sc", script], env=environment, timeout=120)
    assert printed == b"1 -1.0 12.0 gogo\n"


def test_a_bridge_that_cannot_start_says_why(daemon, kserve):
    def problem(*arguments, listen=None, where=("--config", str(daemon.config_path))):
        listen = listen or f"127.0.0.1:{free_port()}"
        done = CliRunner().invoke(app, ["bridge", *arguments, "--listen", listen, *where])
        assert isinstance(done.exception, ScheddError)
        return str(done.exception)

    assert "loopback only" in problem("kserve", listen="0.0.0.0:8000")
    assert "HOST:PORT" in problem("kserve", listen="8000")
    assert "in use" in problem("kserve", listen=f"127.0.0.1:{kserve.port}")
    assert "did you mean 'act'" in problem("openpi", "acts")
    assert "outside program" in problem("openpi", "holder")
    nowhere = ("--url", f"unix://{daemon.config_path.parent}/none", "--node", daemon.node)
    assert "no daemon answers" in problem("kserve", where=nowhere)


def test_both_outlive_a_restart_of_the_daemon(daemon, triton, new_policy):
    """It comes last, as the fixture's daemon is gone after it."""
    policy = new_policy()
    policy.infer(observation())
    step(triton, "long", 1, start=True)
    daemon.process.terminate()
    daemon.process.wait()
    eventually(lambda: not triton.is_server_ready())
    assert triton.is_server_live()
    with fails(503, "offline"):
        triton.infer("negate", tensors(x=X))
    with pytest.raises(RuntimeError, match="offline"):
        policy.infer(observation())
    late = new_policy()

    with subprocess.Popen([sys.executable, "-m", "schedd", "serve", daemon.config_path]) as again:
        try:
            eventually(triton.is_server_ready, 120)
            assert (triton.infer("negate", tensors(x=X)).as_numpy("y") == -X).all()
            with fails(409, "state_lost"):
                step(triton, "long", 1)
            assert step(triton, "long", 4, start=True) == 4

            def served():
                with contextlib.suppress(RuntimeError):
                    return late.infer(observation())

            assert eventually(served)["actions"][0, 0] == 1
            with pytest.raises(RuntimeError, match="state_lost"):
                policy.infer(observation())
            assert policy.infer(observation())["actions"][0, 0] == 1
        finally:
            again.terminate()
