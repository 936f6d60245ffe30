"""Shared-memory segments that clients make for schedd.

They are read and written with system calls, never mapped: a client that shrinks its segment
would otherwise kill the reader with SIGBUS.
"""

import contextlib
import os
import secrets
import stat
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np

from schedd.protocol.messages import Place
from schedd.tensors import Array, TensorSpec, pack

FOLDER = "/dev/shm"


def prefix(node: str, client: str) -> str:
    """How the path of each of a client's segments starts. No name holds a dot."""
    return f"{FOLDER}/schedd.{node}.{client}."


class Segment:
    """A new one, of this process's own."""

    def __init__(self, prefix: str, size: int) -> None:
        self.name = secrets.token_hex(8)
        self.path = prefix + self.name
        # Made this way, it is removed even if this process is killed.
        memory = SharedMemory(Path(self.path).name, create=True, size=max(size, 1))
        memory.close()
        self.remove = weakref.finalize(self, memory.unlink)

    def write(self, arrays: Mapping[str, Array]) -> tuple[dict[str, Place], int]:
        return write_all(arrays, Place(self.path, 0))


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


def write_all(arrays: Mapping[str, Array], start: Place) -> tuple[dict[str, Place], int]:
    """Where each array went, and where the last one ends. The segment grows to hold them."""
    offsets, end = pack(map(TensorSpec.of, arrays.values()), start.offset)
    if arrays:
        with _opened(start.path, os.O_WRONLY) as (descriptor, _):
            for array, offset in zip(arrays.values(), offsets, strict=True):
                if os.pwrite(descriptor, np.asarray(array, order="C").data, offset) != array.nbytes:
                    raise OSError(0, "shared memory is full", start.path)
    return {name: Place(start.path, at) for name, at in zip(arrays, offsets, strict=True)}, end
