"""Right answers and clear refusals, through the real daemon and both brokers."""

import asyncio
import gc
import json
import os
from pathlib import Path

import aiomqtt
import numpy as np
import pytest
import safetensors.numpy

from schedd.client import BlockingClient, JobFailed, JobRefused
from tests import models
from tests.support import (
    Wire,
    assert_same,
    connect,
    critical,
    get,
    metric,
    model,
    random,
    raw_client,
    samples,
    serving,
    until,
)

ENCODINGS = ["json", "tensors", "shm"]
IMAGE = (1, 128, 128, 3)  # as JSON, both it and its features go through the helper process


@pytest.fixture(scope="module", params=["mosquitto", "embedded"])
def daemon(request):
    broker = request.getfixturevalue("mosquitto") if request.param == "mosquitto" else None
    workloads = {
        "vision": model("vision", IMAGE, "uint8", "image", **critical(60_000)),
        "mlp": model("mlp", group="small"),
        "divide": model("divide", (3,), group="small"),
        "moody": model("moody", (2,), group="small"),
    }
    with serving(broker, workloads) as daemon:
        yield daemon


@pytest.fixture(params=["mqtt", "socket"])
def url(request, daemon):
    return daemon.url if request.param == "mqtt" else "unix://"


def image(seed):
    return np.random.default_rng(seed).integers(0, 256, IMAGE, np.uint8)


def segments_of(client):
    return list(Path("/dev/shm").glob(f"schedd.{client.node}.{client.name}.*"))


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_concurrent_jobs_each_get_their_own_answer(daemon, url, encoding):
    jobs = [("vision", {"image": image(n)}) for n in range(6)]
    jobs += [("mlp", {"x": random((1, 8), n)}) for n in range(20)]
    async with connect(daemon, url=url) as client:
        results = await asyncio.gather(*(client.infer(*job, encoding=encoding) for job in jobs))
    for (workload, inputs), result in zip(jobs, results, strict=True):
        assert_same(result, models.run_directly(getattr(models, workload)(), **inputs))
        assert 0 < result.timing.run_ms <= result.timing.total_ms
    assert segments_of(client) == []


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_an_array_that_is_not_contiguous_keeps_its_values(daemon, encoding):
    flipped = image(0).transpose(0, 2, 1, 3)[..., ::-1]
    async with connect(daemon) as client:
        result = await client.infer("vision", image=flipped, encoding=encoding)
    assert_same(result, models.run_directly(models.vision(), image=flipped.copy()))


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_named_tuples_bfloat16_and_non_finite_values_survive(daemon, encoding):
    async with connect(daemon) as client:
        result = await client.infer("divide", x=np.float32([-2.5, 0, 0]), encoding=encoding)
    expected = {"quotient": np.float32([-np.inf, np.nan, 0]), "rounded": np.float32([-2.5, 0, 0])}
    assert_same(result, expected)


async def test_a_shared_frame_never_crosses_the_broker(daemon):
    async with connect(daemon) as client, raw_client(daemon) as spy:
        await spy.mqtt.subscribe(f"schedd/{daemon.node}/+/vision/{client.name}/#")
        ring = client.shared_array((2, *IMAGE), "uint8")
        ring[1] = image(3)
        result = await client.infer("vision", image=ring[1])
        assert [len((await spy.receive()).payload) < 600 for _ in range(2)] == [True, True]
        assert_same(result, models.run_directly(models.vision(), image=image(3)))
        before = len(segments_of(client))
        del ring
        gc.collect()
        assert len(segments_of(client)) == before - 1


def test_blocking_client(daemon, url):
    x = random((1, 8))
    with BlockingClient(url, node=daemon.node, qos=1) as client:
        assert client.status.state == "ready"  # so the first job's deadline is all its own
        assert_same(client.infer("mlp", x=x), models.run_directly(models.mlp(), x=x))
        with pytest.raises(JobRefused, match=r"expected float32\[1, 8\], got float64\[1, 8\]"):
            client.infer("mlp", x=x.astype(float))


