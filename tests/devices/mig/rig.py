"""Puts the stand-ins in place of the driver and the system, and writes configs for them."""

import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from schedd.config import Config
from schedd.devices.mig import apply, commands, state_file, systemd, thor
from schedd.devices.mig.gpu import Gpu
from tests.devices.mig.fake_card import Card
from tests.devices.mig.fake_host import Host
from tests.devices.mig.fake_nvml import Library

THOR_PAIR = {"display": {"profile": "2g.0gb+gfx", "graphics": True}, "control": "1g.0gb+me"}
# For each GPU with MIG: a layout, and another that keeps the instance of its first partition.
LAYOUTS = {
    "thor": (THOR_PAIR, {"display": "2g.0gb+gfx"}),
    "a100": ({"a": "3g.20gb", "b": "3g.20gb"}, {"a": "3g.20gb", "b": "2g.10gb", "c": "1g.5gb+me"}),
    "a30": ({"a": "2g.12gb", "b": "1g.6gb", "c": "1g.6gb"}, {"a": "2g.12gb", "b": "2g.12gb+me"}),
    "h100": ({"a": "4g.40gb", "b": "3g.40gb"}, {"a": "4g.40gb", "b": "1g.20gb", "c": "1g.10gb"}),
    "rtx": (
        {"a": {"sms": 90, "graphics": True}, "b": "2g.48gb"},
        {"a": "2g.48gb+gfx", "b": "1g.24gb-me", "c": "1g.24gb"},
    ),
}


def config(partitions):
    """A partition is a table, or just its profile's name."""
    tables = {n: {"profile": p} if isinstance(p, str) else p for n, p in partitions.items()}
    return Config.model_validate({"device": {"split": "mig"}, "partitions": tables})


def reset():
    return apply.apply_layout(Gpu(0), None)


@dataclass
class Rig:
    card: Card
    host: Host
    nvml: Library
    folder: Path

    def use_smi_only(self):
        self.nvml.unsupported |= {"Set", "Create", "Destroy", "ProfileInfo", "GetGpuInstances"}

    @contextmanager
    def unchanged(self):
        changes = list(self.card.changes)
        yield
        assert self.card.changes == changes


@contextmanager
def rigged(record_name):
    card = Card(record_name)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        rig = Rig(card, Host(card), Library(card), Path(folder))
        patch.setattr(pynvml, "nvmlLib", rig.nvml)
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        patch.setattr(commands, "subprocess", SimpleNamespace(**vars(subprocess)))
        patch.setattr(commands.subprocess, "run", rig.host.run)
        patch.setattr(systemd.os, "geteuid", lambda: 0 if card.root else 1000)
        patch.setattr(systemd, "OWN_CGROUP", rig.folder / "cgroup")
        patch.setattr(thor, "STALE_DISPLAY_CONF", rig.folder / "nvidia-unifiedgpudisp.conf")
        patch.setattr(state_file, "FOLDER", rig.folder / "receipts")
        patch.setattr(apply, "IDLE_WAIT_S", 0.0)
        patch.delenv("DISPLAY", raising=False)
        systemd.OWN_CGROUP.write_text("0::/user.slice/user-1000.slice/session-3.scope\n")
        yield rig
        assert card.open_clients == 0
