"""The check on memory that another process hands over to be mapped."""

import fcntl
import os


def is_sealed_at(descriptor: int, size: int) -> bool:
    """Memory that could shrink would crash its readers. Raises OSError if it can have no seals."""
    seals = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)
    return bool(seals & fcntl.F_SEAL_SHRINK) and os.fstat(descriptor).st_size == size