async def test_a_plain_mqtt_client_gets_the_documented_reply(daemon):
    async with raw_client(daemon) as raw:
        reply = await raw.ask("moody", "json", {"inputs": {"x": [1, 2.5]}, "deadline_ms": 5000})
    assert list(reply.pop("timing")) == ["queue_ms", "run_ms", "paused_ms", "total_ms"]
    assert reply == {
        "status": "ok",
        "outputs": {"output": [2.0, 5.0]},
        "dtypes": {"output": "float32"},
    }


def handle(**changes):
    tensor = {"segment": "none", "dtype": "float32", "shape": [1, 8], **changes}
    return {"inputs": {"x": tensor}, "outputs": {"segment": tensor["segment"]}}


BAD = [
    ("mpl", "json", {}, "unknown_workload", ["vision, mlp", "got 'mpl'"]),
    ("mlp", "xml", b"", "bad_input", ["json or tensors or shm", "'xml'"]),
    ("mlp", "json", b"{", "bad_input", ["expected JSON", "1 bytes"]),
    ("mlp", "json", b"[" * 100_000, "bad_input", ["expected JSON"]),
    ("mlp", "json", {"inputs": {"y": 1}}, "bad_input", ["x: float32[1, 8]", "got y"]),
    ("mlp", "json", {"inputs": {"x": [1]}}, "bad_input", ["float32[1, 8]", "shape [1]"]),
    ("mlp", "json", {"inputs": {"x": [0] * 50_000}}, "bad_input", ["shape [50000]"]),
    ("mlp", "json", {"inputs": {}, "deadline": 1}, "bad_input", ["unknown field `deadline`"]),
    ("mlp", "tensors", b"\x89PNG", "bad_input", ["safetensors", "4 bytes"]),
    (
        "mlp",
        "tensors",
        safetensors.numpy.save({"x": np.zeros((1, 8), np.int8)}),
        "bad_input",
        ["expected float32[1, 8], got int8[1, 8]"],
    ),
    ("mlp", "shm", handle(), "bad_input", ["/dev/shm/schedd.", "No such file"]),
    ("mlp", "shm", handle(segment="../x"), "bad_input", ["letters, digits", "'../x'"]),
]


async def test_bad_input_is_explained_and_disturbs_no_other_job(daemon):
    async with connect(daemon) as client, raw_client(daemon) as raw:
        for seed, (workload, encoding, payload, reason, phrases) in enumerate(BAD):
            x = random((1, 8), seed)
            reply, result = await asyncio.gather(
                raw.ask(workload, encoding, payload), client.infer("mlp", x=x)
            )
            assert (reply["status"], reply["reason"]) == ("refused", reason)
            for phrase in phrases:
                assert phrase in reply["detail"]
            assert_same(result, models.run_directly(models.mlp(), x=x))
    assert "Traceback" not in daemon.log


async def test_a_model_that_raises_fails_only_that_job(daemon):
    async with connect(daemon) as client:
        with pytest.raises(JobFailed, match=r"model_error.*ValueError: asked to fail"):
            await client.infer("moody", x=np.float32([-1, 0]))
        assert (await client.infer("moody", x=np.float32([1, 2])))["output"].tolist() == [2, 4]


async def test_a_job_delivered_again_runs_once(daemon):
    before = metric(daemon, "schedd_messages_ignored_total", reason="duplicate")
    payload = {"inputs": {"x": [100, 0]}}
    async with raw_client(daemon) as raw:
        await raw.send("moody", "json", payload, job="same")
        assert (await raw.ask("moody", "json", payload, job="same"))["status"] == "ok"
        await raw.send("moody", "json", payload, job="same")
        await raw.ask("moody", "json", payload, job="other")  # the next reply is this one's
    assert metric(daemon, "schedd_messages_ignored_total", reason="duplicate") == before + 2


