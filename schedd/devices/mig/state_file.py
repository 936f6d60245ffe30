"""Tells unprivileged processes what root saw of the instances.

Anyone can list MIG devices, but their names drop "+gfx" and "+me" and give no placement. So each
apply leaves the rest in /run, which a reboot clears along with the instances.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from schedd.devices import MigProfile
from schedd.devices.mig.state import GpuInstance, GpuState, MigDevice

FOLDER = Path("/run/schedd-mig")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MigStateFile:
    profiles: tuple[MigProfile, ...]
    instances: tuple[GpuInstance, ...]


_FORMAT = TypeAdapter(MigStateFile)


def write(gpu_index: int, state: GpuState) -> None:
    if not state.privileged:
        return
    path, saved = _path(gpu_index), MigStateFile(state.profiles, state.instances)
    try:
        if not state.instances:
            path.unlink(missing_ok=True)
            return
        FOLDER.mkdir(exist_ok=True)
        FOLDER.chmod(0o755)
        draft = path.with_suffix(".new")
        draft.write_bytes(_FORMAT.dump_json(saved))
        draft.chmod(0o644)
        draft.replace(path)
    except OSError as error:
        log.warning("other users may not find the MIG instances: %s", error)


def read(gpu_index: int, devices: Sequence[MigDevice]) -> MigStateFile | None:
    """None unless there is one, and it is about exactly these devices."""
    try:
        saved = _FORMAT.validate_json(_path(gpu_index).read_bytes())
    except (OSError, ValidationError):
        return None
    noted = [device for instance in saved.instances for device in instance.devices]
    return saved if _identities(noted) == _identities(devices) else None


def _identities(devices: Sequence[MigDevice]) -> set[tuple[str, int, str]]:
    return {(device.uuid, device.instance_id, device.name) for device in devices}


def _path(gpu_index: int) -> Path:
    return FOLDER / f"gpu{gpu_index}.json"
