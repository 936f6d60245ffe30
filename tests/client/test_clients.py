"""A client gets its own answer and its own state, whatever befalls it or its neighbours."""

import asyncio
import contextlib
import io
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from paho.mqtt import publish
from PIL import Image

from schedd.client import BlockingClient, Client, JobFailed, JobRefused, Unavailable, session
from schedd.protocol.status import Status, WorkloadStatus
from schedd.transport import mqtt_session
from schedd.trials.soak.models import SHAPE, STATE, write_model, write_sum
from tests.support import (
    Wire,
    child_running,
    connect,
    eventually,
    external,
    metric,
    raw_client,
    serving,
    until,
)

WIDE, HUGE = (1, 4096), (1, 300_000)  # the codec process encodes one; a thread copies the other
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def daemon(mosquitto, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def total(name, shape, **settings):
        path = write_sum(folder / f"{name}.onnx", shape)
        return {"model": path, "state": STATE, "max_states": 8, **settings}

    workloads = {
        "double": {"model": write_model(folder / "double.onnx", 2), "group": "rest"},
        "sum": total("sum", SHAPE),
        "wide": total("wide", WIDE, group="rest"),
        "huge": total("huge", HUGE, group="rest"),
        "holder": external(50_000, 1e8, rate_hz=1e-6, sources=30),
    }
    with serving(mosquitto, workloads) as daemon:
        yield daemon


@pytest.fixture(params=["mqtt", "socket"])
def url(request, daemon):
    return daemon.url if request.param == "mqtt" else "unix://"


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def client(daemon, url, name):
    with BlockingClient(url, node=daemon.node, name=name) as client:
        client.wait_ready()
        yield client


def full(value, shape=SHAPE):
    return np.full(shape, value, np.uint8)


def value(result):
    (only,) = np.unique(result["y"])
    return int(only)


def files_of(daemon, name):
    return set(Path("/dev/shm").glob(f"schedd.{daemon.node}.{name}.*"))


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize(("workload", "shape"), [("sum", SHAPE), ("huge", HUGE)])
async def test_an_undeliverable_step_leaves_the_state(daemon, url, name, workload, shape, reset):
    async with connect(daemon, name, url) as client:
        await client.infer(workload, x=full(1, shape))
        frame = client.shared_array(shape, "uint8")
        frame[:], inputs = 10, files_of(daemon, name)
        async with client.hold("holder"):
            doomed = asyncio.create_task(client.infer(workload, x=frame, reset=reset))
            behind = asyncio.create_task(client.infer(workload, x=full(100, shape)))
            await until(lambda: metric(daemon, "schedd_jobs_waiting", workload=workload) == 2)
            for path in files_of(daemon, name) - inputs:
                path.unlink()
        with pytest.raises(JobFailed, match="undeliverable"):
            await doomed
        assert (value(await behind), (await behind).timing.step) == (101, 2)


async def test_a_step_whose_json_is_never_made_leaves_the_state(daemon, url, name):
    def step(n, encoding):
        return asyncio.create_task(client.infer("wide", x=full(n, WIDE), encoding=encoding))

    async with connect(daemon, name, url) as client:
        await step(1, "json")
        codec = child_running(daemon, "schedd.daemon.frontend.codec.process")
        async with client.hold("holder"):
            doomed, behind = step(10, "json"), step(100, "tensors")
            await until(lambda: metric(daemon, "schedd_jobs_waiting", workload="wide") == 2)
            codec.suspend()
        await until(lambda: not metric(daemon, "schedd_jobs_waiting", workload="wide"))
        codec.kill()
        with pytest.raises(JobFailed, match="undeliverable"):
            await doomed
        assert value(await behind) == 101


def test_two_live_clients_of_one_name_keep_their_states_apart(daemon, url, name, client):
    assert value(client.infer("sum", x=full(1))) == 1
    with BlockingClient(url, node=daemon.node, name=name) as twin:
        if url == "unix://":
            twins, own = 100, 1
            assert value(twin.infer("sum", x=full(100))) == twins
        else:  # through a broker it looks like a restart
            twins, own = 101, 0
            assert value(twin.infer("sum", x=full(100))) == twins
            with pytest.raises(JobRefused, match=r"state_lost.*same name"):
                client.infer("sum", x=full(1))
        for count in (1, 2):
            assert value(client.infer("sum", x=full(1))) == own + count
            assert value(twin.infer("sum", x=full(100))) == twins + 100 * count


async def test_a_program_that_restarts_takes_its_state_over(daemon, url, name):
    async with raw_client(daemon, name) as raw:
        await raw.ask("sum", "json", {"inputs": {"x": full(1).tolist()}})
    for expected in (2, 3):
        async with connect(daemon, name, url) as client:
            assert value(await client.infer("sum", x=full(1))) == expected


@pytest.mark.parametrize("stalled", ["worker", "daemon"])
@pytest.mark.parametrize("ending", [Unavailable, KeyboardInterrupt])
def test_a_step_that_was_given_up_never_counts_the_next_frame(daemon, client, stalled, ending):
    frame = client.shared_array(SHAPE, "uint8")
    frame[:] = 1
    client.infer("sum", x=frame)
    with stopped(
        client.status.workloads["sum"].worker_pid if stalled == "worker" else client.status.pid
    ):
        frame[:] = 10
        with pytest.raises(ending):
            if ending is KeyboardInterrupt:
                main = threading.main_thread().ident
                threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
            client.infer("sum", x=frame, timeout_s=0.2 if ending is Unavailable else 60)
        frame[:] = 100
    result = client.infer("sum", x=frame)
    assert (value(result), result.timing.step) == (101, 2)


@pytest.mark.parametrize("encoding", ["shm", "tensors"])
async def test_a_cancelled_call_leaves_the_queue(daemon, url, name, encoding):
    async with connect(daemon, name, url) as client:
        async with client.hold("holder"):
            call = asyncio.create_task(client.infer("sum", x=full(10), encoding=encoding))
            await until(lambda: metric(daemon, "schedd_jobs_waiting", workload="sum"))
            call.cancel()
            await until(lambda: not metric(daemon, "schedd_jobs_waiting", workload="sum"))
        assert value(await client.infer("sum", x=full(1))) == 1


def test_a_running_step_that_is_cancelled_does_not_count(daemon):
    def job(n):
        return {"inputs": {"x": full(n).tolist()}}

    with Wire(daemon) as wire:
        with stopped(json.loads(wire.receive()[1])["workloads"]["sum"]["worker_pid"]):
            wire.send("sum", "json", job(10), job="first")
            assert wire.ask("sum", "cancel", b"", job="first")["reason"] == "cancelled"
        assert value(wire.ask("sum", "json", job(1))["outputs"]) == 1


def in_children(work, count=3):
    children = [FORK.Process(target=work, args=(number,)) for number in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
        child.kill()
    assert [child.exitcode for child in children] == [0] * count


def test_forked_children_get_their_own_answers_and_leave_the_parent_alone(daemon, name, client):
    def work(number):
        with contextlib.ExitStack() as stack:
            stack.push(client)  # as when a child of os.fork leaves the block
            with pytest.raises(JobRefused, match="state_lost"):
                client.infer("sum", x=full(1))
            for n in range(number * 30, number * 30 + 30):
                encoding = ("shm", "tensors", "json")[n % 3]
                assert value(client.infer("double", x=full(n), encoding=encoding)) == 2 * n
                assert value(client.infer("sum", x=full(2))) == 2 * (n % 30 + 1)
            assert value(client.infer("double", x=frame)) == 2

    frame = client.shared_array(SHAPE, "uint8")
    frame[:] = 1
    client.infer("sum", x=frame)
    before = files_of(daemon, name)
    in_children(work)
    assert files_of(daemon, name) == before
    assert value(client.infer("sum", x=frame)) == 2


async def test_an_asyncio_client_works_on_each_loop_of_a_forked_child(daemon, url, name):
    def work(number):
        for count in (1, 2):
            result = asyncio.run(
                client.infer("sum", x=full(number), reset=count == 1, encoding="shm")
            )
            assert value(result) == number * count

    async with connect(daemon, name, url) as client:
        await client.infer("sum", x=full(7), encoding="shm")
        in_children(work)
        assert value(await client.infer("sum", x=full(7), encoding="shm")) == 14


def test_a_forked_child_does_not_keep_its_dead_parents_hold(daemon):
    program = f"""
import os, sys
from schedd.client import BlockingClient
with BlockingClient("unix://", node="{daemon.node}") as client, client.hold("holder"):
    if os.fork():
        os.kill(os.getpid(), 9)
    sys.stdin.read()
    os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as parent:
        assert parent.wait(60) == -signal.SIGKILL
        with BlockingClient("unix://", node=daemon.node) as client:
            assert value(client.infer("double", x=full(1), timeout_s=20)) == 2


def test_a_blocking_call_ignores_another_jobs_reply(daemon):
    with BlockingClient("unix://", node=daemon.node) as client, Wire(daemon) as other:
        client.infer("double", x=full(1))
        (connection,) = client._pool.idle
        connection._socket.sendall(
            other.frame("double", "json", {"inputs": {"x": full(50).tolist()}})
        )
        assert value(client.infer("double", x=full(2))) == 4


def test_a_client_outlives_the_removal_of_its_segments(daemon, name, client):
    held = client.shared_array((2, *SHAPE), "uint8")
    for n in (1, 2, 3):
        new = client.shared_array(SHAPE, "uint8")
        held[1], new[:] = n, 10 * n
        assert [value(client.infer("double", x=x)) for x in (held[1], new)] == [2 * n, 20 * n]
        for path in files_of(daemon, name):
            path.unlink()


async def test_calls_in_flight_together_outlive_the_removal_of_segments(daemon, url, name):
    async with connect(daemon, name, url) as client:
        frames = client.shared_array((3, *SHAPE), "uint8")
        frames[0], frames[1], frames[2] = 1, 2, 3
        for workload, expected in [("double", [2, 4, 6]), ("sum", [1, 3, 6])]:
            await asyncio.gather(*(client.infer("double", x=x, encoding="shm") for x in frames))
            for path in files_of(daemon, name):
                path.unlink()
            calls = (client.infer(workload, x=x, encoding="shm") for x in frames)
            assert list(map(value, await asyncio.gather(*calls))) == expected
        with pytest.raises(JobRefused, match="bad_input"):
            await client.infer("double", x=frames)


@pytest.mark.parametrize("deadline_ms", [0, -5, -np.inf])
def test_a_spent_deadline_is_too_late(client, deadline_ms):
    Image.fromarray(full(1)[0]).save(png := io.BytesIO(), "PNG")
    for encoding in ("json", "tensors", "shm"):
        with pytest.raises(JobRefused, match="too_late"):
            client.infer("double", x=full(1), encoding=encoding, deadline_ms=deadline_ms)
    with pytest.raises(JobRefused, match="too_late"):
        client.infer("wide", x=full(1, WIDE), encoding="json", deadline_ms=deadline_ms)
    with pytest.raises(JobRefused, match="too_late"):
        client.infer_image("double", png.getvalue(), deadline_ms=deadline_ms)
    with (
        pytest.raises(JobRefused, match="too_late"),
        client.hold("holder", deadline_ms=deadline_ms),
    ):
        pass


def test_a_job_that_was_profiled_on_an_idle_gpu_is_still_polled_for():
    served = {
        name: WorkloadStatus(kind="model", class_="critical", ready=True, run_ms=run_ms)
        for name, run_ms in {"short": 2.05, "long": 30}.items()
    }
    polls = session._poll_times(Status("ready", "NVIDIA H200", workloads=served))
    assert polls == {"short": pytest.approx(0.00355)}


async def test_a_client_polls_for_a_short_job_only_on_the_same_machine(daemon, url, monkeypatch):
    monkeypatch.setattr(session, "_poll_times", lambda _: {"double": 60})  # as on a GPU
    async with connect(daemon, url=url) as client:
        job = asyncio.create_task(client.infer("double", x=full(1)))
        while not job.done():
            assert not any(inbox.waiter for inbox in client._session.inboxes.values())
            await asyncio.sleep(0)
        assert value(await job) == 2
    assert not Client("mqtt://broker.invalid")._session.transport.is_local  # it never connects


@pytest.mark.parametrize("unread", [0, 20])
@pytest.mark.parametrize("hung_up", [False, True])
async def test_a_job_is_not_lost_after_the_loop_was_blocked_for_long(
    daemon, mosquitto, monkeypatch, hung_up, unread
):
    monkeypatch.setattr(mqtt_session, "KEEPALIVE_S", 3)
    async with connect(daemon) as client:
        stale = (f"schedd/{daemon.node}/results/double/{client.name}/old/json", b"{}")
        if unread:  # the end of the connection lies behind these
            publish.multiple([stale] * unread, "127.0.0.1", mosquitto.port)
        time.sleep(0.8)
        if hung_up:  # so the broker hangs up, as it does when it hears no ping
            client._session.transport._connection.socket.shutdown(socket.SHUT_WR)
        time.sleep(0.8)
        assert value(await client.infer("double", x=full(1))) == 2


def test_a_blocking_call_that_fails_gives_its_room_back(daemon, url):
    with BlockingClient(url, node=daemon.node, window=1, timeout_s=20) as client:
        with pytest.raises(JobRefused, match="bad_input"):  # before it is sent
            client.infer("double", x="text")
        with pytest.raises(JobRefused, match="unknown_workload"):
            client.infer("absent", x=full(1))
        with client.hold("holder"), pytest.raises(Unavailable, match="nothing came in"):
            client.infer("double", x=full(1), timeout_s=0.1)
        assert value(client.infer("double", x=full(2))) == 4
