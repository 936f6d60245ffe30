"""Profiles, admission and reloads in the real daemon, and the commands around them."""

import asyncio
import json
import os
import sys

import numpy as np
import pytest
import tomli_w

from schedd.client import JobRefused
from schedd.trials.traffic import Stream, send_streams
from tests.support import (
    alive,
    connect,
    critical,
    eventually,
    external,
    failed_start,
    metric,
    model,
    schedd,
    serving,
    settings_for,
    until,
)

CORES = sorted(os.sched_getaffinity(0))
HALVES = {"left": {"cores": CORES[:1]}, "right": {}}
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
MOODY = model("moody", (2,))
# Its time is mostly a wait, so that it repeats however busy the machine is.
STEADY_MODEL = """
import time, torch
def build():
    torch.manual_seed({})
    layer = torch.nn.Linear(8, 8)
    layer.register_forward_hook(lambda *_: time.sleep(0.06))
    return layer
"""


def napping(ms, rate_hz, deadline_ms, **settings):
    return model("napping", (2,), args={"ms": ms}, **critical(deadline_ms, rate_hz, 1), **settings)


def order(value):
    return {"x": np.float32([value, 1])}


def write_config(folder, workloads, **settings):
    (folder / "robot.toml").write_text(tomli_w.dumps(settings_for(None, workloads, **settings)))
    return folder / "robot.toml"


def test_a_refused_workload_stops_the_start_with_its_arithmetic(mosquitto):
    log = failed_start(mosquitto, {"slow": napping(50, 1, 20)})
    assert "workloads.slow: refused. time: slow is due in 20 ms, but 1 x " in log
    assert "It would pass with deadline_ms = " in log


async def test_an_optional_workload_is_left_out_visibly(mosquitto):
    workloads = {"slow": napping(50, 1, 20, required=False), "holder": external(10)}
    with serving(mosquitto, workloads) as daemon:
        async with connect(daemon) as client:
            slow = client.status.workloads["slow"]
            assert (slow.ready, slow.class_, slow.worker_pid) == (False, "critical", None)
            assert slow.problem.startswith("left out: time: slow is due in 20 ms")
            with pytest.raises(JobRefused, match="not_admitted"):
                await client.infer("slow", order(1))
        assert metric(daemon, "schedd_workload_admitted") == 1
        assert "slow is left out" in daemon.log


def test_reloads_cost_an_untouched_workload_neither_its_worker_nor_a_job(mosquitto):
    steady = {**MOODY, **critical(20_000, rate_hz=20, burst=1)}
    with serving(mosquitto, {"steady": steady, "old": MOODY}) as daemon:
        before = daemon.wait_ready().workloads

        async def reload_under_load():
            streams = [Stream("steady", [order(n % 9) for n in range(300)], 20)]
            sending = asyncio.create_task(asyncio.to_thread(send_streams, daemon, streams))
            reloads = [
                {"workloads": {"steady": steady, "old": {**MOODY, "wieght": 1}}},
                {"workloads": {"steady": steady, "hog": napping(50, 30, 100)}},
                {"workloads": {"steady": steady}, "device": {"id": "cuda:0"}},
                {"workloads": {"steady": steady, "new": MOODY}, "device": {"id": "cpu"}},
                {"policy": "priority"},
            ]
            statuses = [await asyncio.to_thread(daemon.reload, **changes) for changes in reloads]
            async with connect(daemon) as client:
                assert (await client.infer("new", order(2)))["output"].tolist() == [4, 2]
            return statuses, (await sending)[0]

        (typo, refused, fixed, added, switched), answers = asyncio.run(reload_under_load())
        assert [a.problem or a.result["output"][0] for a in answers] == [
            n % 9 * 2 for n in range(300)
        ]
        assert "did you mean 'weight'" in typo.reload.problem
        assert "refused. time on device" in refused.reload.problem
        assert fixed.reload.problem == "device: only a restart changes this"
        assert list(fixed.workloads) == ["steady", "old"]
        assert (added.reload.problem, list(added.workloads)) == (None, ["steady", "new"])
        assert switched.partitions["device"].policy == "priority"
        assert switched.workloads["steady"].worker_pid == before["steady"].worker_pid
        eventually(lambda: not alive(before["old"].worker_pid))
        assert metric(daemon, "schedd_reloads_total", result="rejected") == 3
        assert metric(daemon, "schedd_jobs_total", workload="steady", status="ok") == 300


async def test_a_promise_that_no_longer_holds_shows_and_mends(mosquitto):
    steady = {"least_ms": 20}  # long beside what a busy machine adds
    workloads = {"hot": {**MOODY, "args": steady, **critical(5000, rate_hz=2, burst=1)}}
    with serving(mosquitto, workloads) as daemon:
        async with connect(daemon) as client:
            for nap_ms, kept in ((700, False), (0, True)):
                for _ in range(15):
                    await asyncio.gather(client.infer("hot", order(nap_ms)), asyncio.sleep(0.5))
                await until(lambda kept=kept: client.status.workloads["hot"].promise_kept is kept)
                assert metric(daemon, "schedd_promise_kept") == kept
                assert (metric(daemon, "schedd_slowdown_ratio") > 10) != kept
            assert metric(daemon, "schedd_budget_memory_used_bytes") > 50e6
            assert metric(daemon, "schedd_partition_units", kind="whole") == len(CORES)


