"""A GPU's MIG state at one moment, as plain values."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from schedd.devices import DeviceRecord, MigProfile, Placement

# In place of a slice count: a compute instance that fills its GPU instance.
WHOLE = 0


@dataclass(frozen=True)
class Instance:
    """Where a partition's programs run: set CUDA_VISIBLE_DEVICES to `uuid`."""

    uuid: str
    profile: str
    graphics: bool
    own_memory: bool


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    graphics: bool = False

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"


@dataclass(frozen=True)
class MigDevice:
    """A compute instance, as every user can see it."""

    uuid: str
    instance_id: int
    # "3g.20gb", or "1c.3g.20gb" for a part of that. It drops a profile's "+gfx" or "+me".
    name: str
    # None where the driver will not say.
    processes: tuple[Process, ...] | None = ()

    @property
    def slices(self) -> int:
        part = re.match(r"([0-9]+)c\.", self.name)
        return int(part[1]) if part else WHOLE


@dataclass(frozen=True)
class PlacedProfile:
    """A GPU instance, wanted or present, with the slice counts of its compute instances."""

    profile: MigProfile
    placement: Placement | None
    compute: tuple[int, ...] = (WHOLE,)

    def is_at(self, present: "PlacedProfile") -> bool:
        return self.profile.id == present.profile.id and self.placement in (None, present.placement)

    def __str__(self) -> str:
        return f"{self.profile.name} at {self.placement}" if self.placement else self.profile.name


@dataclass(frozen=True)
class GpuInstance:
    id: int
    profile: MigProfile
    placement: Placement | None
    devices: tuple[MigDevice, ...] = ()

    @property
    def placed(self) -> PlacedProfile:
        slices = sorted(device.slices for device in self.devices)
        return PlacedProfile(self.profile, self.placement, tuple(slices))

    @property
    def processes(self) -> tuple[Process, ...]:
        return tuple(process for device in self.devices for process in device.processes or ())


class Mode(NamedTuple):
    enabled: bool
    pending: bool


@dataclass(frozen=True)
class Host:
    """What matters of the system around a Thor's GPU."""

    desktop: bool = False
    camera: bool = False
    holder_uuid: str | None = None
    # The context holder's and the camera service's, which a plan ends itself.
    service_pids: frozenset[int] = frozenset()
    stale_display_conf: bool = False


@dataclass(frozen=True)
class GpuState:
    name: str
    # None on a GPU without MIG.
    mode: Mode | None
    driver: str | None = None
    persistence: bool = False
    profiles: tuple[MigProfile, ...] = ()
    # Set when the profiles are a device record's, because the driver would not list them.
    record: str | None = None
    instances: tuple[GpuInstance, ...] = ()
    # Devices whose profile only root could tell.
    unidentified: tuple[MigDevice, ...] = ()
    # On the whole GPU, while MIG is off.
    processes: tuple[Process, ...] = ()
    host: Host = Host()
    # False once the driver has refused to list the GPU instances.
    privileged: bool = True

    @property
    def enabled(self) -> bool:
        return self.mode is not None and self.mode.enabled

    def instance_at(self, placed: PlacedProfile) -> GpuInstance | None:
        return next((found for found in self.instances if placed.is_at(found.placed)), None)


def freshly_booted(record: DeviceRecord) -> GpuState:
    """The recorded GPU with MIG off and, should it be a Jetson, its usual services running."""
    return GpuState(
        name=record.device_name,
        mode=Mode(enabled=False, pending=False) if record.mig_profile else None,
        profiles=tuple(record.mig_profile),
        record=record.name,
        host=Host(desktop=record.integrated, camera=record.integrated),
    )
