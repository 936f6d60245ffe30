"""The interface between a workload's thread and the device."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol

from schedd.budgets.residency import Kernel
from schedd.protocol.status import Execution
from schedd.runtimes.base import Model, Target
from schedd.worker.slot import Slot


class GatesUnusable(Exception):
    pass


class Prepared(NamedTuple):
    execution: Execution
    memory_bytes: int
    context_bytes: int = 0
    kernels: tuple[tuple[Kernel, float], ...] = ()


class Runner(Protocol):
    """Made and used by one thread, in this order."""

    target: Target
    cache_bytes: int

    def bind(self, model: Model, slot: Slot) -> None:
        """From here on `run` works. The slot holds trial inputs."""

    def prepare(self) -> Prepared:
        """Chooses how to launch and pause the model."""

    def run(self, *, pausable: bool = False, spin: bool = True) -> None:
        """Turns the slot's inputs into its outputs. If pausable, it waits at a shut gate."""

    def recover(self) -> bool:
        """After a failed run: whether the device can still be used."""


def longest_step_ms(run: Callable[[Callable[[], None]], None]) -> float:
    """The longest time between the calls that `run` makes, in the best of three runs."""

    def measure() -> float:
        marks = [time.monotonic()]
        run(lambda: marks.append(time.monotonic()))
        return max(b - a for a, b in pairwise([*marks, time.monotonic()])) * 1e3

    return min(measure() for _ in range(3))
