"""Reads a real GPU, and never changes it. The hardware guard is a second line of defence."""

import json

import pynvml
import pytest
from typer.testing import CliRunner

from schedd.cli.partition import app
from schedd.devices.catalog import mig_record_for
from schedd.devices.mig.nvml import Nvml

pytestmark = pytest.mark.gpu


def read_card():
    pynvml.nvmlInit()
    try:
        device = pynvml.nvmlDeviceGetHandleByIndex(0)
        return pynvml.nvmlDeviceGetName(device), pynvml.nvmlDeviceGetMigMode(device)
    except pynvml.NVMLError_NotSupported:
        pytest.skip("this GPU has no MIG")
    finally:
        pynvml.nvmlShutdown()


@pytest.fixture
def card():
    before = read_card()
    yield before
    assert read_card() == before


def partition(*arguments):
    assert arguments[0] == "show" or "--dry-run" in arguments
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    print(output)
    return output


def test_show(card):
    name, (current, _) = card
    assert name in partition("show")
    shown = json.loads(partition("show", "--json"))
    assert (shown["gpu"], shown["mig"]) == (name, "on" if current else "off")
    assert Nvml(0).mig_enabled() == bool(current)


def test_dry_runs(card, tmp_path):
    name, mode = card
    if any(mode):
        pytest.skip("these plans start from MIG off")
    config = tmp_path / "two.toml"
    config.write_text('device.split = "mig"\npartitions.a.sms = 12\npartitions.b.sms = 6\n')
    assert "nothing was changed" in partition("apply", str(config), "--dry-run")
    plan = json.loads(partition("apply", str(config), "--dry-run", "--json"))
    assert "turn MIG mode on" in plan["steps"]
    if record := mig_record_for(name):
        assert plan["profiles_from_record"] == record.name
        assert sum(step.startswith("create GPU instance") for step in plan["steps"]) == 2
    else:
        assert "no record" in plan["warnings"][0]
    assert json.loads(partition("reset", "--dry-run", "--json"))["steps"] == []
