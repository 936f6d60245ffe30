"""A real daemon and its process finder, on a stand-in GPU."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, child_running, connect, external, metric, schedd, serving

GPU = {"id": "cuda:14"}  # no machine's that runs these tests, so its lock is free
WORKLOADS = {
    "render": {**external(1), "burst": 1, "deadline_ms": 7},
    "llm": {"kind": "external"},
}


@pytest.fixture
def on_gpu(tmp_path, monkeypatch):
    folder, path = ROOT / "tests/devices/stand_in_gpu", tmp_path / "gpu.json"
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("STAND_IN_GPU", str(path))

    def on_gpu(processes):
        (draft := path.with_suffix(".new")).write_text(json.dumps(processes))
        draft.replace(path)

    on_gpu({})
    return on_gpu


@contextlib.contextmanager
def outsider():
    """An orphan, since this process takes holds, and so its descendants are managed."""
    start = "import subprocess as s; print(s.Popen(['sleep', '300'], stdout=s.DEVNULL).pid)"
    pid = int(subprocess.check_output([sys.executable, "-S", "-c", start], process_group=0))
    try:
        yield pid
    finally:
        os.kill(pid, 9)


async def test_a_busy_process_is_named_and_charged_until_it_goes(mosquitto, on_gpu):
    settings = {"device": GPU, "admission": {"overhead_ms": 3}}
    with outsider() as pid, serving(mosquitto, WORKLOADS, **settings) as daemon:
        async with connect(daemon) as client, connect(daemon, url=client.status.socket) as local:
            before = client.status.workloads["render"].predicted_ms
            assert client.status.workloads["llm"].attached is False
            async with local.hold("render"):
                pass
            finder = child_running(daemon, "schedd.devices.finder_process")
            on_gpu({pid: True, os.getpid(): True, finder.pid: True})
            status = await client.wait_for(lambda status: status.unmanaged, 60)
            assert [(p.pid, p.name, p.busy) for p in status.unmanaged] == [(pid, "sleep", True)]
            render = status.workloads["render"]
            assert (status.state, render.promise_kept) == ("ready", False)
            assert render.pids == (os.getpid(),)
            assert render.predicted_ms == pytest.approx(before + 4.6)
            assert "4.6 blocked by 1 unmanaged process" in render.problem
            assert f"sleep (pid {pid}) is busy on the GPU" in daemon.log
            assert metric(daemon, "schedd_unmanaged_busy_processes", process="sleep") == 1
            assert metric(daemon, "schedd_workload_gpu_memory_bytes", workload="render") == 1 << 30
            assert metric(daemon, "schedd_workload_host_memory_bytes", workload="render") > 1 << 20

            status = daemon.reload(60, workloads=WORKLOADS | {"more": {"kind": "external"}})
            assert (status.reload.problem, status.workloads["render"].promise_kept) == (None, False)
            top = schedd("top", daemon.config_path, "--once", "--interval", 0.1).stdout
            assert f"unmanaged and busy: sleep (pid {pid})" in top
            assert "llm: no program is attached" in top
            examined = json.loads(schedd("doctor", daemon.config_path, "--json").stdout)
            (found,) = (each for each in examined if each["check"] == "unmanaged")
            assert found["verdict"] == "warn" and f"sleep (pid {pid}) is busy" in found["detail"]

            finder.kill()
            on_gpu({})
            status = await client.wait_for(lambda status: not status.unmanaged, 60)
            render = status.workloads["render"]
            assert (render.predicted_ms, render.promise_kept) == (before, True)
