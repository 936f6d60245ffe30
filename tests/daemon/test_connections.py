"""The socket when it is crowded, and when its file is lost."""

import contextlib
import json
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np
import pytest

from schedd.client import BlockingClient, JobRefused
from schedd.daemon.frontend.unix import MAX_CONNECTIONS, RESERVED_CONNECTIONS
from schedd.system.descriptors import lift_descriptor_limit
from schedd.trials.soak.models import SHAPE, write_model
from tests.support import (
    Wire,
    connect,
    critical,
    default_socket,
    eventually,
    external,
    get,
    metric,
    serving,
)

ONES = np.ones(SHAPE, np.uint8)
JOB = "json", {"inputs": {"x": ONES.tolist()}}


@pytest.fixture(scope="module")
def daemon(mosquitto, tmp_path_factory):
    lift_descriptor_limit()
    model = {"model": write_model(tmp_path_factory.mktemp("models") / "m.onnx", 3)}
    workloads = {"spare": model, "urgent": {**model, **critical(1e6)}, "holder": external(50_000)}
    with serving(mosquitto, workloads) as daemon:
        yield daemon


@pytest.fixture
def crowd(daemon):
    """Opens that many connections, which the daemon has accepted when it returns."""

    def crowd(count):
        wires = [stack.enter_context(Wire(daemon, "crowd")) for _ in range(count)]
        for wire in wires:
            wire.receive()
        return wires

    with contextlib.ExitStack() as stack:
        yield crowd
    eventually(lambda: metric(daemon, "schedd_process_open_fds") < 100)


def is_open(wire):
    try:
        wire.socket.send(b"")
    except BrokenPipeError:
        return False
    return True


def test_idle_connections_stay_bounded_and_keep_no_critical_client_out(daemon, crowd):
    first = crowd(MAX_CONNECTIONS)
    (controller,) = crowd(1)
    assert controller.ask("urgent", *JOB)["status"] == "ok"
    rest = crowd(2 * RESERVED_CONNECTIONS)
    eventually(lambda: sum(map(is_open, rest)) == RESERVED_CONNECTIONS - 1)
    assert all(map(is_open, first))
    assert controller.ask("urgent", *JOB)["status"] == "ok"

    with BlockingClient("unix://", node=daemon.node, name="crowd") as late:
        assert (late.infer("urgent", x=ONES)["y"] == 3).all()
        with pytest.raises(JobRefused, match="reserve is for critical jobs"):
            late.infer("spare", x=ONES)
    first[0].socket.shutdown(socket.SHUT_RDWR)
    eventually(lambda: rest[-1].ask("spare", *JOB)["status"] == "ok")
    assert rest[-2].ask("spare", *JOB)["reason"] == "queue_full"


def test_making_room_costs_no_job_and_no_hold(daemon, crowd):
    first, (holder, waiter) = crowd(MAX_CONNECTIONS), crowd(2)
    assert holder.ask("holder", "hold", b"", job="held")["status"] == "ok"
    waiter.send("holder", "hold", b"")
    busy = first[:8]
    for wire in busy:
        wire.send("spare", *JOB)
    others = crowd(RESERVED_CONNECTIONS - 2)
    for wire in others:  # so that these are critical too, and less idle
        assert wire.ask("urgent", "json", b"{}")["reason"] == "bad_input"
    crowd(1)
    eventually(lambda: not is_open(others[0]))

    holder.send("holder", "release", b"", job="held")
    assert json.loads(waiter.result()[1])["status"] == "ok"
    waiter.socket.shutdown(socket.SHUT_RDWR)
    assert [json.loads(wire.result()[1])["status"] for wire in busy] == ["ok"] * len(busy)


def test_all_that_was_sent_on_an_evicted_connection_is_answered(daemon, crowd):
    crowd(MAX_CONNECTIONS)
    wires, sent = crowd(RESERVED_CONNECTIONS), []
    for wire in wires:  # each is the longest idle, and sends as a newcomer takes its place
        with Wire(daemon), contextlib.suppress(BrokenPipeError):
            wire.send("spare", *JOB)
            sent.append(wire)
        crowd(1)
    assert sent
    assert {json.loads(wire.result()[1])["reason"] for wire in sent} == {"queue_full"}


async def test_a_client_that_has_not_yet_seen_its_eviction_loses_no_job(daemon, crowd):
    crowd(MAX_CONNECTIONS)
    async with connect(daemon, "crowd", "unix://") as client:
        crowd(RESERVED_CONNECTIONS + 1)  # its event loop stands still meanwhile
        assert (await client.infer("urgent", x=ONES))["y"].max() == 3


@pytest.mark.parametrize("replacement", ["nothing", "a dead socket"])
def test_a_lost_socket_file_is_made_again(daemon, replacement):
    path = default_socket(daemon.node)
    mode = path.stat().st_mode
    with Wire(daemon) as old, socket.socket(socket.AF_UNIX) as dead:
        old.receive()
        if replacement == "nothing":
            path.unlink()
        else:
            dead.bind(f"{path}.new")
            Path(f"{path}.new").replace(path)
        eventually(lambda: get(daemon, "/readyz")[0] == 200)
        with Wire(daemon) as new:
            assert [wire.ask("spare", *JOB)["status"] for wire in (old, new)] == ["ok", "ok"]
    assert path.stat().st_mode == mode


def test_it_is_not_ready_while_it_cannot_listen(mosquitto):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "s")
        with (
            serving(mosquitto, {"holder": external(50)}, socket={"path": str(path)}) as daemon,
            BlockingClient(daemon.url, node=daemon.node) as watcher,
        ):
            shutil.rmtree(folder)
            assert get(daemon, "/readyz")[0] == 503
            eventually(lambda: "No such file" in get(daemon, "/readyz")[1])
            watcher.wait_for(lambda status: status.state == "degraded")
            Path(folder).mkdir()
            watcher.wait_ready()

            path.with_name("new").write_text("someone's")
            path.with_name("new").replace(path)
            eventually(lambda: "another file is there" in get(daemon, "/readyz")[1])
        assert path.read_text() == "someone's"
