"""A workload's control words and tensors, in memory that the daemon and the worker both map.

It is an unnamed file, so nothing is left behind however the two end. The first page holds the
words, the tensors follow, and results that have no fixed size come last.
"""

import mmap
import os
import time
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

from schedd.tensors import Array, Arrays, Specs, TensorSpec, pack, total_bytes

GATE_OPEN = 1
LENT_BYTES = 1 << 20  # outputs this large are lent from the slot, so no job is chained to theirs
_POLL_S = 50e-6
_SPILL_STEP = 256 << 10  # results of like sizes share a mapping, which is slow to make


class ControlWords:
    """Words that the GPU polls, each on a cache line of its own."""

    GATE, EXPECTING, CANCEL = 0, 128, 256  # offsets in bytes

    def __init__(self, descriptor: int) -> None:
        memory = mmap.mmap(descriptor, mmap.PAGESIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data
        self._words = memoryview(memory).cast("I")

    def set(self, word: int, value: bool) -> None:
        self._words[word // 4] = value

    def is_set(self, word: int) -> bool:
        return bool(self._words[word // 4])

    def wait_at_gate(self) -> None:
        while self._words[self.GATE] != GATE_OPEN:
            time.sleep(_POLL_S)


def new_slot_file() -> int:
    descriptor = os.memfd_create("schedd-slot")
    os.ftruncate(descriptor, mmap.PAGESIZE)
    ControlWords(descriptor).set(ControlWords.GATE, True)
    return descriptor


class Layout(msgspec.Struct, frozen=True):
    """Each tensor's offset, which leaves it room for its largest shape."""

    inputs: dict[str, int]
    outputs: dict[str, int]
    size: int
    aside: dict[str, int] = {}  # for small outputs, while a chained job runs

    @staticmethod
    def holding(
        inputs: Iterable[Specs], outputs: Iterable[Specs], *, chains: bool = False
    ) -> "Layout":
        sides, end = [], mmap.PAGESIZE
        for variants in map(list, (inputs, outputs)):
            largest = {
                name: max((v[name] for v in variants if name in v), key=lambda spec: spec.nbytes)
                for name in variants[0]
            }
            offsets, end = pack(largest.values(), end)
            sides.append(dict(zip(largest, offsets, strict=True)))
        if not chains or total_bytes(largest) >= LENT_BYTES:
            return Layout(sides[0], sides[1], end)
        offsets, end = pack(largest.values(), end)
        return Layout(sides[0], sides[1], end, dict(zip(largest, offsets, strict=True)))


class Slot:
    def __init__(self, descriptor: int, layout: Layout, *, lazily: bool = False) -> None:
        """`lazily` suits the daemon, which never touches large inputs."""
        self._descriptor, self.layout = descriptor, layout
        os.ftruncate(descriptor, layout.size)
        flags = mmap.MAP_SHARED | (0 if lazily else mmap.MAP_POPULATE)
        self._memory = mmap.mmap(descriptor, layout.size, flags)
        self.address: int = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._with_spill: mmap.mmap | None = None

    def inputs(self, specs: Specs, row: int = 0) -> dict[str, Array]:
        """The jobs of a batch lie one after another, and `row` counts them."""
        return self._views(self.layout.inputs, specs, row)

    def outputs(self, specs: Specs, row: int = 0) -> dict[str, Array]:
        return self._views(self.layout.outputs, specs, row)

    def aside(self, specs: Specs) -> dict[str, Array]:
        return self._views(self.layout.aside, specs, 0)

    def write(self, inputs: Arrays, row: int = 0) -> None:
        for name, array in inputs.items():
            offset = self.layout.inputs[name] + row * array.nbytes
            np.ndarray(array.shape, array.dtype, self._memory, offset)[...] = array

    def spill(self, results: Arrays) -> dict[str, TensorSpec]:
        specs = {name: TensorSpec.of(array) for name, array in results.items()}
        os.ftruncate(self._descriptor, self._spill_layout(specs)[1])
        for name, array in self.spilled(specs).items():
            array[...] = results[name]
        return specs

    def spilled(self, specs: Specs) -> dict[str, Array]:
        offsets, end = self._spill_layout(specs)
        if (memory := self._with_spill) is None or len(memory) != end:
            memory = self._with_spill = mmap.mmap(self._descriptor, end)
        return {n: s.view(memory, at) for (n, s), at in zip(specs.items(), offsets, strict=True)}

    def _spill_layout(self, specs: Specs) -> tuple[list[int], int]:
        start = self.layout.size
        offsets, end = pack(specs.values(), start)
        return offsets, start + ((end - start) // _SPILL_STEP + 1) * _SPILL_STEP

    def _views(self, offsets: Mapping[str, int], specs: Specs, row: int) -> dict[str, Array]:
        return {
            name: spec.view(self._memory, offsets[name] + (row and row * spec.nbytes))
            for name, spec in specs.items()
        }
