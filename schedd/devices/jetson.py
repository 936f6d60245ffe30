"""What a Jetson tells through files, and NVML does not. Each answer is None on other machines."""

import contextlib
import re
from pathlib import Path

NVPMODEL_STATUS = Path("/var/lib/nvpmodel/status")
DEVFREQ = Path("/sys/class/devfreq")
_GPU_CLOCK = re.compile(r"gpu-gpc-[0-9]+|.*\.(gpu|ga10b|gv11b)")


def nvpmodel_mode() -> int | None:
    with contextlib.suppress(OSError):
        if mode := re.search(rb"pmode:([0-9]+)", NVPMODEL_STATUS.read_bytes()):
            return int(mode[1])
    return None


def clocks_locked() -> bool | None:
    """`jetson_clocks` locks a clock by raising its minimum to its maximum."""
    with contextlib.suppress(OSError):
        if clocks := [path for path in DEVFREQ.iterdir() if _GPU_CLOCK.fullmatch(path.name)]:
            return all(
                (clock / "min_freq").read_bytes() == (clock / "max_freq").read_bytes()
                for clock in clocks
            )
    return None
