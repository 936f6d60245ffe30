"""Starts and reloads amid broken models, stalls of the host and bare containers."""

import asyncio
import json
import os
import pwd

import numpy as np
import pytest

from schedd.admission.profile import Profile, Times
from schedd.client import JobRefused
from schedd.config import Config
from schedd.daemon.control.profile_cache import ProfileStore
from schedd.protocol import segments
from schedd.transport.spool import Spool
from tests.daemon.control.test_admission import write_config
from tests.daemon.control.test_reload import pids
from tests.daemon.workers.test_supervision import factor_of, scaling, workers_of
from tests.support import connect, critical, schedd, serving, until

ONE = {"dtype": "float32", "shape": [1]}


def unsteady(factory, args, **settings):
    source = {"model": f"python:tests.unsteady_models:{factory}", "args": args}
    return {**source, "inputs": {"x": ONE}, **settings}


def breaking(how, when, **settings):
    return unsteady("breaking", {"how": how, "when": when}, required=False, **settings)


def stalling(stalls, deadline_ms, idle_s):
    args = {"stalls": str(stalls), "idle_s": idle_s}
    return {"a": unsteady("stalling", args, **critical(deadline_ms, 0.1, 1))}


async def test_broken_optional_models_are_left_out_with_their_reasons(mosquitto, tmp_path):
    (tmp_path / "damaged.onnx").write_text("not a model")
    broken = {
        "missing": ({"model": "missing.onnx", "required": False}, "missing.onnx"),
        "damaged": (
            {"model": str(tmp_path / "damaged.onnx"), "required": False, "group": "g"},
            "damaged.onnx",
        ),
        "no_image": (
            scaling(tmp_path, "no_image", required=False, image={"layout": "nchw"}),
            "image: ",
        ),
        "at_load": (breaking("crash", "load"), "status 9"),
        "raises": (breaking("raise", "load"), "RuntimeError: broken at load [unsteady_models.py:"),
        "exits": (breaking("exit", "load"), "got exit('no checkpoint') [unsteady_models.py:"),
        "exits_in_a_job": (breaking("exit", "trial"), "got exit('no checkpoint')"),
        "at_warm_up": (breaking("raise", "warm-up", group="g"), "broken at warm-up"),
        "at_trial": (breaking("crash", "trial", group="h"), "a trial run failed"),
    }
    fine = {name: scaling(tmp_path, name, group=name) for name in "gh"}
    workloads = fine | {name: workload for name, (workload, _) in broken.items()}
    with serving(mosquitto, workloads) as daemon:
        async with connect(daemon) as client:
            for name, (_, reason) in broken.items():
                problem = client.status.workloads[name].problem
                assert problem.startswith("left out: ") and reason in problem
            assert "Traceback" not in daemon.log
            with pytest.raises(JobRefused, match="not_admitted"):
                await client.infer("at_load", x=np.float32([1]))

            before, stuck = pids(client.status), {"stuck": breaking("hang", "load", group="g")}
            status = await asyncio.to_thread(
                daemon.reload, workloads=fine | stuck, supervision={"load_s": 10}
            )
            assert (status.reload.problem, pids(status)) == (None, before)
            assert "within supervision.load_s" in status.workloads["stuck"].problem
            assert [await factor_of(client, name) for name in fine] == [3, 3]
            await until(lambda: workers_of(daemon) == set(before.values()))


def test_plan_passes_without_a_broken_optional_model(tmp_path):
    extra = {"model": "missing.onnx", "required": False}
    done = schedd("plan", write_config(tmp_path, {"a": scaling(tmp_path, "a"), "extra": extra}))
    assert (done.returncode, "missing.onnx" in done.stdout) == (0, True)


def test_a_stall_is_neither_saved_nor_believed_later(tmp_path):
    stalls, saved = tmp_path / "stalls", {"profile_dir": "profiles"}
    config = write_config(tmp_path, stalling(stalls, 400, idle_s=0.3), admission=saved)
    stalls.write_text("x" * 100)
    refused = schedd("plan", config)
    assert (refused.returncode, "timing it again" in refused.stderr) == (1, True)

    stalls.write_text("x")
    assert schedd("plan", config).returncode == 0
    (path,) = (tmp_path / "profiles").glob("[!o]*")  # not the overhead
    idle = json.loads(path.read_text())["profile"]["after_idle"]
    assert max(max(times.values()) for times in idle.values()) < 300


def test_a_reload_is_not_refused_for_a_stall_at_the_start(mosquitto, tmp_path):
    (stalls := tmp_path / "stalls").write_text("x" * 100)
    with serving(mosquitto, stalling(stalls, 5000, idle_s=-1)) as daemon:
        before = daemon.wait_ready()
        assert before.workloads["a"].predicted_ms > 600
        stalls.write_text("")
        after = daemon.reload(workloads=stalling(stalls, 400, idle_s=-1))
        assert (after.reload.problem, pids(after)) == (None, pids(before))


async def test_a_models_exit_handlers_do_not_replace_the_workers(mosquitto):
    with serving(mosquitto, {"m": unsteady("with_exit_handlers", {})}) as daemon:
        async with connect(daemon) as client:
            assert (await client.infer("m", x=np.float32([1])))["output"] == 2


async def test_a_reload_takes_up_a_new_order_of_inputs(mosquitto):
    def taking(*names):
        inputs = dict.fromkeys(names, ONE)
        return {"m": {"model": "python:tests.unsteady_models:Difference", "inputs": inputs}}

    inputs = {"pose": np.float32([1]), "goal": np.float32([10])}
    with serving(mosquitto, taking("pose", "goal")) as daemon:
        async with connect(daemon) as client:
            assert (await client.infer("m", inputs))["output"] == -9
            await asyncio.to_thread(daemon.reload, workloads=taking("goal", "pose"))
            assert (await client.infer("m", inputs))["output"] == 9


def test_a_user_without_a_home_only_goes_without_saved_profiles(monkeypatch, caplog):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os, "getuid", lambda: max(user.pw_uid for user in pwd.getpwall()) + 1)
    store = ProfileStore(Config())
    store.save("key", "m", {}, Profile(origin="measured", back_to_back=Times(1, 1), blocking_ms=1))
    assert (store.find("key", {}), store.find_all("key")) == (None, [])
    assert "no home folder): set admission.profile_dir" in caplog.text


def test_the_spool_that_holds_trial_inputs_takes_no_room_in_dev_shm():
    spool = Spool()
    assert os.stat(spool.path).st_dev != os.stat(segments.FOLDER).st_dev  # noqa: PTH116
