"""Refuses a model that remembers its inputs where schedd cannot reach, as in an OpenCV tracker.

Its answers would depend on the trial runs, and on other clients' jobs.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from schedd.errors import ScheddError
from schedd.runtimes.base import Model
from schedd.runtimes.pytorch.state import ModuleState
from schedd.samples import Samples
from schedd.tensors import Arrays, is_alike

_Run = Callable[[int], Arrays]  # a new client's first job, on the sample with this seed
_USUAL, _OTHER = 1, 2
_OPENING = (_USUAL, _OTHER, _USUAL, _OTHER)
_ROUNDS = 4  # with these, one load in 10,000 would take the worst of dice for a memory
_ROUNDING = 1e-4
_MOST_NAMED = 3


def check_no_hidden_state(model: Model, load_again: Callable[[], Any], samples: Samples) -> None:
    """`model` has just been loaded."""
    if not (isinstance(model.inner, ModuleState) and model.inner.opaque):
        return
    run = functools.partial(_run, model, samples)
    opening = [run(seed) for seed in _OPENING]
    if all(map(_is_same, opening[:2], opening[2:])):
        return
    remembers = False
    with contextlib.suppress(Exception):  # its factory may take something that only one can have
        remembers = _remembers(run, opening, functools.partial(_run, load_again(), samples))
    gc.collect()
    torch.cuda.empty_cache()  # or the twin's memory would be measured as the model's
    if remembers:
        suspects = " or ".join(model.inner.opaque[:_MOST_NAMED])
        raise ScheddError(
            f"it remembers earlier inputs, probably in {suspects}, which cannot be kept for each "
            "client: keep those values in arrays or tensors, or move that object to the client"
        )


def _remembers(run: _Run, opening: Sequence[Arrays], twin: _Run) -> bool:
    """It may only be random, unless its twin agrees with it just as long as their pasts do."""

    def after(each: _Run, past: int) -> Arrays:
        return [each(seed) for seed in (past, past, past, _OTHER)][-1]

    return (
        all(map(_is_same, opening, map(twin, _OPENING)))
        and all(_is_same(run(seed), twin(seed)) for seed in (_USUAL, _OTHER) * _ROUNDS)
        and not any(_is_same(after(run, _USUAL), after(twin, _OTHER)) for _ in range(_ROUNDS))
    )


def _run(model: Model, samples: Samples, seed: int) -> Arrays:
    def call(inputs: Arrays) -> Arrays:
        model.inner.restore(None)
        with model.randomness.seeded(0, trial=True):
            results = model.call(inputs) or {}
        return {name: each.copy() for name, each in results.items() if name not in model.readings}

    return samples.run(call, model.inputs, seed)


def _is_same(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(is_alike(one[n], other[n], _ROUNDING) for n in one)
