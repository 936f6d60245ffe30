"""Armed workers: jobs start and end with the daemon off their path, and every guarantee holds."""

import asyncio
import contextlib
import json
import os
import socket
import struct
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

from schedd.client import BlockingClient, JobExpired, JobFailed, JobRefused, Unavailable
from schedd.client.connections import BlockingConnection
from schedd.protocol import doorbell as protocol
from tests import models
from tests.daemon.test_recurrent import observations, recurrent
from tests.images import saved, scene
from tests.programs import frozen
from tests.support import (
    Wire,
    assert_same,
    connect,
    critical,
    eventually,
    external,
    get,
    metric,
    model,
    random,
    serving,
    wire_model,
)

FREELY = {"burst": 2000, "sources": 12, "profile": {"run_ms": 0.001}}
PICTURE = (1, 160, 160, 3)  # large enough to be left in place
X = random((1, 8))


def urgent(deadline_ms=300_000, **settings):
    return critical(deadline_ms, **FREELY | settings)


def workloads():
    together = {"group": "all"}
    return {
        "mlp": model("mlp", **urgent(), **together),
        "vision": model("vision", PICTURE, "uint8", "image", **urgent(), **together),
        "policy": recurrent(**urgent(), **together),
        "framed": model("vision", (1, 32, 32, 3), "uint8", "image", **urgent(), **together)
        | {
            "image": {
                "resize": "letterbox",
                "frames": [{"format": each, "height": 48, "width": 64} for each in ("bgr", "jpeg")],
            }
        },
        "paced": model("mlp", **urgent(rate_hz=1e-4, burst=12), **together),
        "words": wire_model(
            "echo", {"x": ("float32", 1), "text": ("string",)}, **urgent(), **together
        ),
        "idle": model("mlp", **together),
        "moody": model("moody", (8,), **urgent()),
    }


@pytest.fixture(scope="module")
def device():
    return "cpu"


@pytest.fixture(scope="module")
def daemon(mosquitto, device):
    with serving(mosquitto, workloads(), device={"id": device}) as daemon:
        yield daemon
        assert "Traceback" not in daemon.log


@contextlib.contextmanager
def local(daemon, name=None, **options):
    name = name or uuid.uuid4().hex
    with BlockingClient("unix://", node=daemon.node, name=name, **options) as client:
        client.wait_ready(120)
        yield client


def armed_jobs(daemon, workload):
    return metric(daemon, "schedd_jobs_armed_total", workload=workload)


def settle(client, workload, **inputs):
    """The daemon answers this job itself, and has armed the worker before it refuses the next."""
    result = client.infer(workload, inputs, encoding="tensors")
    with pytest.raises(JobRefused):
        client.infer("unknown")
    return result


def prime(daemon, client, workload, **inputs):
    """Until the client's next such job is sure to be taken. Gives the last result."""
    before = armed_jobs(daemon, workload)

    def is_taken():
        client.infer(workload, inputs)
        return armed_jobs(daemon, workload) > before

    eventually(is_taken)
    return settle(client, workload, **inputs)


def outcomes(daemon, workload):
    kinds = ("ok", "refused", "expired", "failed")
    counts = {s: metric(daemon, "schedd_jobs_total", workload=workload, status=s) for s in kinds}
    return np.array(list(counts.values()))


def doorbell_of(client, workload):
    return client._client._session.ringers[workload].doorbell


# First, as a GPU takes one daemon at a time.
async def test_ranks_and_reloads_hold_for_a_workload_that_rings(mosquitto, device):
    def tables(**args):
        slow = model("heavy", (64, 256), args=args, **urgent())
        return {"slow": slow, "holder": external(4000, 50_000)}

    async def until_armed(expected):
        before = armed_jobs(daemon, "slow")
        async with asyncio.timeout(60):
            while armed_jobs(daemon, "slow") == before:
                assert_same(await client.infer("slow", x=x), expected, 1e-2)

    x = random((64, 256))
    old, new = (models.run_directly(models.heavy(rounds=n), device, x=x) for n in (20, 1))
    with serving(mosquitto, tables(rounds=20), device={"id": device}) as daemon:
        async with connect(daemon, "ringing", "unix://") as client:
            await until_armed(old)
            async with client.hold("holder"):
                job = asyncio.create_task(client.infer("slow", x=x))
                await asyncio.sleep(0.5)
                assert not job.done()
            assert (await job).timing.queue_ms > 300

            reload = asyncio.to_thread(daemon.reload, workloads=tables(rounds=1))
            reloading = asyncio.create_task(reload)
            while not reloading.done():
                got = (await client.infer("slow", x=x))["output"]
                assert any(np.allclose(got, each["output"], atol=1e-2) for each in (old, new))
                await asyncio.sleep(0.02)
            await until_armed(new)


