"""A model is served only if the serving path gives its runtime's own answers."""

import ctypes
import itertools

import numpy as np
import pytest

from schedd.errors import ScheddError
from schedd.runtimes.base import Model
from schedd.tensors import TensorSpec
from schedd.worker.cpu import CpuRunner
from schedd.worker.messages import WorkerSetup
from schedd.worker.proof import check_replay, prove
from schedd.worker.slot import ControlWords, Layout, Slot, new_slot_file
from schedd.worker.variant import Variant


class Scaling(Model):
    """A runtime that may copy an input once, as a GPU's does when it reads one on the CPU."""

    yields = False
    inputs = {"x": TensorSpec("float32", (4,)), "gain": TensorSpec("int32", (1,))}
    outputs = {"y": TensorSpec("float32", (4,)), "drawn": TensorSpec("int32", (1,))}

    def __init__(self, stale=None, draw=lambda: 0):
        self.stale, self.draw, self.copied = stale, draw, {}

    def call(self, inputs):
        return {
            "y": np.float32(inputs["x"] * (1 + inputs["gain"])),
            "drawn": np.int32([self.draw()]),
        }

    def bind(self, inputs, outputs):
        self.arrays = {
            name: np.frombuffer((ctypes.c_char * spec.nbytes).from_address(at[name]), spec.dtype)
            for specs, at in ((self.inputs, inputs), (self.outputs, outputs))
            for name, spec in specs.items()
        }

    def enqueue(self, between_ops=None):
        if self.stale:
            self.copied.setdefault(self.stale, self.arrays[self.stale].copy())
        for name, values in self.call(self.arrays | self.copied).items():
            self.arrays[name][:] = values


def variant_of(model):
    descriptor = new_slot_file()
    slot = Slot(descriptor, Layout.holding([model.inputs], [model.outputs]))
    runner = CpuRunner(WorkerSetup([], (0,), {}), None, ControlWords(descriptor))
    return Variant(model, runner, slot, slot.address)


@pytest.mark.parametrize("stale", ["x", "gain"])
@pytest.mark.parametrize("draws", [False, True])
def test_an_input_that_is_read_once_is_found_out(stale, draws):
    model = Scaling(stale, itertools.count().__next__ if draws else lambda: 0)
    with pytest.raises(ScheddError, match="another 'y' than the runtime's own call"):
        prove(variant_of(model))


@pytest.mark.parametrize("chance", [0.02, 0.2, 0.5])
def test_a_model_that_draws_one_of_two_values_is_served_but_not_replayed(chance):
    rng, replays_refused = np.random.default_rng(0), 0
    variant = variant_of(Scaling(draw=lambda: rng.random() < chance))
    for _ in range(100):
        prove(variant)
        try:
            check_replay(variant)
        except ScheddError:
            replays_refused += 1
    assert replays_refused
