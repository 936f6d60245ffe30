import json
import os
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import tomli_w

from schedd.cli.doctor import clocks, endpoints, gpu, runner
from schedd.cli.doctor.frameworks import check_frameworks
from schedd.cli.doctor.payloads import payloads_of
from schedd.config import Config
from schedd.devices import jetson, load_record, probe
from schedd.devices.partitions.lock import gpu_lock
from schedd.protocol import segments
from schedd.trials.daemon import free_port
from tests.cli.files import save_colours
from tests.devices.conftest import nvml  # noqa: F401
from tests.devices.mig import rig
from tests.support import Mosquitto, model

GPU = 15  # no machine's that runs these tests, so its lock is free


@pytest.fixture
def doctor(run):
    """Its findings by name, for a config with one ONNX model that takes 4,915,200 bytes."""

    def doctor(**settings):
        model = str(save_colours(Path("frame.onnx"), (1, 3, 640, 640)))
        config = {
            "node": os.environ["SCHEDD_NODE"],
            "device": {"id": "cpu"},
            "broker": {"url": os.environ["SCHEDD_BROKER"], "embedded": True},
            "metrics": {"listen": os.environ["SCHEDD_METRICS"]},
            "workloads": {"frame": {"model": model}},
        }
        Path("robot.toml").write_text(tomli_w.dumps(config | settings))
        done = run("doctor", "robot.toml", "--json")
        found = {each["check"]: SimpleNamespace(**each) for each in json.loads(done.out)}
        assert done.code == any(each.verdict == "fail" for each in found.values())
        assert all(bool(each.mend) == (each.verdict in ("warn", "fail")) for each in found.values())
        return found

    return doctor


def failures(found):
    return {name for name, each in found.items() if each.verdict == "fail"}


def test_the_shipped_mosquitto_passes(doctor, mosquitto):
    found = doctor(broker={"url": mosquitto.url})
    assert failures(found) == set()
    assert [found[name].verdict for name in ("onnx", "broker", "Nagle", "workloads")] == ["ok"] * 4
    assert "33,554,432" in found["packet limit"].detail


def test_nagle_and_a_small_packet_limit_are_found(doctor):
    with Mosquitto("set_tcp_nodelay false\nmax_packet_size 2000000\n") as broker:
        found = doctor(broker={"url": broker.url})
    assert failures(found) == {"Nagle", "packet limit"}
    assert "set_tcp_nodelay true" in found["Nagle"].mend
    assert "frame's inputs need 4,9" in found["packet limit"].detail
    assert "max_packet_size 8388608" in found["packet limit"].mend


def test_a_broker_that_is_away_or_shut_fails(doctor):
    assert failures(doctor(broker={"url": f"mqtt://127.0.0.1:{free_port()}"})) == {"broker"}
    with Mosquitto("allow_anonymous false\n") as broker:
        assert "authorized" in doctor(broker={"url": broker.url})["broker"].detail


def test_taken_ports_and_a_full_dev_shm_fail(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 << 20))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        broker = {"url": f"mqtt://{address}", "embedded": True}
        found = doctor(broker=broker, metrics={"listen": address})
    assert failures(found) == {"broker", "metrics", "/dev/shm"}
    monkeypatch.setattr(segments, "FOLDER", "/dev/shm/absent")
    assert "tmpfs" in doctor()["/dev/shm"].mend


def test_a_wrong_config_is_a_finding(doctor):
    (found,) = doctor(polcy="fifo").values()
    assert found.verdict == "fail" and "did you mean 'policy'" in found.detail


def test_a_socket_that_cannot_be_had_fails():
    Path("file").touch()
    for table in ({"group": "no-such"}, {"path": "gone/s"}, {"path": "file"}, {"path": "s" * 108}):
        assert endpoints.check_socket(Config.model_validate({"socket": table})).verdict == "fail"
    assert endpoints.check_socket(Config.model_validate({"socket": {"path": "s"}})).verdict == "ok"


