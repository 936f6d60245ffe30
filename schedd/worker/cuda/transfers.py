"""Quicker ways to the GPU for large inputs: straight from a client's memory, or beside a job."""

import contextlib
import mmap
import os
from typing import Any, NamedTuple

import numpy as np

from schedd.protocol import segments
from schedd.protocol.messages import BufferRef
from schedd.system.cuda_driver import CudaError, call, cu
from schedd.worker.cuda.context import Context, pin

_WORTH_PINNING = 64 << 10
_MOST_SEGMENTS = 128
_MOST_BYTES = 512 << 20


class _Pinned(NamedTuple):
    descriptor: int
    memory: mmap.mmap
    address: int
    size: int


class PinnedSegments:
    """Clients' segments that keep coming back. Only the GPU reads them, which risks no SIGBUS."""

    def __init__(self) -> None:
        self._pinned: dict[int, _Pinned] = {}  # by inode, which is not reused while it is open
        self._seen: set[int] = set()
        self._wanted: list[BufferRef] = []

    def find(self, place: BufferRef, nbytes: int) -> int | None:
        inode = place.stable_inode
        if pinned := self._pinned.get(inode):
            return pinned.address + place.offset if place.offset + nbytes <= pinned.size else None
        if inode and nbytes >= _WORTH_PINNING:
            if inode in self._seen:
                self._wanted.append(place)
            elif len(self._seen) > 4 * _MOST_SEGMENTS:
                self._seen.clear()
            self._seen.add(inode)
        return None

    def catch_up(self) -> None:
        """Pinning takes longer than a copy, so it waits until the job has been answered."""
        while self._wanted:
            self.forget_removed()
            with contextlib.suppress(OSError, CudaError):  # then it is copied, as any other is
                self._pin(self._wanted.pop())

    def _pin(self, place: BufferRef) -> None:
        with segments.opened(place) as (descriptor, size):
            if (
                os.fstat(descriptor).st_ino == place.stable_inode
                and place.stable_inode not in self._pinned
                and len(self._pinned) < _MOST_SEGMENTS
                and 0 < size <= _MOST_BYTES - sum(each.size for each in self._pinned.values())
            ):
                memory = mmap.mmap(descriptor, size)
                address = np.frombuffer(memory, np.uint8).ctypes.data
                pin(address, size)
                self._pinned[place.stable_inode] = _Pinned(
                    os.dup(descriptor), memory, address, size
                )

    def forget_removed(self) -> None:
        for inode, pinned in list(self._pinned.items()):
            if not os.fstat(pinned.descriptor).st_nlink:
                call(cu.cuMemHostUnregister, self._pinned.pop(inode).address)
                os.close(pinned.descriptor)


class SideStream:
    """Uploads while the main stream's queued work goes on."""

    def __init__(self, context: Context, main: Any) -> None:
        self._main, self._side = main, context.new_stream(urgent=False)
        untimed = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._marked = call(cu.cuEventCreate, untimed | cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
        self._copied = call(cu.cuEventCreate, untimed)

    def mark(self) -> None:
        """The main stream's work up to here reads buffers that the next uploads will reuse."""
        call(cu.cuEventRecord, self._marked, self._main)

    def begin(self) -> None:
        call(cu.cuEventSynchronize, self._marked)

    def upload(self, to: int, host: int, nbytes: int) -> None:
        call(cu.cuMemcpyHtoDAsync, to, host, nbytes, self._side)

    def end(self) -> None:
        """The main stream's work from here on waits for the uploads."""
        call(cu.cuEventRecord, self._copied, self._side)
        call(cu.cuStreamWaitEvent, self._main, self._copied, 0)
