"""Shared-memory segments that clients make for schedd.

They are read and written with system calls, never mapped: a client that shrinks its segment
would otherwise kill the reader with SIGBUS.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from schedd.protocol.messages import Place
from schedd.tensors import Array

FOLDER = "/dev/shm"


def prefix(node: str, client: str) -> str:
    """How the path of each of a client's segments starts. No name holds a dot."""
    return f"{FOLDER}/schedd.{node}.{client}."


@contextlib.contextmanager
def _opened(path: str, mode: int) -> Iterator[tuple[int, int]]:
    descriptor = os.open(path, mode | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1:
            raise OSError(0, "it is a link or not a plain file", path)
        yield descriptor, info.st_size
    finally:
        os.close(descriptor)


def size(path: str, *, writable: bool) -> int:
    with _opened(path, os.O_RDWR if writable else os.O_RDONLY) as (_, length):
        return length


def read_into(array: Array, place: Place) -> None:
    with _opened(place.path, os.O_RDONLY) as (descriptor, _):
        if os.preadv(descriptor, [array.data], place.offset) != array.nbytes:
            raise OSError(0, "it ends before the tensor does", place.path)


def write(array: Array, place: Place) -> None:
    """Grows the segment if the array ends beyond it."""
    with _opened(place.path, os.O_WRONLY) as (descriptor, _):
        if os.pwrite(descriptor, array.data, place.offset) != array.nbytes:
            raise OSError(0, "shared memory is full", place.path)