def test_no_gpu_fails_only_if_the_config_asks_for_one(doctor, run, monkeypatch):
    assert failures(doctor(device={"id": f"cuda:{GPU}"})) == {"driver"}

    def absent(*_, **__):
        raise probe.ProbeFailed("no driver")

    monkeypatch.setattr(runner, "describe_gpu", absent)
    monkeypatch.setattr(runner, "check_frameworks", lambda *_: [])
    done = run("doctor")
    assert done.code == 0 and "WARN  driver        no usable GPU (no driver)" in done.out
    assert "schedd will run its own" in done.out


def test_an_old_driver_and_failing_gates_are_told_apart(doctor, monkeypatch):
    monkeypatch.setattr(runner, "describe_gpu", lambda *_, **__: load_record("orin"))
    found = doctor(device={"id": f"cuda:{GPU}"})
    assert found["CUDA"].verdict == "fail" and "JetPack 7" in found["CUDA"].mend
    assert found["gates"].verdict == "warn" and "no usable GPU" in found["gates"].detail
    assert found["MIG"].verdict == "ok"


def test_a_framework_that_cannot_use_the_gpu_fails():
    config = Config.model_validate({"workloads": {"a": {"model": "a.pt2"}}})
    (found,) = check_frameworks(config, GPU)
    assert found.verdict == "fail" and "cannot use this GPU" in found.detail


def test_the_gate_test_has_a_timeout_and_spares_a_daemon(monkeypatch):
    config = Config.model_validate({"device": {"id": f"cuda:{GPU}"}})
    monkeypatch.setattr(probe, "TIMEOUT_S", 0.01)
    (found,) = gpu.check_gates(config)
    assert "did not answer" in found.detail
    with gpu_lock(GPU):
        assert [found.verdict for found in gpu.check_gates(config)] == ["skip"]


@pytest.mark.parametrize("card", ["h100", "thor"])
def test_mig_is_only_read(card):
    config = rig.config(rig.LAYOUTS[card][0])
    with rig.rigged(card) as machine:

        def check(config, root):
            machine.card.root = root
            with machine.unchanged():
                found = gpu.check_mig(config, capable=True)
            machine.card.root = True
            return found

        assert "needs root, which this user is not" in check(Config(), root=False).detail
        assert [check(config, root).verdict for root in (True, False)] == ["warn", "fail"]
        assert "partition apply" in check(config, root=False).mend
        assert check(rig.config({"a": "9g.90gb"}), root=True).verdict == "fail"
        rig.apply.apply_layout(rig.Gpu(0), config.partitions)
        assert check(config, root=False).verdict == "ok"
        assert "partition reset" in check(Config(), root=True).mend


def test_clocks(nvml, monkeypatch, tmp_path):  # noqa: F811
    assert clocks.check_gpu_clocks(0).verdict == "skip"
    nvml(DeviceGetClockInfo=1980, DeviceGetMaxClockInfo=1980)
    assert clocks.check_gpu_clocks(0).verdict == "ok"
    nvml(DeviceGetClockInfo=345)
    assert "--lock-gpu-clocks=1980,1980" in clocks.check_gpu_clocks(0).mend
    monkeypatch.setattr(jetson, "clocks_locked", lambda: False)
    assert "jetson_clocks" in clocks.check_gpu_clocks(0).mend
    nvml(DeviceGetCurrentClocksEventReasons=pynvml.nvmlClocksEventReasonHwThermalSlowdown)
    assert "hardware thermal" in clocks.check_gpu_clocks(0).detail

    monkeypatch.setattr(clocks, "CPUFREQ", tmp_path)
    (tmp_path / "policy0").mkdir()
    for governor, verdict in (("schedutil", "warn"), ("performance", "ok")):
        (tmp_path / "policy0/scaling_governor").write_text(f"{governor}\n")
        assert clocks.check_cpu_clocks().verdict == verdict


def test_a_request_is_as_large_as_its_largest_frame():
    image = {"resize": "crop", "frames": {"format": "rgb", "width": 1920, "height": 1080}}
    workloads = {"see": model("mlp", (1, 8, 8, 3), "uint8", image=image)}
    payloads = payloads_of(Config.model_validate({"workloads": workloads}), None)
    assert payloads["see"].request_bytes == 1920 * 1080 * 3 + 6 * 4
