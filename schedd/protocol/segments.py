"""Shared-memory segments that clients make for schedd.

They are read and written with system calls: a client that shrinks a mapped segment would kill
the reader with SIGBUS. Descriptors are kept, and checked against the path at each use.
"""

import contextlib
import fcntl
import os
import secrets
import stat
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from schedd.protocol.messages import BufferRef
from schedd.tensors import Array, TensorSpec, pack
from schedd.transport.spool import Spool

FOLDER = "/dev/shm"
HELD = "held-"  # starts the name of a segment that is in use only while its maker has it locked
PROOF = ".proof"  # ends the name of a file that holds a request, and that none can name
_MOST_KEPT = 192


def prefix(node: str, client: str) -> str:
    """How the path of each of a client's segments starts. No name holds a dot."""
    return f"{FOLDER}/schedd.{node}.{client}."


class File:
    """Closed when the last reference goes, so that one thread cannot close it under another."""

    descriptor = -1

    def __init__(self, path: str, flags: int) -> None:
        self.descriptor = os.open(path, flags | os.O_NONBLOCK, 0o600)
        self.inode = os.fstat(self.descriptor).st_ino

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


class Segment:
    """A new one, of this process's own. It is never cut short or replaced."""

    def __init__(self, prefix: str, size: int, name: str | None = None) -> None:
        self.name = name or HELD + secrets.token_hex(8)
        self.path = prefix + self.name
        self._file = File(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        self.descriptor = self._file.descriptor
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())
        self._group: int | None = None
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        # Fails now if /dev/shm is full. A later write to a mapping would die of SIGBUS.
        os.posix_fallocate(self.descriptor, 0, max(size, 1))

    @property
    def exists(self) -> bool:
        """Others may remove it, as logind does when its user logs out."""
        return os.fstat(self.descriptor).st_nlink > 0

    def share_with(self, group: int | None) -> None:
        if group != self._group:
            self._group = group
            os.fchmod(self.descriptor, 0o600)
            if group is not None:
                with contextlib.suppress(PermissionError):  # a daemon of this user needs no group
                    os.fchown(self.descriptor, -1, group)
                    os.fchmod(self.descriptor, 0o660)


def _remove(path: str, maker: int) -> None:
    if os.getpid() == maker:  # a forked child must leave it
        Path(path).unlink(missing_ok=True)


_kept: dict[tuple[str, bool], File] = {}


def open_checked(path: str, *, writable: bool) -> tuple[File, os.stat_result]:
    """Raises OSError unless it is a plain file that this process can open."""
    flags = os.O_RDWR if writable else os.O_RDONLY
    if path.startswith("/proc/"):  # a spool, which lasts for one job
        spool = File(path, flags)
        return spool, os.fstat(spool.descriptor)
    info = os.lstat(path)
    if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1:
        raise OSError(0, "it is a link or not a plain file", path)
    file = _kept.get((path, writable))
    if file is None or file.inode != info.st_ino:  # an open file's number is not given out again
        file = File(path, flags | os.O_NOFOLLOW)
        if file.inode != info.st_ino:
            raise OSError(0, "it was replaced just now", path)
        forget_removed()
        _kept[path, writable] = file
        for key in list(_kept)[:-_MOST_KEPT]:
            _kept.pop(key, None)
    return file, info


def forget_removed() -> None:
    """A removed segment's memory is freed only once no process has it open."""
    for key, file in list(_kept.items()):
        if not os.fstat(file.descriptor).st_nlink:
            _kept.pop(key, None)


def forget_all() -> None:
    _kept.clear()


def remove_abandoned() -> None:
    """Removes the segments whose makers have died, as far as this user may."""
    for path in Path(FOLDER).glob(f"schedd.*.*.{HELD}*"):
        with contextlib.suppress(OSError):
            file = File(str(path), os.O_RDONLY | os.O_NOFOLLOW)
            if os.fstat(file.descriptor).st_size:  # an empty one is yet to be locked
                fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def use_up(path: str, content: bytes) -> os.stat_result:
    """Raises OSError unless the file starts with that, which it then no longer does."""
    file, info = open_checked(path, writable=True)
    if os.pread(file.descriptor, len(content), 0) != content:
        raise OSError(0, "it holds something else, or was used before", path)
    os.pwrite(file.descriptor, b"\0", 0)
    return info


@contextlib.contextmanager
def opened(ref: BufferRef) -> Iterator[tuple[int, int]]:
    """A read-write descriptor, which is not the caller's to close, and the file's size."""
    file, info = open_checked(ref.path, writable=True)
    if ref.stable_inode not in (0, info.st_ino):
        raise OSError(0, "it was replaced, although its handle said stable", ref.path)
    yield file.descriptor, info.st_size


def read_into(array: Array, ref: BufferRef) -> None:
    file, _ = open_checked(ref.path, writable=False)
    read_at(file.descriptor, array, ref.offset)


def read_at(descriptor: int, array: Array, offset: int) -> None:
    if array.size and os.preadv(descriptor, [array.data], offset) != array.nbytes:
        raise OSError("a segment ends before its tensor does")


def write_at(descriptor: int, array: Array, offset: int) -> None:
    """The file grows to hold it."""
    if os.pwrite(descriptor, np.asarray(array, order="C").data, offset) != array.nbytes:
        raise OSError("shared memory is full")


def write_packed(descriptor: int, arrays: Mapping[str, Array]) -> tuple[dict[str, int], int]:
    """Each array's offset, and where the last one ends. The file grows to hold them."""
    offsets, end = pack(map(TensorSpec.of, arrays.values()))[0], 0
    for array, offset in zip(arrays.values(), offsets, strict=True):
        write_at(descriptor, array, offset)
        end = offset + array.nbytes if array.size else end  # an empty one does not grow the file
    return dict(zip(arrays, offsets, strict=True)), end


def spooled(arrays: Mapping[str, Array]) -> tuple[Spool, dict[str, BufferRef]]:
    """A new spool that ends with the last of them, and their places for as long as it is kept."""
    spool = Spool()
    offsets, _ = write_packed(spool.descriptor, arrays)
    return spool, {name: BufferRef(spool.path, at) for name, at in offsets.items()}