def test_the_status_says_what_is_armed_and_why_not(daemon):
    with local(daemon) as client:
        served = client.status.workloads
    assert {name for name, each in served.items() if not each.armed} == {"words", "idle"}
    assert (served["words"].not_armed, served["idle"].not_armed) == ("it takes or gives text", None)


def test_a_job_is_answered_while_the_daemon_is_stopped_and_then_counted_once(daemon, device):
    heard = []
    with local(daemon, on_reply=heard.append) as client:
        prime(daemon, client, "mlp", x=X)
        heard.clear()
        before, armed = outcomes(daemon, "mlp"), armed_jobs(daemon, "mlp")
        with frozen(daemon.process):
            result = client.infer("mlp", x=2 * X, timeout_s=20)
        settle(client, "mlp", x=X)
    assert armed_jobs(daemon, "mlp") == armed + 1
    assert_same(result, models.run_directly(models.mlp(), device, x=2 * X))
    assert result.timing.run_ms == result.timing.total_ms > 0
    assert len(heard) == len(set(heard)) == 3
    assert (outcomes(daemon, "mlp") - before).tolist() == [2, 0, 0, 0]
    pages = map(json.loads, get(daemon, "/journal")[1].splitlines())
    journal = [entry for page in pages for entry in page["entries"]]
    steps = [step for _, step, _, job in journal if job == list(heard[0])]
    assert sorted(steps) == ["arrive", "due", "end", "ok", "start"]


def test_a_ring_that_comes_before_the_arming_is_taken_after_it(daemon):
    def is_done():
        doorbell.wake.send(b"!")  # on the CPU the worker does not poll
        return doorbell.is_done()

    with local(daemon) as client:
        prime(daemon, client, "mlp", x=X)
        doorbell = doorbell_of(client, "mlp")
        with frozen(daemon.process):
            client.infer("mlp", x=X, timeout_s=20)
            assert doorbell.ring({"x": X})  # with no job, so the daemon cannot be who runs it
            time.sleep(0.2)
            assert not is_done()
        eventually(is_done)


def test_a_client_may_do_without_doorbells(daemon):
    before = armed_jobs(daemon, "mlp")
    with local(daemon, doorbells=False) as client:
        for _ in range(5):
            client.infer("mlp", x=X)
            assert armed_jobs(daemon, "mlp") == before


async def test_a_doorbell_is_opened_between_jobs_and_never_once_the_client_has_left(daemon):
    async with connect(daemon, "lingering", "unix://") as client:
        await client.infer("mlp", x=X)
        ringer = client._session.ringers["mlp"]
        assert ringer.doorbell is None
        await asyncio.sleep(0)
        assert ringer.doorbell.is_usable
        await client.infer("vision", image=np.zeros(PICTURE, np.uint8))
    await asyncio.sleep(0)
    assert not any(each.doorbell for each in client._session.ringers.values())


@pytest.mark.parametrize(("tiny_ms", "polls"), [(1e6, True), (0, False)])
def test_a_client_polls_once_it_has_seen_a_tiny_run(daemon, monkeypatch, tiny_ms, polls):
    def wait(self, inbox, give_up, poll_s, doorbell=None):
        asked.append(poll_s)
        return really_wait(self, inbox, give_up, poll_s, doorbell)

    asked, really_wait = [], BlockingConnection.wait
    monkeypatch.setattr("schedd.client.session._poll_times", lambda _: {})  # as on the CPU
    monkeypatch.setattr("schedd.client.doorbell._TINY_RUN_MS", tiny_ms)
    with local(daemon) as client:
        prime(daemon, client, "mlp", x=X)
        with frozen(daemon.process):  # so the client must claim it
            client.infer("mlp", x=X, timeout_s=20)
        settle(client, "mlp", x=X)
        monkeypatch.setattr(BlockingConnection, "wait", wait)
        monkeypatch.setattr(doorbell_of(client, "mlp"), "is_done", lambda: False)
        client.infer("mlp", x=X)
    assert [bool(each) for each in asked] == [polls]


def test_each_of_a_ring_of_frames_is_read_in_place(daemon, device):
    rng = np.random.default_rng(0)
    with local(daemon) as client:
        frames = [*client.shared_array((3, *PICTURE), "uint8"), np.zeros(PICTURE, np.uint8)]
        for frame in frames:
            prime(daemon, client, "vision", image=frame)
        for frame in frames:
            frame[...] = rng.integers(0, 256, PICTURE) * rng.random(3)
            with frozen(daemon.process):
                result = client.infer("vision", image=frame, timeout_s=20)
            assert_same(result, settle(client, "vision", image=frame), 0)
            assert_same(result, models.run_directly(models.vision(), device, image=frame), 1e-2)


