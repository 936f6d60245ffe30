import json
import os

import pytest
import typer
from typer.testing import CliRunner

from schedd.cli.device.command import device
from schedd.devices import load_record, probe
from schedd.devices.catalog import bundled_names
from schedd.devices.partitions.lock import gpu_lock
from schedd.errors import ScheddError

app = typer.Typer()
app.command()(device)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def facts(*arguments):
    return json.loads(run("--json", *arguments).stdout)


def test_thor():
    thor = facts("--record", "thor", "--threads-per-block", 1024)
    assert (thor["bandwidth_gbps"], thor["bandwidth_source"]) == (273.0, "datasheet")
    assert (thor["sm_count"], thor["blocks_per_sm"], thor["occupancy"]) == (20, 1, 2 / 3)
    assert facts("--record", "thor", "--threads-per-block", 256)["occupancy"] == 1
    text = run("--record", "thor").stdout
    for expected in ("273.0 GB/s (2 x 4266 MHz x 256 bits / 8", "250.2 GB/s", "66.7% occupancy"):
        assert expected in text


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("thor", "fp8 fp4 clusters concurrent_managed_access mig graphics_in_mig"),
        ("h100", "fp8 clusters concurrent_managed_access mig"),
        ("gb10", "fp8 fp4 clusters concurrent_managed_access"),
        ("a30", "concurrent_managed_access mig"),
        ("agx-orin", ""),
    ],
)
def test_features(name, allowed):
    features = facts("--record", name)["features"]
    assert features == {feature: feature in allowed.split() for feature in features}


@pytest.mark.parametrize("name", bundled_names())
def test_a_saved_record_loads_the_same(tmp_path, name):
    run("--record", name, "--save", tmp_path / "saved")
    assert load_record(str(tmp_path / "saved")) == load_record(name)


def test_bad_options_are_explained(tmp_path):
    with pytest.raises(ScheddError, match="at most 1024 threads"):
        run("--record", "thor", "--threads-per-block", 1536)
    with pytest.raises(ScheddError, match="cannot be written"):
        run("--record", "thor", "--save", tmp_path / "missing" / "thor.toml")


def test_bandwidth_is_measured_only_while_no_daemon_holds_the_gpu(monkeypatch, tmp_path):
    gpu = 1000 + os.getpid()

    def probe_gpu(environment, *, measure):
        assert environment["CUDA_VISIBLE_DEVICES"] == str(gpu)
        found = {"timed_copy_gbps": 240.0 if measure else None, "free_memory_bytes": 5}
        return load_record("thor").model_copy(update=found)

    monkeypatch.setattr(probe, "probe_gpu", probe_gpu)
    assert facts("--gpu", gpu, "--save", tmp_path / "thor.toml")["bandwidth_gbps"] == 240
    saved = load_record(str(tmp_path / "thor.toml"))
    assert (saved.timed_copy_gbps, saved.free_memory_bytes) == (240, None)
    with gpu_lock(gpu):
        result = run("--gpu", gpu, "--json")
    assert json.loads(result.stdout)["bandwidth_source"] == "datasheet"
    assert "not measured" in result.stderr
