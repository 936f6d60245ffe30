"""A workload's gate and tensors, in memory that the daemon and the worker both map.

It is an unnamed file, so nothing is left behind however the two end.
"""

import mmap
import os
import time

import numpy as np

from schedd.tensors import Specs, pack

GATE_OPEN = 1
_POLL_S = 50e-6


class Slot:
    def __init__(self, descriptor: int, inputs: Specs, outputs: Specs) -> None:
        # The gate has a page to itself, since the GPU polls it.
        input_offsets, input_end = pack(inputs.values(), mmap.PAGESIZE)
        output_offsets, self.size = pack(outputs.values(), input_end)
        self.input_offsets = dict(zip(inputs, input_offsets, strict=True))
        self.output_offsets = dict(zip(outputs, output_offsets, strict=True))
        self.input_bytes = range(mmap.PAGESIZE, input_end)
        self.output_bytes = range(output_offsets[0], self.size)

        os.ftruncate(descriptor, self.size)
        memory = mmap.mmap(descriptor, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.inputs = {n: s.view(memory, self.input_offsets[n]) for n, s in inputs.items()}
        self.outputs = {n: s.view(memory, self.output_offsets[n]) for n, s in outputs.items()}
        self._gate = np.frombuffer(memory, np.uint32, 1)
        self.address: int = self._gate.ctypes.data
        self.set_gate(is_open=True)

    def set_gate(self, *, is_open: bool) -> None:
        self._gate[0] = GATE_OPEN if is_open else 0

    def wait_at_gate(self) -> None:
        while self._gate[0] != GATE_OPEN:
            time.sleep(_POLL_S)

    def addresses(self, base: int) -> tuple[dict[str, int], dict[str, int]]:
        """Where the inputs and outputs lie in a copy of the slot that starts at `base`."""
        return (
            {name: base + offset for name, offset in self.input_offsets.items()},
            {name: base + offset for name, offset in self.output_offsets.items()},
        )