async def test_a_mended_request_may_keep_its_id(daemon):
    async with raw_client(daemon) as raw:
        assert (await raw.ask("moody", "json", b"{", job="1"))["status"] == "refused"
        assert (await raw.ask("moody", "json", {"inputs": {"x": [1, 1]}}, job="1"))[
            "status"
        ] == "ok"


async def test_another_machines_clock_is_not_used(daemon):
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    job = {"inputs": {"x": [1, 1]}, "deadline_ms": 5000, "sent_ns": 1}
    async with raw_client(daemon) as raw:
        assert (await raw.ask("moody", "json", {**job, "boot_id": "other"}))["status"] == "ok"
        assert (await raw.ask("moody", "json", {**job, "boot_id": boot_id}))["reason"] == "too_late"


def test_a_segment_that_is_a_link_is_not_followed(daemon, tmp_path):
    (tmp_path / "private").write_bytes(bytes(64))
    with Wire(daemon) as wire:
        link = Path(f"/dev/shm/schedd.{daemon.node}.{wire.name}.none")
        link.symlink_to(tmp_path / "private")
        try:
            assert "it is a link" in wire.ask("mlp", "shm", handle())["detail"]
        finally:
            link.unlink()
    assert (tmp_path / "private").read_bytes() == bytes(64)


async def test_status_is_retained_and_lists_the_signatures(daemon):
    async with raw_client(daemon) as raw:
        await raw.mqtt.subscribe(f"schedd/{daemon.node}/status")
        message = await raw.receive()
    status = json.loads(message.payload)
    assert (message.retain, status["state"]) == (True, "ready")
    vision, mlp = status["workloads"]["vision"], status["workloads"]["mlp"]
    assert vision["inputs"] == {"image": {"dtype": "uint8", "shape": list(IMAGE)}}
    assert list(vision["outputs"]) == ["scores", "features", "best"]
    assert mlp["worker_pid"] == status["workloads"]["moody"]["worker_pid"] != vision["worker_pid"]
    assert os.sched_getscheduler(vision["worker_pid"]) == os.SCHED_OTHER


async def test_metrics_count_outcomes_and_resolve_latency(daemon):
    def count(status):
        return metric(daemon, "schedd_jobs_total", workload="divide", status=status)

    ok, refused = count("ok"), count("refused")
    misses = metric(daemon, "schedd_deadline_misses_total", workload="divide")
    async with connect(daemon) as client:
        await client.infer("divide", x=random(3))
        for workload, options in [("divide", {"deadline_ms": 0.001}), ("my-secret", {})]:
            with pytest.raises(JobRefused):
                await client.infer(workload, x=random(3), **options)
    await until(lambda: (count("ok"), count("refused")) == (ok + 1, refused + 1))
    assert metric(daemon, "schedd_deadline_misses_total", workload="divide") == misses + 1
    for stage in ("queue", "run", "latency"):
        name = f"schedd_job_{stage}_seconds"
        assert metric(daemon, f"{name}_count", workload="divide") == ok + 1
        bounds = {s.labels["le"] for s in samples(daemon) if s.name == f"{name}_bucket"}
        assert {"0.0001", "10.0"} <= bounds
    assert "my-secret" not in get(daemon, "/metrics")[1]
    assert [get(daemon, path)[0] for path in ("/healthz", "/readyz", "/")] == [200, 200, 404]


@pytest.mark.parametrize("qos", [0, 1, 2])
async def test_mqtt_5_clients_get_a_reply_at_their_qos(daemon, mosquitto, qos):
    if daemon.url != mosquitto.url:
        pytest.skip("the embedded broker speaks MQTT 3.1.1")
    async with raw_client(daemon, protocol=aiomqtt.ProtocolVersion.V5) as raw:
        await raw.send("moody", "json", {"inputs": {"x": [1, 1]}}, qos=qos)
        assert (await raw.receive()).qos == qos
