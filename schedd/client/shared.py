"""A client's shared memory: arrays that the caller fills in place, and scratch segments."""

import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from schedd.protocol import segments
from schedd.protocol.segments import Segment
from schedd.protocol.shm_encoding import Handle, Position
from schedd.tensors import Array, TensorSpec


class SharedTensors:
    def __init__(self, node: str, client: str) -> None:
        self._prefix = segments.prefix(node, client)
        self._mapped: weakref.WeakKeyDictionary[mmap.mmap, tuple[Segment, int]]
        self._mapped = weakref.WeakKeyDictionary()
        self._spare: list[Segment] = []

    def new_array(self, spec: TensorSpec) -> Array:
        """Its segment lasts as long as it, or any view of it, does."""
        segment = Segment(self._prefix, spec.nbytes)
        with Path(segment.path).open("r+b") as file:
            # Fails now if /dev/shm is full. A later write would die of SIGBUS.
            os.posix_fallocate(file.fileno(), 0, max(spec.nbytes, 1))
            memory = mmap.mmap(file.fileno(), 0)
        array = spec.view(memory, 0)
        self._mapped[memory] = segment, array.ctypes.data
        return array

    def handle_of(self, array: Array) -> Handle | None:
        """None unless the array lies, in one piece, in memory from `new_array`."""
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if not (
            isinstance(owner, mmap.mmap) and owner in self._mapped and array.flags.c_contiguous
        ):
            return None
        segment, start = self._mapped[owner]
        return Handle.of(array, segment.name, array.ctypes.data - start)

    def take_scratch(self) -> Segment:
        return self._spare.pop() if self._spare else Segment(self._prefix, 0)

    def give_back(self, scratch: Segment) -> None:
        """Only once its job has an outcome. Until then the daemon may write to it."""
        self._spare.append(scratch)

    def stage(
        self, inputs: Mapping[str, Array], scratch: Segment
    ) -> tuple[dict[str, Handle], Position]:
        """A handle for each input, copying those not yet shared, and the outputs' place."""
        handles = {name: handle for name, a in inputs.items() if (handle := self.handle_of(a))}
        private = {name: array for name, array in inputs.items() if name not in handles}
        places, end = scratch.write(private)
        handles |= {n: Handle.of(private[n], scratch.name, p.offset) for n, p in places.items()}
        return handles, Position(segment=scratch.name, offset=end)

    def close(self) -> None:
        for segment in [*self._spare, *(segment for segment, _ in self._mapped.values())]:
            segment.remove()
        self._spare.clear()
        self._mapped.clear()
