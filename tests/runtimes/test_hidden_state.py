"""A memory that schedd cannot keep for each client is refused, and randomness is not."""

import ctypes
import itertools
import queue
import threading

import numpy as np
import pytest
import torch

from schedd.errors import ScheddError
from schedd.runtimes.base import Source
from schedd.runtimes.pytorch import runtime as pytorch
from schedd.tensors import TensorSpec
from tests.direct import CPU

built = []
_SEEDS = itertools.count()


def load(name, **settings):
    built.clear()
    inputs = {"x": TensorSpec("float32", (1, 4))}
    source = Source(f"python:{__name__}:build", ".", inputs, {"name": name}, **settings)
    return pytorch.load(source, CPU)


def build(name):
    built.append(name)
    return globals()[name]()


def _totals():
    total = 0
    while True:
        total = total + (yield total)


def running_total():
    totals = _totals()
    next(totals)
    return lambda x: totals.send(x)


def bare_method():
    next(totals := _totals())
    return totals.send


class Delay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lock, self.line = threading.Lock(), queue.SimpleQueue()
        self.line.put(torch.zeros(1, 4))

    def forward(self, x):
        self.line.put(x.clone())
        return self.line.get()


class NoisyFilter:
    """It has a state that schedd sees, and draws numbers, beside the one in native memory."""

    def __init__(self):
        self.steps, self.mean = 0, ctypes.c_double()

    def infer(self, x):
        self.steps += 1
        self.mean.value = (self.mean.value + float(x.sum())) / 2
        return {"mean": self.mean.value * self.steps * np.ones(1), "noise": np.random.rand(4)}


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("running_total", r"totals \(generator\)"),
        ("bare_method", r"itself \(generator\)"),
        ("Delay", r"line \(SimpleQueue\)"),
        ("NoisyFilter", r"mean \(c_double\)"),
    ],
)
@pytest.mark.parametrize("example", [{}, {"x": [[1.0, 2.0, 3.0, 4.0]]}])
def test_a_native_memory_is_refused_by_name(name, where, example):
    with pytest.raises(ScheddError, match=f"remembers earlier inputs, probably in .*{where}"):
        load(name, example=example)


def locked():
    lock = threading.Lock()
    return lambda x: x * (1 + lock.locked())


def unseeded():
    return lambda x: x + np.random.default_rng().normal(size=4)


def native_noise(seed=0):
    """As a runtime's own generator is: every copy of the model draws the same numbers."""
    numbers = iter(np.random.default_rng(seed).normal(size=(999, 4)))
    return lambda x: x + next(numbers)


def other_noise():
    return native_noise(len(built))


def dice():
    """Its twin often throws the same."""
    throws = iter(np.random.default_rng(next(_SEEDS)).random(999) < 0.2)
    return lambda x: x * 0 + next(throws)


def test_dice_are_not_taken_for_a_memory():
    in_doubt = 0
    for _ in range(60):
        load("dice")
        in_doubt += len(built) == 2
    assert in_doubt > 15


def only_one():
    if len(built) > 1:
        raise OSError("the device is busy")
    return native_noise()


@pytest.mark.parametrize(
    ("name", "builds"),
    [("locked", 1), ("unseeded", 1), ("native_noise", 2), ("other_noise", 2), ("only_one", 2)],
)
def test_other_models_are_served_and_built_again_only_when_in_doubt(name, builds):
    assert list(load(name).outputs) == ["output"]
    assert len(built) == builds


class Library:
    """Numba's compiled functions lead to such an object."""

    __slots__ = ("handle",)

    def __getattr__(self, name):
        return lambda x: x * 2


def proxied():
    library = Library()
    return lambda x: library.double(x)


def test_a_model_may_hold_an_object_that_has_every_attribute():
    x = np.ones((1, 4), np.float32)
    np.testing.assert_array_equal(load("proxied").call({"x": x})["output"], 2 * x)
