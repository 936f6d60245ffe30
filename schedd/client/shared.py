"""A client's shared memory: arrays that the caller fills in place, and scratch segments."""

import contextlib
import mmap
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from schedd.protocol import segments
from schedd.protocol.inputs import Inputs
from schedd.protocol.segments import Segment
from schedd.protocol.shm_encoding import FILE, ShmOffset, ShmTensor, Value
from schedd.tensors import Array, TensorSpec, decode_text
from schedd.transport.addresses import group_of


class _Mapping(mmap.mmap):
    segment: Segment
    address: int
    owner: "SharedTensors | None"


class Scratch(NamedTuple):
    """One job's at a time: for its outputs, for inputs that were copied, and for its proof."""

    segment: Segment
    proof: Segment | None

    @property
    def exists(self) -> bool:
        return self.segment.exists and (not self.proof or self.proof.exists)

    def remove(self) -> None:
        self.segment.remove()
        if self.proof:
            self.proof.remove()


class SharedTensors:
    def __init__(self, node: str, client: str, *, proves: bool) -> None:
        self._prefix, self._proves = segments.prefix(node, client), proves
        self._mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()
        self._spare: list[Scratch] = []
        self._group: int | None = None
        self._swept = False

    def share_like(self, socket: Path) -> None:
        """The group that may use the daemon's socket is the one through which it reads these."""
        with contextlib.suppress(OSError):
            self._group = group_of(socket)

    def new_array(self, spec: TensorSpec) -> Array:
        """Its segment lasts as long as it, or any view of it, does."""
        segment = self._new_segment(spec.nbytes)
        memory = _Mapping(segment.descriptor, 0)
        array = spec.view(memory, 0)
        memory.segment, memory.address, memory.owner = segment, array.ctypes.data, self
        self._mappings.add(memory)
        return array

    def handles_of(self, inputs: Inputs, check: bool) -> dict[str, Value]:
        """For those that lie, in one piece, in memory from `new_array` that others can open."""
        handles: dict[str, Value] = {}
        for name, array in inputs.items():
            if isinstance(array, bytes):
                continue
            memory = _mapping_of(array)
            if check and memory is not None and not memory.segment.exists:
                memory.owner = None
            if memory is not None and (place := self.place_of(array)):
                memory.segment.share_with(self._group)
                handles[name] = ShmTensor.of(array, *place, stable=True)
        return handles

    def place_of(self, array: Array) -> tuple[str, int] | None:
        """The segment and the offset that its handle would have, if it would get one."""
        memory = _mapping_of(array)
        if memory is None or memory.owner is not self or not array.flags.c_contiguous:
            return None
        whole = array.nbytes == len(memory)
        return memory.segment.name, 0 if whole else array.ctypes.data - memory.address

    def all_exist(self, inputs: Inputs) -> bool:
        mappings = (_mapping_of(each) for each in inputs.values() if not isinstance(each, bytes))
        return all(memory is None or memory.segment.exists for memory in mappings)

    def stage(
        self, inputs: Inputs, handles: dict[str, Value], check: bool
    ) -> tuple[Scratch, ShmOffset]:
        """Copies the inputs that have no handle yet, and adds theirs. Gives the outputs' offset."""
        scratch = self._take_scratch(check)
        segment, end = scratch.segment, 0
        segment.share_with(self._group)
        if scratch.proof:
            scratch.proof.share_with(self._group)
        if len(handles) < len(inputs):
            copied = {}
            for name, value in inputs.items():
                if isinstance(value, bytes):
                    copied[name] = np.frombuffer(value, np.uint8)
                elif value.dtype.kind == "S":
                    handles[name] = decode_text(value).tolist()
                elif name not in handles:
                    copied[name] = value
            offsets, end = segments.write_packed(segment.descriptor, copied)
            for name, offset in offsets.items():
                handles[name] = handle = ShmTensor.of(
                    copied[name], segment.name, offset, stable=True
                )
                if isinstance(inputs[name], bytes):
                    handle.dtype = FILE
        return scratch, ShmOffset(segment=segment.name, offset=end)

    def recycle(self, scratch: Scratch) -> None:
        """Only once its job has an outcome. Until then the daemon may write to it."""
        self._spare.append(scratch)

    def leave_parent(self) -> None:
        """In a forked child: the spare segments are still the parent's."""
        self._spare.clear()

    def close(self) -> None:
        for memory in self._mappings:
            memory.owner = None
            memory.segment.remove()
        while self._spare:
            self._spare.pop().remove()

    def _take_scratch(self, check: bool) -> Scratch:
        try:
            spare = self._spare.pop()
            while check and not spare.exists:
                spare.remove()
                spare = self._spare.pop()
            return spare
        except IndexError:
            segment = self._new_segment(0)
        proof = Segment(self._prefix, 0, segment.name + segments.PROOF) if self._proves else None
        return Scratch(segment, proof)

    def _new_segment(self, size: int) -> Segment:
        if not self._swept:  # a daemon of another user may not remove what this one's left
            self._swept = True
            segments.remove_abandoned()
        return Segment(self._prefix, size)


def _mapping_of(array: Array) -> _Mapping | None:
    memory: object = array.base
    while isinstance(memory, np.ndarray):
        memory = memory.base
    return memory if isinstance(memory, _Mapping) else None
