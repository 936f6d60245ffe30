"""The overhead of each way in: how it is found, charged and watched."""

import contextlib
import gc
import socket

import psutil
import pytest

from schedd.admission.profile import Times
from schedd.config import Config
from schedd.daemon.control import overhead, overhead_probe
from schedd.daemon.control.occupants import Occupants
from schedd.daemon.control.overhead import OverheadMeter, saved_overheads
from schedd.daemon.control.profile_cache import ProfileStore
from schedd.daemon.control.render import as_json, as_text
from schedd.daemon.telemetry.status import build_status, shortfalls
from schedd.devices import load_record
from schedd.policies.base import Ticket
from schedd.protocol.messages import Options, Request
from schedd.protocol.topics import JobId
from schedd.scheduler.admit import enqueue
from schedd.scheduler.job import Job
from schedd.scheduler.run_queue import RunQueue
from tests.planning import admitted, deployed, job
from tests.support import Mosquitto, free_port

H100 = load_record("h100").device_name
QUICK = job(0.2, 200, 2)  # 0.525 ms with its hand-over and headroom


def config_in(folder, broker=None, workload=QUICK, **admission):
    tables = {"workloads": {"a": workload}, "admission": {"profile_dir": folder, **admission}}
    return Config.model_validate(tables | ({"broker": {"url": broker}} if broker else {}))


def test_two_ms_are_promised_on_the_socket_and_the_plan_says_so():
    admission = admitted({"a": QUICK | {"deadline_ms": 2.1}, "b": job(0.2, 10, 20)})
    plan = as_json(admission)
    assert [w["promised_via"] for w in plan["workloads"].values()] == ["socket", "mqtt"]
    assert plan["workloads"]["a"]["predicted_ms"] < 2.1
    assert plan["overhead_ms"]["socket"] == {"value": 1, "origin": "assumed"}
    text = "\n".join(as_text(admitted({"a": QUICK})))
    assert "overhead 1 ms on the socket (assumed), 3 ms over MQTT (assumed)" in text
    assert "promised only on the socket, since a job over MQTT may take 3.525 ms" in text


def test_a_workload_that_needs_mqtt_is_refused_with_ways_out_that_pass():
    refusal = admitted({"a": QUICK | {"via": "mqtt"}}).refused["a"]
    assert "+ 3 overhead over MQTT = 3.525 ms" in refusal.reason
    assert refusal.suggestions == ["deadline_ms = 3.53", 'via = "socket"']
    assert not admitted({"a": QUICK | {"via": "mqtt", "deadline_ms": 3.53}}).refused


def test_saved_figures_count_for_their_own_device_and_a_declared_one_wins(tmp_path):
    def charged(record="h100", **admission):
        found = admitted({"a": QUICK}, record, admission={"profile_dir": tmp_path, **admission})
        return [tuple(each) for each in found.supply.overheads.values()]

    store = ProfileStore(config_in(tmp_path))
    store.save_legs(H100, {"socket": Times(0.2, 0.25), "broker elsewhere": Times(9, 9)})
    assert charged() == [(0.25, "measured"), (3, "assumed")]
    store.save_legs(H100, {"socket": Times(0.2, 0.25), "embedded broker": Times(0.4, 0.5)})
    assert charged() == [(0.25, "measured"), (0.75, "measured")]
    assert charged("thor") == [(1, "assumed"), (3, "assumed")]
    assert charged(overhead_ms=0) == [(0, "declared")] * 2
    store.save_legs(H100, {"socket": Times(8, 9)})  # so what the flat 3 ms admitted still is
    assert charged()[0] == (3, "measured")
    next(tmp_path.iterdir()).write_text("{")
    assert charged()[0] == (1, "assumed")


async def test_a_daemon_measures_both_ways_and_a_plan_finds_them(mosquitto, tmp_path):
    config = config_in(tmp_path, mosquitto.url)
    found = await OverheadMeter(times_broker=True).overheads(config, "CPU")
    assert [each.origin for each in found.values()] == ["measured"] * 2
    assert 0 < found["socket"].value < found["mqtt"].value
    assert saved_overheads(config, "CPU") == found


@pytest.mark.parametrize("trouble", ["down", "silent", "barred"])
async def test_a_broker_that_does_not_echo_leaves_mqtt_assumed(trouble, tmp_path, monkeypatch):
    monkeypatch.setattr(overhead_probe, "_BROKER_S", 0.2)
    with contextlib.ExitStack() as stack:
        port = free_port()
        if trouble == "silent":
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
        if trouble == "barred":
            (tmp_path / "acl").write_text("topic readwrite schedd/+/jobs/#\n")
            port = stack.enter_context(Mosquitto(f"\nacl_file {tmp_path / 'acl'}\n")).port
        config = config_in(tmp_path, f"mqtt://127.0.0.1:{port}")
        found = await OverheadMeter(times_broker=True).overheads(config, "CPU")
    assert [each.origin for each in found.values()] == ["measured", "assumed"]


@pytest.mark.parametrize("changes", [{"workload": job(1)}, {"overhead_ms": 2}])
async def test_nothing_is_measured_that_would_not_be_charged(changes, tmp_path):
    await OverheadMeter().overheads(config_in(tmp_path, **changes), "CPU")
    assert not any(tmp_path.iterdir())


async def test_measuring_leaves_no_descriptor_open(tmp_path):
    async def open_after_measuring():
        await OverheadMeter().overheads(config_in(tmp_path), "CPU")
        gc.collect()
        return psutil.Process().num_fds()

    assert await open_after_measuring() >= await open_after_measuring()


async def test_a_saved_figure_stands_until_the_host_changes_and_no_stall_is_kept(
    tmp_path, monkeypatch
):
    coming = []

    async def series(_):
        return Times(*coming.pop(0))

    async def charged(*results, meter=None, **options):
        coming.extend(results)
        found = await (meter or OverheadMeter()).overheads(config_in(tmp_path), H100, **options)
        assert not coming
        return found["socket"].value

    monkeypatch.setattr(overhead, "_series", series)
    assert await charged((0.4, 2.5), (0.4, 2)) == 2
    assert await charged((0.4, 0.5), (0.4, 2)) == 0.5
    assert await charged((0.45, 0.7)) == 0.5
    assert await charged((1, 1.2), (1, 1.3), meter=(meter := OverheadMeter())) == 1.2
    assert await charged(meter=meter) == 1.2  # as at a reload
    assert await charged((0.8, 0.9), meter=meter, again=True) == 0.9


async def test_jobs_that_come_more_slowly_than_was_promised_break_the_promise_until_they_stop():
    deployment = deployed({"a": QUICK | {"late": "run", "max_queued": 1}})
    assert "a: its deadline of 2 ms is promised only on" in next(shortfalls(deployment, None))

    async def after(count, transit_ms, connection="a socket's"):
        for _ in range(count):
            request = JobId("a", "c", "0"), Ticket(0, 0), Request(Options()), print
            arrived = Job(*request, transit_ms=transit_ms, connection=connection)
            enqueue(deployment.workloads["a"], arrived, RunQueue(), 0)
        await deployment.recheck_admission(Occupants())
        status = build_status("ready", deployment, None).workloads["a"]
        assert status.promised_via == "socket" and status.promise_kept == (not status.problem)
        return status.problem

    assert await after(1, 50) is None  # a client's first call waits for its connection
    assert await after(21, 0.9) is None
    assert "+ 3 overhead over MQTT" in await after(1, None, connection=None)
    assert await after(21, 0.2) is None
    assert "+ 4.5 overhead as its jobs come now" in await after(11, 4)
    assert await after(21, 0.2) is None
