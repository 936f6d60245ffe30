"""Facts about this machine's CPU and RAM."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from schedd.errors import ScheddError
from schedd.system.processes import describe_exit

_COPY_BYTES = 256 << 20


def has_cores_to_spare() -> bool:
    """With fewer than four, polling would take the one that a client or the broker needs."""
    return len(os.sched_getaffinity(0)) >= 4


def last_level_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(size.read_text().strip().rstrip("K")) for size in sizes), default=0)


def peak_resident_bytes() -> int:
    """Not `ru_maxrss`, which starts from the peak of the process that started this one."""
    status = Path("/proc/self/status").read_text(errors="replace")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def available_bytes() -> int:
    """Counts the page cache as free, which CUDA's figure on an integrated GPU does not."""
    return int(psutil.virtual_memory().available)


def copy_gbps(threads: int) -> float:
    """Bytes read and written by a large copy. Blocks."""
    past_its_cache = max(last_level_cache_bytes(), 32 << 20)  # for each thread, each way
    arguments = map(str, (threads, min(past_its_cache, _COPY_BYTES // threads)))
    command = [sys.executable, "-P", "-m", "schedd.system.memory_copy", *arguments]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if child.returncode:
        raise ScheddError(f"the process that times a copy in RAM {describe_exit(child.returncode)}")
    return float(child.stdout.split()[-1])