@pytest.mark.parametrize("shape", [(48, 64, 3), (1, 32, 32, 3)])
def test_a_raw_frame_or_a_tensor_is_placed_as_the_daemon_would_place_it(daemon, shape):
    image = np.random.default_rng(1).integers(0, 256, shape, np.uint8)
    with local(daemon) as client:
        expected = prime(daemon, client, "framed", image=image)
        with frozen(daemon.process):
            assert_same(client.infer("framed", image=image, timeout_s=20), expected, 0)
    assert len(expected) == 4


def test_a_declared_jpeg_is_rung_and_any_other_file_is_sent(daemon):
    first, second = (saved(scene(64, 48, seed), "JPEG", quality=90 - seed) for seed in (0, 50))
    with local(daemon) as client:
        if note := client.status.workloads["framed"].pictures["image"].note:
            pytest.skip(note)
        expected = client.infer("framed", {"image": second}, encoding="json")
        prime(daemon, client, "framed", image=first)
        with frozen(daemon.process):
            assert_same(client.infer("framed", image=second, timeout_s=20), expected, 0)
        with pytest.raises(JobRefused, match="is truncated"):
            client.infer("framed", image=first[:-400] + first[-2:])
        settle(client, "framed", image=first)
        with frozen(daemon.process):
            assert_same(client.infer_image("framed", second, timeout_s=20), expected, 0)
        assert client.infer("framed", image=saved(scene(20, 10), "JPEG"))["placement"][0, 4] == 20
        assert_same(client.infer("framed", image=second), expected, 0)


def test_steps_keep_their_order_whichever_way_each_goes(daemon, device):
    given, rng = observations(400, 3), np.random.default_rng(3)
    before = armed_jobs(daemon, "policy")
    with local(daemon) as client, local(daemon) as other, ThreadPoolExecutor(2) as pool:

        def disturb():  # on the same client, so that its steps change connections
            for obs in given[:150]:
                client.infer("mlp", x=X)
                other.infer("policy", obs=obs)

        disturbing, results = pool.submit(disturb), []
        for obs in given:
            way = rng.choice([None, None, None, "shm", "tensors", "json"])
            results.append(client.infer("policy", obs=obs, encoding=way))
            time.sleep(rng.choice([0, 0.002]))
        disturbing.result()
    assert [result.timing.step for result in results] == list(range(1, len(given) + 1))
    expected = models.run_steps(given, device)
    np.testing.assert_allclose([result["action"] for result in results], expected, atol=1e-4)
    assert armed_jobs(daemon, "policy") > before


async def test_overlapping_steps_keep_their_order_while_the_daemon_stalls(daemon, device):
    given, rng, steps = observations(300, 6), np.random.default_rng(6), []
    async with connect(daemon, "overlapping", "unix://", window=4) as client:
        for obs in given:
            steps.append(asyncio.create_task(client.infer("policy", obs=obs)))
            with frozen(daemon.process) if rng.random() < 0.2 else contextlib.nullcontext():
                await asyncio.sleep(rng.choice([0, 0.001, 0.004]))
        results = await asyncio.gather(*steps)
    assert [result.timing.step for result in results] == list(range(1, len(given) + 1))
    expected = models.run_steps(given, device)
    np.testing.assert_allclose([result["action"] for result in results], expected, atol=1e-4)


def test_a_step_that_was_claimed_counts_although_its_client_left_at_once(daemon, device):
    usual, odd = observations(2, 4)
    with contextlib.ExitStack() as late, local(daemon, "restarting") as client:
        steps = prime(daemon, client, "policy", obs=usual).timing.step
        late.enter_context(frozen(daemon.process))
        client.infer("policy", obs=odd, timeout_s=20)
    with local(daemon, "restarting") as client:
        result = client.infer("policy", obs=usual)
    assert result.timing.step == steps + 2
    expected = models.run_steps([usual] * steps + [odd, usual], device)[-1]
    np.testing.assert_allclose(result["action"], expected, atol=1e-4)


def test_a_client_that_rings_gets_no_more_than_its_rate(daemon):
    with local(daemon) as client:
        for _ in range(12):
            client.infer("paced", x=X)
            armed = armed_jobs(daemon, "paced")
        assert armed
        for _ in range(3):
            with pytest.raises(JobRefused, match="over_rate"):
                client.infer("paced", x=X)


