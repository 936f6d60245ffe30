"""The local socket, and the segments that jobs name."""

import asyncio
import grp
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from schedd.client import BlockingClient, Client, Unavailable
from schedd.trials.daemon import trial_daemon
from tests.support import (
    Mosquitto,
    Wire,
    connect,
    default_socket,
    eventually,
    external,
    failed_start,
    model,
    serving,
    settings_for,
    until,
)

GROUP = "daemon"
HOLDER = {"holder": external(50_000)}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to act as other users")


@pytest.fixture(scope="module")
def daemon(mosquitto):
    shared = {"socket": {"group": GROUP}} if os.geteuid() == 0 else {}
    with serving(mosquitto, {"moody": model("moody", (2,)), **HOLDER}, **shared) as daemon:
        yield daemon


@pytest.fixture
def segment(daemon):
    path = Path(f"/dev/shm/schedd.{daemon.node}.own.x")
    path.write_bytes(np.float32([1, 2]).tobytes())
    yield path
    path.unlink()


def ask_shared(wire, segment):
    handle = {"segment": "x", "dtype": "float32", "shape": [2]}
    reply = wire.ask("moody", "shm", {"inputs": {"x": handle}, "outputs": {"segment": "x"}})
    return np.fromfile(segment, np.float32).tolist() if reply["status"] == "ok" else reply["detail"]


def run_as(uid, groups, program):
    """It imports what it needs first, as the interpreter's files may be closed to that user."""
    start = (
        "import os, numpy as np, concurrent.futures.thread; from schedd.client import *\n"
        f"os.setgroups({groups}); os.setgid({uid}); os.setuid({uid})\n"
    )
    command = [sys.executable, "-c", start + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_status_comes_first_and_a_frame_may_come_in_pieces(daemon):
    with Wire(daemon) as wire:
        topic, payload = wire.receive()
        status = json.loads(payload)
        assert (topic, status["pid"]) == (f"schedd/{daemon.node}/status", daemon.process.pid)
        assert status["socket"] == f"unix://{default_socket(daemon.node)}"
        for byte in wire.frame("moody", "json", {"inputs": {"x": [1, 2]}}):
            wire.socket.send(bytes([byte]))
        assert json.loads(wire.result()[1])["outputs"] == {"output": [2, 4]}


def test_what_is_not_a_frame_closes_only_its_connection(daemon):
    with Wire(daemon) as wire, Wire(daemon) as lost:
        lost.receive()
        lost.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert lost.socket.recv(1) == b""
        assert wire.ask("moody", "json", {"inputs": {"x": [1, 2]}})["status"] == "ok"


def test_threads_of_a_blocking_client_each_get_their_own_answer(daemon):
    def double(n):
        encoding = ("shm", "tensors", "json")[n % 3]
        return client.infer("moody", x=np.float32([1, n]), encoding=encoding)["output"][1]

    with BlockingClient("unix://", node=daemon.node, window=4) as client:
        assert client.peer_pid == daemon.process.pid
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(double, range(200))) == list(range(0, 400, 2))
        with pytest.raises(Unavailable, match=r"nothing came in 0\.05 s"):
            client.infer("moody", x=np.float32([500, 7]), timeout_s=0.05, encoding="shm")
        assert double(3) == 6  # and not the late answer


async def test_closing_the_socket_ends_its_hold(daemon):
    with Wire(daemon) as wire:
        assert wire.ask("holder", "hold", b"")["hold_ms"] == 50_000
    async with connect(daemon, url="unix://") as client:
        await client.infer("moody", x=np.float32([1, 2]), timeout_s=20)


def test_a_segment_that_is_replaced_or_cut_is_never_read_stale(daemon, segment):
    with Wire(daemon, "own") as wire:
        assert ask_shared(wire, segment) == [2, 4]
        aside = segment.rename(f"{segment}-aside")
        segment.write_bytes(np.float32([3, 5]).tobytes())
        assert ask_shared(wire, segment) == [6, 10]
        aside.replace(segment)
        assert ask_shared(wire, segment) == [4, 8]
        os.truncate(segment, 4)
        assert "expected 8 bytes" in ask_shared(wire, segment)


@as_root
def test_a_job_cannot_name_another_users_segment(daemon, segment):
    os.chown(segment, 61_001, -1)
    with Wire(daemon, "own") as wire:
        assert "belong to the sender" in ask_shared(wire, segment)


@as_root
def test_the_socket_and_segments_are_for_the_group_and_no_one_else(daemon):
    gid = grp.getgrnam(GROUP).gr_gid
    program = f"""
with BlockingClient("unix://{default_socket(daemon.node)}", node="{daemon.node}", name="guest",
                    timeout_s=2) as client:
    x = client.shared_array((2,), "float32")
    x[:] = 1, 2
    print(client.infer("moody", x=x, timeout_s=30 if client.status else 1)["output"].tolist())
    for name in os.listdir("/dev/shm"):
        if name.startswith("schedd.{daemon.node}.guest."):
            info = os.stat("/dev/shm/" + name)
            print(oct(info.st_mode & 0o777), info.st_gid)
"""
    assert run_as(61_001, [gid], program).stdout == "[2.0, 4.0]\n" + f"0o660 {gid}\n" * 2
    assert "Permission denied, so join its group" in run_as(61_002, [], program).stderr


def test_a_dead_clients_segments_go_and_a_live_ones_stay(daemon, segment):
    program = f"""
import os
from schedd.client import Client
frame = Client(node="{daemon.node}", name="dead").shared_array((1000,), "uint8")
print(*os.listdir("/dev/shm"), flush=True)
os.kill(os.getpid(), 9)
"""
    with BlockingClient("unix://", node=daemon.node) as live:
        x = live.shared_array((2,), "float32")
        made = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert f"schedd.{daemon.node}.dead." in made.stdout
        eventually(lambda: not list(Path("/dev/shm").glob(f"schedd.{daemon.node}.dead.*")))
        x[:] = 1, 2
        assert live.infer("moody", x=x)["output"].tolist() == [2, 4]
    assert segment.exists()  # its maker never promised to lock it


def test_a_live_daemons_socket_is_not_taken(daemon, mosquitto):
    assert "another daemon is serving there" in failed_start(mosquitto, HOLDER, node=daemon.node)
    with Wire(daemon) as wire:
        assert json.loads(wire.receive()[1])["pid"] == daemon.process.pid


async def test_it_serves_without_a_broker_and_again_after_a_kill():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "s")
        settings = settings_for(Mosquitto(), HOLDER, socket={"path": str(path)})
        async with Client(f"unix://{path}") as client:
            with pytest.raises(Unavailable, match="No such file"):
                await client.wait_ready(0.1)
            for ending in (signal.SIGKILL, signal.SIGTERM):
                with trial_daemon(settings) as daemon:
                    assert (await client.wait_ready(120)).pid == daemon.process.pid
                    assert path.stat().st_mode & 0o777 == 0o600
                    async with client.hold("holder"):
                        waiting = asyncio.create_task(client.hold("holder").__aenter__())
                        await asyncio.sleep(0.1)
                        if ending == signal.SIGKILL:
                            daemon.process.kill()
                            with pytest.raises(Unavailable, match="offline"):
                                await waiting
                        waiting.cancel()
                    await asyncio.wait([waiting])
                    daemon.process.send_signal(ending)
                    await client.wait_for(lambda status: status.state == "offline")
                    await until(lambda: daemon.process.poll() is not None)
                assert path.exists() == (ending == signal.SIGKILL)
