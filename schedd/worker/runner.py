"""The interface between a workload's thread and the device."""

# ruff: noqa: B027
import time
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from schedd.admission.residency import Kernel
from schedd.protocol.messages import BufferRef
from schedd.protocol.status import Execution
from schedd.runtimes.base import Target
from schedd.worker.slot import Slot

if TYPE_CHECKING:
    from schedd.worker.cuda.transfers import SideStream
    from schedd.worker.variant import Variant

BetweenOps: TypeAlias = Callable[[], None] | None
Paced: TypeAlias = Callable[[BetweenOps], object]  # work that can call back between its steps


class GatesUnusable(Exception):
    pass


class Prepared(NamedTuple):
    execution: Execution
    run_ms: float
    kernels: tuple[tuple[Kernel, float], ...] = ()


class Stopwatch:
    """Marks moments in a device's work. This one is for a device that works in the thread."""

    def __init__(self, marks: int) -> None:
        self._marks_ns = [0] * marks

    def mark(self, index: int) -> None:
        self._marks_ns[index] = time.monotonic_ns()

    def laps_ns(self) -> list[int]:
        """From each mark to the next, once the work is done."""
        return [end - start for start, end in pairwise(self._marks_ns)]


class Runner(ABC):
    """Made and used by one thread. Work is queued in order, and `wait` sees it done.

    The methods with a body here suit a device that works in the thread itself.
    """

    target: Target
    cache_bytes: int
    may_poll = False  # without taking a core, or the GIL, from work that needs it
    between_ops: BetweenOps = None  # for a device whose work stops only where it calls back

    @abstractmethod
    def mirror(self, slot: Slot) -> int:
        """The address of the device's copy of the slot."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Within the device's memory."""

    def upload(self, to: int, host: int, nbytes: int) -> None:
        self.copy(to, host, nbytes)

    def download(self, host: int, source: int, nbytes: int) -> None:
        self.copy(host, source, nbytes)

    @abstractmethod
    def fill(self, to: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def prepare(self, variant: "Variant") -> Prepared:
        """Chooses how to launch and preempt it."""

    @abstractmethod
    def eagerly(self, work: Paced, *, yields: bool = True) -> Execution:
        """How this uncaptured work is preempted. `yields` says whether it ever calls back."""

    @abstractmethod
    def measure_memory(self, model_bytes: Callable[[], int]) -> tuple[int, int]:
        """Called once all is warm. Gives the memory of the workload, and of its context."""

    @abstractmethod
    def pace(self) -> None:
        """Called between steps: keeps few in flight, and adds none at a shut gate."""

    def preemptible(self) -> AbstractContextManager[object]:
        """Surrounds uncaptured work that has to stop at a shut gate."""
        return nullcontext()

    def when_loaded(self) -> None:
        """Gives up what only the preemption of its loading needed."""

    def stop_preempting(self) -> None:
        """Until `preemptible` is next entered, which then takes some ms, nothing is paid for it."""

    def reachable(self, place: BufferRef, nbytes: int) -> int | None:
        """A host address from which a client's tensor can be uploaded as it lies."""
        return None

    def stopwatch(self, marks: int) -> Stopwatch:
        return Stopwatch(marks)

    def side_copier(self) -> "SideStream | None":
        return None

    def sm_limited(self) -> "Runner | None":
        """Another in this one's place, which leaves some of the device free."""
        return None

    def prewarm_context(self) -> None:
        """Keeps the device on this process while the EXPECTING word is set, or for a few ms."""

    def is_busy(self) -> bool:
        return False

    def poll_around(self, moment: float) -> None:
        """Before `wait`, if the work will likely end then and another job follow at once."""

    def wait(self, *, spin: bool = False) -> None:
        """Spinning answers sooner, and takes a core."""

    def when_idle(self) -> None:
        """Does what was put off so that a job could be answered first."""

    def forget_removed(self) -> None:
        """Lets go of clients' segments that have been removed."""

    def recover(self) -> bool:
        """After a failed run: whether the device can still be used."""
        return True


def quickest_ms(run: Callable[[], object]) -> float:
    """Of three, since a preemption in one must not make its shape seem the slowest."""
    return min(timeit.repeat(run, number=1, repeat=3)) * 1e3