def test_a_result_in_time_is_ok_although_the_daemon_learns_of_it_late(daemon):
    with local(daemon) as client:
        prime(daemon, client, "mlp", x=X)
        before = outcomes(daemon, "mlp")
        with frozen(daemon.process):
            client.infer("mlp", x=X, deadline_ms=700)
            time.sleep(0.7)
        eventually(lambda: (outcomes(daemon, "mlp") - before).any())
    assert (outcomes(daemon, "mlp") - before).tolist() == [1, 0, 0, 0]


def test_a_late_or_failed_job_has_that_one_outcome(daemon):
    def order(value):
        return np.full(8, value, np.float32)

    with local(daemon) as client:
        prime(daemon, client, "moody", x=order(1))
        before = outcomes(daemon, "moody")
        with pytest.raises(JobExpired):
            client.infer("moody", x=order(400), deadline_ms=200)
        for value in (2, 3):
            assert client.infer("moody", x=order(value))["output"][0] == 2 * value
        settle(client, "moody", x=order(1))
        with pytest.raises(JobFailed, match="asked to fail"):
            client.infer("moody", x=order(-1))
        eventually(lambda: (outcomes(daemon, "moody") - before).tolist() == [3, 0, 1, 1])
        with pytest.raises(Unavailable):
            client.infer("moody", x=order(300), timeout_s=0.05)
        assert client.infer("moody", x=order(4))["output"][0] == 8


def test_a_client_that_scribbles_or_hangs_harms_only_itself(daemon, device):
    rng, expected = np.random.default_rng(5), models.run_directly(models.mlp(), device, x=X)
    with local(daemon) as good, local(daemon) as hanging, local(daemon) as scribbling:
        for each in (good, scribbling, hanging):
            prime(daemon, each, "mlp", x=X)
        hung = doorbell_of(hanging, "mlp")
        hung.ring({"x": X})  # and it sends no job
        eventually(hung.is_done)
        scribbled = doorbell_of(scribbling, "mlp")
        words = np.frombuffer(scribbled._words, np.uint64)
        for _ in range(100):
            words[:] = rng.integers(0, 2**64, words.size, np.uint64)
            words[protocol.BELL] -= words[protocol.BELL] % np.uint64(protocol.KEYS)
            with contextlib.suppress(OSError):
                scribbled.wake.send(b"!" * 100, socket.MSG_DONTWAIT)
            assert_same(good.infer("mlp", x=X), expected)
        prime(daemon, good, "mlp", x=X)
        with frozen(daemon.process):
            assert_same(good.infer("mlp", x=X, timeout_s=20), expected)


def test_a_page_that_could_shrink_is_not_taken_and_a_bad_ring_is_named(daemon):
    with local(daemon) as client:
        served = client.status.workloads["mlp"]
    page = os.memfd_create("page")
    os.ftruncate(page, protocol.lay_out(served.inputs, served.outputs)[-1])
    hello = msgspec.json.encode(protocol.Hello("a", served.inputs, served.outputs))
    ours, theirs = socket.socketpair()
    with Wire(daemon) as wire, ours, os.fdopen(page):
        topic = protocol.doorbell_topic(daemon.node, "mlp", wire.name).encode()
        frame = struct.pack("<II", len(topic), len(hello)) + topic + hello
        with theirs:
            socket.send_fds(wire.socket, [frame], [page, theirs.fileno()])
        ours.settimeout(30)
        assert ours.recv(1) == b""
    with Wire(daemon) as wire:
        job = {"inputs": {"x": X.tolist()}}
        assert wire.ask("mlp", "json?ring=a.1.0.0.1.0", job)["status"] == "ok"
        assert "five numbers" in wire.ask("mlp", "json?ring=a.1", job)["detail"]


def test_doorbells_outlive_a_lost_worker_and_leave_nothing_open(daemon):
    def pages(worker):
        maps = (Path(f"/proc/{pid}/maps").read_text() for pid in (daemon.process.pid, worker))
        return [each.count("schedd-doorbell") for each in maps]

    ones = np.ones(8, np.float32)
    with local(daemon) as client:
        prime(daemon, client, "moody", x=ones)
        with pytest.raises(JobFailed, match="worker_lost"):
            client.infer("moody", x=-2 * ones)
        client.wait_for(lambda status: not status.workloads["moody"].ready)
        worker = client.wait_ready(120).workloads["moody"].worker_pid
        prime(daemon, client, "moody", x=ones)
        assert all(pages(worker))
    eventually(lambda: pages(worker) == [0, 0])
