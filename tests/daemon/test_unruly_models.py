"""What a model starts ends with its worker, and what it prints is only logged."""

import contextlib
import json
import os

import psutil
import pytest
import tomli_w

from schedd.client import JobFailed
from schedd.trials.daemon import free_port
from tests.daemon.test_lifecycle import MOODY, assert_serves, order
from tests.daemon.workers.test_supervision import replaced
from tests.support import alive, connect, schedd, serving, settings_for, until

PARENT = {**MOODY, "model": "python:tests.unruly_models:parent"}
TALKER = {**MOODY, "model": "python:tests.unruly_models:talker"}


@pytest.mark.parametrize("ending", ["terminate", "kill"])
async def test_a_models_processes_hide_no_crash_and_outlive_nothing(mosquitto, ending):
    def children():
        found = psutil.Process(client.status.workloads["moody"].worker_pid).children()
        assert len(found) == 3
        for child in found:
            stack.enter_context(contextlib.suppress(psutil.NoSuchProcess))
            stack.callback(child.kill)
        everyone = [child.pid for child in found]
        return everyone, [pid for pid in everyone if os.getsid(pid) != pid]

    with contextlib.ExitStack() as stack, serving(mosquitto, {"moody": PARENT}) as daemon:
        async with connect(daemon) as client:
            if ending == "terminate":
                pid, (_, grouped) = client.status.workloads["moody"].worker_pid, children()
                with pytest.raises(JobFailed, match="worker_lost"):
                    await client.infer("moody", order(-2))
                await until(lambda: not any(map(alive, grouped)))
                await replaced(client, "moody", pid)
                await assert_serves(client)
            everyone, grouped = children()
        getattr(daemon.process, ending)()
        await until(lambda: not any(map(alive, everyone if ending == "terminate" else grouped)))


@pytest.mark.parametrize("command", ["plan", "init"])
def test_what_a_model_prints_is_no_part_of_a_result(mosquitto, tmp_path, command):
    config = tmp_path / "schedd.toml"
    if command == "plan":
        config.write_text(tomli_w.dumps(settings_for(mosquitto, {"talker": TALKER})))
        arguments = [config]
    else:
        arguments = [f"talker={TALKER['model']}", "--input", "x=float32:2", "--device", "cpu"]
        arguments += [
            "-o",
            config,
            "--broker",
            mosquitto.url,
            "--metrics",
            f"127.0.0.1:{free_port()}",
        ]
    done = schedd(command, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    assert "talker" in str(json.loads(done.stdout))
    assert all(f"from {source}\n" in done.stderr for source in ("Python", "C", "a child"))
