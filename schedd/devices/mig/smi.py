"""Thor's second route: `Nvml`'s MIG operations through nvidia-smi, as its owners use it."""

import re
from collections.abc import Container, Sequence

from schedd.devices import MigProfile, Placement
from schedd.devices.mig import commands
from schedd.devices.mig.errors import PrivilegeError
from schedd.devices.mig.state import WHOLE, GpuInstance, PlacedProfile

# nvidia-smi exits with NVML's error code.
_NO_PERMISSION, _NOT_FOUND = 4, 6
_PROFILE = re.compile(r"MIG (\S+) +(\d+) +\d+/(\d+) +([\d.]+) +\w+ +(\d+)")
_PLACEMENTS = re.compile(r"Profile ID +(\d+) Placements? *: \{([\d,]+)\}:(\d+)")
_INSTANCE = re.compile(r"MIG \S+ +(\d+) +(\d+) +(\d+):(\d+)")


class Smi:
    def __init__(self, index: int) -> None:
        self._gpu = ("-i", str(index))

    def profiles(self) -> list[MigProfile]:
        placements = {
            profile_id: tuple(Placement(int(start), int(size)) for start in starts.split(","))
            for profile_id, starts, size in _PLACEMENTS.findall(self._mig("-lgipp"))
        }
        return [
            MigProfile(
                name=name,
                id=int(profile_id),
                instances=int(instances),
                sms=int(sms),
                memory_mib=round(float(gib) * 1024),
                graphics="+gfx" in name,
                placements=placements.get(profile_id, ()),
            )
            for name, profile_id, instances, gib, sms in _PROFILE.findall(self._mig("-lgip"))
        ]

    def gpu_instances(self, profiles: Sequence[MigProfile]) -> list[GpuInstance]:
        by_id = {profile.id: profile for profile in profiles}
        rows = _INSTANCE.findall(self._mig("-lgi", accept=(0, _NOT_FOUND)))
        return [
            GpuInstance(int(instance_id), by_id[int(profile_id)], Placement(int(start), int(size)))
            for profile_id, instance_id, start, size in rows
        ]

    def enable_persistence(self) -> None:
        _smi(*self._gpu, "-pm", "1")

    def set_mode(self, enabled: bool) -> bool:
        # It ends with "All done." even when the mode is only pending.
        return "In use by another client" in _smi(*self._gpu, "-mig", str(int(enabled)))

    def create_instance(self, placed: PlacedProfile) -> None:
        # Each of Thor's profiles has one placement.
        self._mig("-cgi", str(placed.profile.id))

    def create_compute(self, instance: GpuInstance, slices: int) -> None:
        size = () if slices == WHOLE else (f"{slices}c.{instance.profile.size_name}",)
        self._mig("-gi", str(instance.id), "-cci", *size)

    def destroy_compute(self, instance: GpuInstance) -> None:
        self._mig("-gi", str(instance.id), "-dci")

    def destroy_instance(self, instance: GpuInstance) -> None:
        self._mig("-gi", str(instance.id), "-dgi")

    def _mig(self, *arguments: str, accept: Container[int] = (0,)) -> str:
        return _smi("mig", *self._gpu, *arguments, accept=accept)


def _smi(*arguments: str, accept: Container[int] = (0,)) -> str:
    try:
        return commands.run("nvidia-smi", *arguments, accept=accept)
    except commands.CommandError as error:
        if error.status == _NO_PERMISSION:
            raise PrivilegeError from None
        raise
