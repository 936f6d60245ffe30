"""Room for the file descriptors that jobs bring: connections, segments and spools."""

import fcntl
import os
import resource
from pathlib import Path

_RESERVED = 8192


def reserve_descriptors() -> None:
    """Grows the kernel's table of them now.

    It doubles when it is full, and in a process with threads that stalls the call for 5 to 30 ms.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Path(os.devnull).open() as any_file:
        os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD_CLOEXEC, min(limit, _RESERVED) // 2))


def lift_descriptor_limit() -> None:
    """A full queue of spools passes 1,024. Children inherit it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
