import os
import signal
import subprocess
import sys

import pynvml
import pytest

from schedd.config import Config
from schedd.devices.mig.nvml import Nvml
from schedd.devices.partitions.acquire import ensure_layout, find_layout
from schedd.errors import ScheddError
from tests.devices.mig.rig import LAYOUTS, config, reset

HALVES = config({"a": "3g.40gb", "b": "3g.40gb"})
WHOLE = config({"a": "7g.80gb"})


@pytest.mark.parametrize("gpu", LAYOUTS)
def test_apply_reapply_change_reboot_and_reset(rig_for, gpu):
    rig = rig_for(gpu)
    first, second = map(config, LAYOUTS[gpu])
    assert not Nvml(0).mig_enabled()

    made = ensure_layout(first)
    assert Nvml(0).mig_enabled()
    assert list(made) == list(first.partitions)
    assert {(i.uuid, i.profile) for i in made.values()} == {
        (i.computes[0].uuid, i.profile.name) for i in rig.card.instances
    }
    assert {instance.own_memory for instance in made.values()} == {gpu != "thor"}
    assert [i.graphics for i in made.values()].count(True) == (gpu in ("thor", "rtx"))

    with rig.unchanged():
        assert ensure_layout(first) == made

    changed = ensure_layout(second)
    assert [i.profile for i in changed.values()] == [p.profile for p in second.partitions.values()]
    assert len(rig.card.instances) == len(changed)
    assert next(iter(changed.values())) == next(iter(made.values()))

    rig.host.boot()
    with pytest.raises(ScheddError, match=r"not in place.*sudo schedd partition apply"):
        find_layout(second)
    assert ensure_layout(second).keys() == changed.keys()

    reset()
    assert (rig.card.layout, rig.card.pending, rig.host.holders) == ((False, []), False, [])
    with rig.unchanged():
        reset()


@pytest.mark.parametrize("gpu", LAYOUTS)
def test_an_unprivileged_process_finds_what_root_applied(rig_for, gpu):
    rig = rig_for(gpu)
    first, second = map(config, LAYOUTS[gpu])
    made = ensure_layout(first)
    rig.card.root = False
    with rig.unchanged():
        assert ensure_layout(first) == find_layout(first) == made
        with pytest.raises(ScheddError, match="needs root: run `sudo schedd partition apply"):
            ensure_layout(second)


def test_enabling_mig_needs_root(h100):
    h100.card.root = False
    with pytest.raises(ScheddError, match="could not turn MIG mode on: changing MIG needs root"):
        ensure_layout(HALVES)
    assert not h100.card.pending


def test_instances_made_by_hand_are_found_unprivileged_if_their_names_tell(h100):
    uuid = h100.card.split_by_hand("4g.40gb", 0, 4).computes[0].uuid
    h100.card.root = False
    assert ensure_layout(config({"a": "4g.40gb"}))["a"].uuid == uuid


def test_an_instance_that_may_not_draw_is_not_taken_on_trust(rig_for):
    card, wanted = rig_for("rtx").card, config({"a": "2g.48gb+gfx"})
    ensure_layout(wanted)
    card.instances.clear()
    card.split_by_hand("2g.48gb", 0, 2)
    card.root = False
    with pytest.raises(ScheddError, match=r"only root can tell.*sudo schedd partition apply"):
        find_layout(wanted)


def test_a_busy_instance_is_named_before_anything_is_destroyed(h100):
    ensure_layout(HALVES)
    pid = h100.card.launch("trainer", h100.card.instances[1].computes[0])
    for change in (lambda: ensure_layout(WHOLE), reset):
        with h100.unchanged(), pytest.raises(ScheddError, match=rf"at 4:4 .* trainer \(pid {pid}"):
            change()


@pytest.mark.parametrize("busy", [0, 1])
def test_of_two_alike_instances_the_busy_one_is_kept(h100, busy):
    ensure_layout(HALVES)
    compute = h100.card.instances[busy].computes[0]
    h100.card.launch("trainer", compute)
    assert ensure_layout(config({"x": "1g.10gb", "y": "3g.40gb"}))["y"].uuid == compute.uuid