async def test_a_capped_workload_is_held_back(mosquitto):
    profile = {"run_ms": 50, "traffic_mib": 100}
    capped = model("napping", (2,), args={"ms": 50}, profile=profile, bandwidth_gbps=0.2)
    with serving(mosquitto, {"capped": capped}) as daemon:
        async with connect(daemon) as client:
            results = await asyncio.gather(*(client.infer("capped", order(1)) for _ in range(3)))
        assert results[-1].timing.total_ms > 2 * 500  # 100 MiB at 0.2 GB/s takes 524 ms
        assert metric(daemon, "schedd_throttled_seconds_total") > 0.5
        assert metric(daemon, "schedd_memory_traffic_bytes_total") == pytest.approx(300 * 2**20)


@needs_two_cores
async def test_core_sets_are_bound_placed_and_independent(mosquitto):
    most_of_a_core = {**MOODY, **critical(30_000, 0.3, 1), "profile": {"run_ms": 2000}}
    workloads = {
        "busy": most_of_a_core | {"partition": "left"},
        "one": napping(1, 0.1, 30_000, partition="right"),
        "two": external(10, partition="right"),
        "movable": most_of_a_core,  # tried on the left first, where it does not fit
    }
    with serving(mosquitto, workloads, partitions=HALVES) as daemon:
        async with connect(daemon) as client:
            status = client.status
            assert status.workloads["movable"].partition == "right"
            for name, cores in (("busy", CORES[:1]), ("movable", CORES[1:])):
                assert sorted(os.sched_getaffinity(status.workloads[name].worker_pid)) == cores
            results = await asyncio.gather(
                *(client.infer(n, order(2000)) for n in ("busy", "movable"))
            )
            assert [result.timing.queue_ms < 1500 for result in results] == [True, True]


@needs_two_cores
def test_exec_starts_a_program_on_its_partition(tmp_path):
    config = write_config(tmp_path, {}, partitions=HALVES, node="robot1")
    code = "import os, sys; print(os.sched_getaffinity(0), os.environ['SCHEDD_NODE']); sys.exit(5)"
    done = schedd("exec", config, "--partition", "left", "--", sys.executable, "-c", code)
    assert (done.returncode, done.stdout) == (5, f"{set(CORES[:1])} robot1\n")
    assert "did you mean 'left'" in schedd("exec", config, "--partition", "lft", "true").stderr
    assert "cannot run 'nope'" in schedd("exec", config, "--partition", "left", "nope").stderr


@needs_two_cores
def test_plan_measures_then_reuses_a_profile_until_the_model_changes(tmp_path):
    workload = {**model("", **critical(5000, 1, 1)), "model": "python:mine:build"}
    config = write_config(
        tmp_path, {"a": workload}, partitions=HALVES, admission={"profile_dir": "p"}
    )
    for seed, line in ((0, "profiling"), (0, "using its saved profile"), (11, "profiling")):
        (tmp_path / "mine.py").write_text(STEADY_MODEL.format(seed))
        done = schedd("plan", config, "--json")
        assert f"a: {line}" in done.stderr
    profile = json.loads(done.stdout)["workloads"]["a"]["profile"]
    assert (profile["origin"], profile["flops"]) == ("measured", 2 * 8 * 8)
    assert list(profile["after_idle"]) == ["10", "40", "120", "400"]
    assert profile["contended"]["typical_ms"] > 0
    assert len(list((tmp_path / "p").iterdir())) == 3  # one is the host's overhead


@needs_two_cores
def test_verify_tries_each_aggressor_on_each_partition(tmp_path):
    config = write_config(
        tmp_path, {"a": napping(1, 10, 20_000, partition="left")}, partitions=HALVES
    )
    done = schedd("verify", config, "--seconds", 0.5, "--json")
    trials = json.loads(done.stdout)
    beside = ["alone", "compute here", "memory here", "compute on right", "memory on right"]
    assert ([trial["beside"] for trial in trials], done.returncode) == (beside, 0)
    assert all(t["jobs"] == 5 and t["worst_ms"] > 1 and t["predicted_ms"] > 1 for t in trials)


def test_verify_exits_1_when_a_declared_profile_lies(tmp_path):
    workloads = {"a": napping(50, 10, 20, profile={"run_ms": 1})}
    config = write_config(tmp_path, workloads, partitions={"only": {"cores": CORES[:1]}})
    done = schedd("verify", config, "--seconds", 0.5)
    assert (done.returncode, "BROKEN" in done.stdout) == (1, True)


async def test_jobs_in_flight_outlive_a_reload_that_removes_their_workload(mosquitto):
    with serving(mosquitto, {"old": MOODY}) as daemon:
        async with connect(daemon) as client:
            encodings = ["tensors", "shm", "json"]
            jobs = asyncio.gather(
                *(client.infer("old", order(1000), encoding=e) for e in encodings)
            )
            await until(lambda: metric(daemon, "schedd_jobs_waiting") == 2)
            status = await asyncio.to_thread(daemon.reload, workloads={"holder": external(10)})
            assert (list(status.workloads), jobs.done()) == (["holder"], False)
            assert [result["output"].tolist() for result in await jobs] == [[2000, 2]] * 3
