"""Keeps the libraries that a job runs in RAM, so that it never waits for the disk."""

import ctypes
import re
import sys
from pathlib import Path

import psutil

MOST_BYTES = 64 << 20
_ON_FAULT = 1  # pages are locked if they are resident or once they are used, and none is read in
_LIBRARY = re.compile(r"\.so(\.[0-9]+)*$")


def lock_libraries() -> None:
    """As far as RLIMIT_MEMLOCK allows, and the smallest first.

    The largest hold GPU code that only a load reads, and a Jetson needs that memory back.
    """
    python, mlock2 = str(Path(sys.executable).resolve()), ctypes.CDLL(None).mlock2
    mlock2.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
    try:
        maps = psutil.Process().memory_maps(grouped=False)
    except (OSError, psutil.Error):  # a kernel may be built without smaps
        return
    code = [each for each in maps if each.path == python or _LIBRARY.search(each.path)]
    left = MOST_BYTES
    for each in sorted(code, key=lambda each: each.rss):
        if each.rss and (left := left - each.rss) >= 0:
            start, end = (int(address, 16) for address in each.addr.split("-"))
            mlock2(start, end - start, _ON_FAULT)
