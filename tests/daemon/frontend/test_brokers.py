"""A broker or a relay that stalls or dies, and daemons that share a pool."""

import asyncio
import contextlib
import dataclasses
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest

from schedd.client import Client, JobRefused, Unavailable
from schedd.trials.daemon import trial_daemon
from tests.support import (
    Mosquitto,
    child_running,
    connect,
    external,
    failed_start,
    get,
    metric,
    model,
    raw_client,
    serving,
    settings_for,
    until,
)

HOLDERS = {"urgent": external(10), "idle": {"kind": "external", "run_ms": 10}}


async def assert_holds(client):
    for workload in HOLDERS:
        async with client.hold(workload) as grant:
            assert grant.hold_ms == 10


async def test_a_stalled_broker_gives_errors_and_the_socket_serves_on():
    with Mosquitto() as broker, serving(broker, HOLDERS) as daemon:
        async with connect(daemon) as client, connect(daemon, url="unix://") as local:
            broker.process.send_signal(signal.SIGSTOP)
            with pytest.raises(Unavailable, match="no reply will come: no connection"):
                async with client.hold("idle", timeout_s=200):
                    pass
            await local.wait_for(lambda status: status.state == "degraded", 60)
            await assert_holds(local)
            broker.process.send_signal(signal.SIGCONT)
            await local.wait_for(lambda status: status.state == "ready", 60)
            await client.wait_ready(60)
            await assert_holds(client)


@pytest.mark.parametrize(
    ("fault", "told"), [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "gave no sign of life")]
)
async def test_a_relay_that_dies_or_hangs_is_replaced(mosquitto, fault, told):
    with serving(mosquitto, HOLDERS) as daemon:
        async with connect(daemon) as client:
            child_running(daemon, "schedd.daemon.frontend.mqtt.relay_process").send_signal(fault)
            await client.wait_for(lambda status: status.state == "offline", 60)
            await client.wait_ready(60)
            await assert_holds(client)
        assert f"the relay to the broker {told}" in daemon.log


async def test_a_job_is_answered_once_while_it_changes_connections(mosquitto):
    with serving(mosquitto, HOLDERS) as daemon:
        swapped = {"urgent": HOLDERS["idle"], "idle": HOLDERS["urgent"]}
        reloading = asyncio.create_task(asyncio.to_thread(daemon.reload, workloads=swapped))
        settled = asyncio.gather(reloading, asyncio.sleep(4))
        async with raw_client(daemon) as raw:
            while not settled.done():
                for workload in HOLDERS:  # `ask` fails on a second reply to an earlier one
                    assert (await raw.ask(workload, "hold", b"{"))["reason"] == "bad_input"
        assert reloading.result().reload.problem is None


async def test_a_clients_password_may_come_from_the_environment(tmp_path, monkeypatch):
    passwords = tmp_path / "passwords"
    subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, "robot", "hunter2"], check=True)
    with Mosquitto(f"password_file {passwords}\nallow_anonymous false\n") as broker:
        for password, told in (("hunter2", "knows no node"), ("hunter3", "Not authorized")):
            monkeypatch.setenv("SCHEDD_PASSWORD", password)
            async with Client(broker.url, username="robot") as client:
                with pytest.raises(Unavailable, match=told) as error:
                    await client.wait_ready(2)
            assert password not in str(error.value)


def test_a_pool_needs_a_broker_with_shared_subscriptions():
    assert "the embedded broker has no shared" in failed_start(None, HOLDERS, pool="fleet")


async def test_a_pool_shares_jobs_and_outlives_a_member(mosquitto):
    workloads = {"moody": model("moody", (2,)), "urgent": external(10)}
    settings = settings_for(mosquitto, workloads, pool="fleet")

    def served(member):
        return metric(member, "schedd_jobs_total", workload="moody", status="ok")

    async def double(n, sleep_ms=1):
        result = await client.infer("moody", x=np.float32([sleep_ms, n]), timeout_s=200)
        assert result["output"][1] == 2 * n
        return "ok"

    async def many(count, **options):
        jobs = (double(n, **options) for n in range(count))
        outcomes = await asyncio.gather(*jobs, return_exceptions=True)
        return Counter(each if each == "ok" else type(each) for each in outcomes)

    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(trial_daemon(settings)) for _ in range(2))
        first.wait_ready(), second.wait_ready()
        async with Client(mosquitto.url, node="fleet") as client:
            await client.wait_ready()
            while not (served(first) and served(second)):
                assert await many(20) == {"ok": 20}

            shared = client.shared_array((2,), "float32")
            shared[:] = 1, 2
            assert (await client.infer("moody", x=shared))["output"].tolist() == [2, 4]
            with pytest.raises(JobRefused, match="unknown_workload"):
                await client.infer("mooddy", x=shared)
            with pytest.raises(JobRefused, match="a pool cannot take this job"):
                await client.infer("moody", x=shared, encoding="shm")
            async with raw_client(dataclasses.replace(first, node="fleet")) as raw:
                assert (
                    "a hold is for one device" in (await raw.ask("urgent", "hold", b""))["detail"]
                )

            child_running(first, "schedd.worker").kill()  # it leaves until it has another
            await until(lambda: get(first, "/readyz")[0] == 503)
            await asyncio.sleep(0.3)
            assert await many(20) == {"ok": 20}
            first.wait_ready()
            before = served(first)
            while served(first) == before:
                assert await many(2) == {"ok": 2}

            # The survivor's last jobs end long after the lost ones have been given up on.
            load = asyncio.create_task(many(16, sleep_ms=1000))
            await until(lambda: metric(first, "schedd_jobs_waiting") >= 5)
            first.process.kill()
            outcomes = await load
            assert outcomes.keys() == {"ok", Unavailable} and outcomes["ok"] >= 8
            assert await many(20) == {"ok": 20}
            assert client.status.state == "ready"
            second.process.terminate()
            await client.wait_for(lambda status: status.state == "offline")