def test_a_process_that_the_driver_does_not_list_costs_no_instance(h100, caplog):
    ensure_layout(HALVES)
    before = h100.card.layout
    h100.card.launch("trainer", h100.card.instances[1].computes[0])
    h100.nvml.unsupported.add("RunningProcesses")
    with pytest.raises(ScheddError, match="In use by another client\nThe GPU has the layout"):
        ensure_layout(WHOLE)
    assert h100.card.layout == before
    assert "does not say what runs on 3g.40gb" in caplog.text


def test_a_program_on_the_whole_gpu_is_named(h100):
    h100.card.launch("Xorg", graphics=True)
    with h100.unchanged(), pytest.raises(ScheddError, match="the GPU is in use by Xorg"):
        ensure_layout(HALVES)


def test_a_mode_that_a_monitor_blocks_is_not_left_for_the_next_reboot(h100):
    h100.card.monitored = True
    with pytest.raises(ScheddError, match=r"another client.*fuser"):
        ensure_layout(HALVES)
    assert (h100.card.enabled, h100.card.pending) == (False, False)


def test_a_mode_that_needs_a_reboot_stays_pending(rig_for):
    rig, wanted = rig_for("a100"), config({"a": "3g.20gb"})
    rig.card.needs_reboot = True
    with pytest.raises(ScheddError, match="reboot, then run this again"):
        ensure_layout(wanted)
    rig.host.boot()
    assert rig.card.enabled
    assert ensure_layout(wanted)["a"].profile == "3g.20gb"


def test_a_reset_that_needs_a_reboot_keeps_the_instances_until_then(h100):
    ensure_layout(HALVES)
    before, h100.card.needs_reboot = h100.card.layout, True
    with pytest.raises(ScheddError, match="reboot"):
        reset()
    assert (h100.card.layout, h100.card.pending) == (before, False)
    ensure_layout(HALVES)
    assert (h100.card.layout, h100.card.pending) == (before, True)


@pytest.mark.parametrize("computes", [(), (1,), (1, 2)])
def test_a_gpu_instance_is_kept_and_given_one_whole_compute_instance(h100, computes):
    instance = h100.card.split_by_hand("3g.40gb", 4, *computes)
    ensure_layout(config({"a": "3g.40gb"}))
    assert h100.card.instances == [instance]
    assert [compute.slices for compute in instance.computes] == [3]


def test_a_gpu_with_no_record_is_checked_once_its_mode_is_on(h100):
    h100.card.name = "NVIDIA H200"
    with pytest.raises(ScheddError, match=r"H200 has no profile '9g'.*3g.40gb"):
        ensure_layout(config({"a": "9g"}))
    assert not h100.card.enabled
    assert len(ensure_layout(HALVES)) == 2


def test_a_failed_rollback_says_so(h100):
    ensure_layout(HALVES)
    done = len(h100.card.changes)
    h100.card.faults = dict.fromkeys(range(done + 2, done + 9), pynvml.NVML_ERROR_GPU_IS_LOST)
    with pytest.raises(ScheddError, match=r"GPU is lost\nGoing back failed too.*\n.*between"):
        ensure_layout(WHOLE)


def test_ctrl_c_waits_for_the_change_to_end(h100, monkeypatch):
    set_mode = h100.card.set_mode

    def interrupted(enabled):
        os.kill(os.getpid(), signal.SIGINT)
        return set_mode(enabled)

    monkeypatch.setattr(h100.card, "set_mode", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ensure_layout(HALVES)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(find_layout(HALVES)) == 2


def test_only_split_mig_lets_the_daemon_change_mig(h100):
    ensure_layout(HALVES)
    with h100.unchanged(), pytest.raises(ScheddError, match='needs split = "mig"'):
        ensure_layout(Config())


def test_mig_is_not_enabled_where_there_is_none(rig_for, monkeypatch):
    rig_for("orin")
    assert not Nvml(0).mig_enabled()
    assert not Nvml(5).mig_enabled()

    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    with monkeypatch.context() as patch:
        patch.setattr(pynvml, "_LoadNvmlLibrary", no_library)
        assert not Nvml(0).mig_enabled()
        with pytest.raises(ScheddError, match="no NVIDIA driver"):
            find_layout(HALVES)


def test_importing_the_package_loads_no_driver():
    code = "import sys, schedd.devices.mig; print({'pynvml', 'cuda'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
