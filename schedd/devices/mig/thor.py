"""What is known of MIG on Jetson Thor, from NVIDIA's notes and from owners' reports."""

from collections.abc import Collection
from pathlib import Path

from schedd.devices import MigProfile
from schedd.devices.mig.state import GpuState
from schedd.errors import ScheddError

# Profiles go by id, since the driver drops "+gfx" and "+me" from some of its names.
RECOMMENDED = frozenset({83, 78})
HANGING = frozenset({80, 81})
NEEDS_HOLDER = 78
# The driver lists 6.
CUDA_SMS = {78: 8}

STALE_DISPLAY_CONF = Path("/etc/modprobe.d/nvidia-unifiedgpudisp.conf")
_FIRST_DRIVER = 595
ADVICE = "NVIDIA recommends 2g.0gb+gfx with 1g.0gb+me"


def is_thor(device_name: str) -> bool:
    return "Thor" in device_name.split()


def check_release(state: GpuState) -> None:
    if state.mode is None or (state.driver and int(state.driver.split(".")[0]) < _FIRST_DRIVER):
        raise ScheddError(
            f"MIG on Thor needs JetPack 7.2 (Jetson Linux r39.2, driver R{_FIRST_DRIVER}), and "
            f'this one has {state.driver or "an older release"}: upgrade, or set split = "green"'
        )
    listed = {profile.id for profile in state.profiles if state.enabled}
    if state.host.stale_display_conf and not listed >= RECOMMENDED:
        raise ScheddError(
            f"{STALE_DISPLAY_CONF}, left by an upgrade from r38, hides Thor's 1g and 2g profiles: "
            "remove it and reboot"
        )


def check_together(profiles: Collection[MigProfile]) -> None:
    if sum(not profile.graphics for profile in profiles) > 1:
        raise ScheddError(f"Thor runs at most two instances, and one of two must be +gfx: {ADVICE}")


def warnings(profiles: Collection[MigProfile]) -> list[str]:
    return [
        "MIG on Thor is a technology preview. VIC, PVA and OFA reportedly stop working while it "
        "is on: check your camera and vision pipelines",
        "Thor's instances share memory and its bandwidth",
        *(
            f"{profile.name} is little tried on Thor: {ADVICE}"
            for profile in profiles
            if profile.id not in RECOMMENDED
        ),
    ]
