import json
import os
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from schedd.cli import app as cli
from schedd.cli.partition import app
from schedd.config import load_config
from schedd.devices.partitions.acquire import find_layout
from schedd.devices.partitions.lock import gpu_lock
from schedd.errors import ScheddError

THOR_CONFIG = Path(__file__).parents[3] / "configs" / "thor.toml"


def partition(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture
def halves(tmp_path):
    path = tmp_path / "halves.toml"
    path.write_text('device.split = "mig"\npartitions.a.sms = 60\npartitions.b.sms = 60\n')
    return path


def test_the_thor_config_plans_against_its_record_and_touches_nothing(h100):
    with h100.unchanged():
        plan = partition("apply", THOR_CONFIG, "--record", "thor", "--json")
        text = partition("apply", THOR_CONFIG, "--dry-run", "--record", "thor")
    assert plan["dry_run"]
    assert {name: (p["sms"], p["graphics"]) for name, p in plan["partitions"].items()} == {
        "display": (12, True),
        "control": (8, False),
    }
    assert all(step in text for step in plan["steps"])
    assert "VIC, PVA and OFA" in text
    assert h100.host.commands == []


def test_a_dry_run_lists_the_steps_that_an_apply_takes(thor):
    with thor.unchanged():
        planned = partition("apply", THOR_CONFIG, "--dry-run", "--json")
    done = partition("apply", THOR_CONFIG, "--json")
    assert (done["steps"], done["partitions"]) == (planned["steps"], planned["partitions"])
    assert (done["dry_run"], done["mig"]) == (False, "on")
    assert partition("apply", THOR_CONFIG).startswith("Nothing to do.")
    assert "keeper running" in partition("show")

    with thor.unchanged():
        planned = partition("reset", "--dry-run", "--json")
    assert partition("reset", "--json")["steps"] == planned["steps"]


def test_with_mig_off_the_profiles_are_said_to_come_from_a_record(h100, halves):
    with h100.unchanged():
        for text in (partition("show"), partition("apply", halves, "--dry-run")):
            assert "MIG is off" in text
            assert "3g.40gb" in text
            assert "from the record h100-80gb" in text


def test_with_mig_off_and_no_record_a_dry_run_says_what_it_cannot_check(h100, halves):
    h100.card.name = "NVIDIA H200"
    assert "only once MIG mode is on" in partition("show")
    plan = partition("apply", halves, "--dry-run", "--json")
    assert plan["steps"] == ["turn MIG mode on"]
    assert "no record" in plan["warnings"][0]


@pytest.mark.parametrize("root", [True, False])
def test_show_names_instances_and_their_users(h100, halves, root):
    partition("apply", halves)
    compute = h100.card.instances[1].computes[0]
    pid = h100.card.launch("trainer", compute)
    h100.card.root = root
    rows = [line.split() for line in partition("show", halves).splitlines()]
    assert ["3g.40gb", "4:4", compute.uuid, "trainer", f"({pid})"] in rows
    assert partition("show", "--json")["profiles_from_record"] is None


def test_show_lists_what_it_cannot_identify(h100):
    uuid = h100.card.split_by_hand("1g.10gb", 0, 1).computes[0].uuid
    assert "no compute instance" not in partition("show")
    h100.card.split_by_hand("3g.40gb", 4)
    assert "no compute instance" in partition("show")
    h100.card.root = False
    assert uuid in partition("show")


def test_a_config_with_no_split_gets_the_whole_gpu_back(h100, halves):
    partition("apply", halves)
    halves.write_text('device.split = "none"\n')
    assert "MIG is off" in partition("apply", halves)
    assert not h100.card.enabled


def test_a_dry_run_on_a_busy_gpu_gives_the_steps_and_what_blocks_them(h100, halves):
    h100.card.launch("trainer")
    result = CliRunner().invoke(app, ["apply", str(halves), "--dry-run"])
    assert result.exit_code == 1
    assert "turn MIG mode on" in result.stdout
    assert "Blocked: the GPU is in use by trainer" in result.stdout


def test_a_running_daemon_blocks_a_change_but_not_a_look(h100, halves):
    with gpu_lock(0), h100.unchanged():
        assert "Dry run" in partition("apply", halves, "--dry-run")
        with pytest.raises(ScheddError, match="GPU 0 is held"):
            partition("apply", halves)


@pytest.mark.parametrize(("device", "reason"), [("cpu", "not the CPU"), ("cuda:3", "no GPU 3")])
def test_a_device_that_is_no_gpu_is_refused(h100, halves, device, reason):
    halves.write_text(f'device.id = "{device}"\n')
    with pytest.raises(ScheddError, match=reason):
        partition("show", halves)


def test_a_config_with_no_workloads_plans_and_applies(h100, halves):
    planned = CliRunner().invoke(cli, ["plan", str(halves), "--record", "h100", "--json"])
    assert planned.exit_code == 0, planned.exception
    assert list(json.loads(planned.stdout)["partitions"]) == ["a", "b"]
    assert list(partition("apply", halves, "--json")["partitions"]) == ["a", "b"]


def test_exec_builds_an_engine_that_is_not_there_yet_on_its_instance(h100, halves, monkeypatch):
    with halves.open("a") as file:
        file.write('workloads.detect = { model = "detect.engine", partition = "b" }\n')
    partition("apply", halves)
    started = []
    monkeypatch.setattr(os, "execvpe", lambda *arguments: started.append(arguments))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    trtexec = ["trtexec", "--onnx=detect.onnx", "--maxAuxStreams=0", "--saveEngine=detect.engine"]
    CliRunner().invoke(
        cli, ["exec", str(halves), "--partition", "b", "--", *trtexec], catch_exceptions=False
    )
    ((_, command, environment),) = started
    assert command == trtexec
    assert environment["CUDA_VISIBLE_DEVICES"] == find_layout(load_config(halves))["b"].uuid
