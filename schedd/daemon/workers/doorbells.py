"""The daemon's end of one workload's doorbells: it arms the worker, and learns what that took."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from schedd.protocol.doorbell import CLOSED, HEARD, MAX_DOORBELLS, Page, Ring, timing_of
from schedd.protocol.messages import Failure, Timing
from schedd.scheduler.executor import Permit
from schedd.scheduler.sequences import State
from schedd.scheduler.workload import Workload
from schedd.tensors import Arrays
from schedd.worker.arming import NEVER, ArmingWords, Terms


@dataclass(slots=True, eq=False)
class Take:
    """A job that the worker has started by itself."""

    doorbell: "Doorbell"
    number: int
    began_ns: int
    permit: Permit
    adopted: bool = False  # the scheduler has started it too
    ended_ns: int = 0
    result: Arrays | Failure | None = None  # still None at the end, if it did not run after all
    steps_ns: Mapping[str, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Doorbell:
    owner: "Doorbells"
    row: int
    page: Page
    hang_up: Callable[[], None]
    key: object = field(default_factory=object)  # for the scheduler, which must not keep the page
    heard: int = 0
    open_jobs: int = 0
    take: Take | None = None  # until its job has come
    closed: bool = False

    def hear(self, ring: Ring) -> "Rung":
        """A job has come that names this ring, which the worker can no longer take."""
        self.owner.withdraw()
        self.heard, self.open_jobs = max(self.heard, ring.number), self.open_jobs + 1
        take, self.take = self.take, None
        if take and take.number != ring.number:  # its client rang for no job
            self.close()
            take = None
        return Rung(self, ring, take)

    def close(self) -> None:
        if not self.closed:
            self.closed = self.page.words[CLOSED] = True
            self.owner.remove(self)
            self.hang_up()


@dataclass(slots=True, eq=False)
class Rung:
    """A job for which a doorbell was rung, until it has an outcome."""

    doorbell: Doorbell
    ring: Ring
    take: Take | None
    _claimed: bool | None = None  # None while the client still may

    def acknowledge(self) -> None:
        """It has its place, so the client's next job cannot overtake it."""
        self.doorbell.page.words[HEARD] = self.doorbell.heard

    def adopt(self, state: State | None) -> bool:
        """Whether the worker has run it just as the scheduler now starts it."""
        if take := self.take:
            permit = take.permit
            take.adopted = permit.state is state and not (state and state.steps != permit.steps)
        return bool(take and take.adopted)

    def is_claimed(self) -> bool:
        """If it is not, it no longer can be."""
        if self._claimed is None:
            self._claimed = not self.doorbell.page.tokens[self.ring.token].take()
        return self._claimed

    def timing(self) -> Timing:
        take, now_ns = self.take, time.monotonic_ns()
        began_ns, ended_ns = (take.began_ns, take.ended_ns or now_ns) if take else (now_ns, now_ns)
        return timing_of(began_ns, began_ns, ended_ns, 0)

    def settle(self) -> None:
        self.acknowledge()
        self.doorbell.open_jobs -= 1
        if self.take and not self.take.adopted:  # that run was charged to no rate
            self.doorbell.close()
        self.doorbell.owner.on_change()


class Doorbells:
    def __init__(
        self, workload: Workload, words: ArmingWords, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is told when the worker may have to be armed again."""
        self.workload, self.on_change = workload, on_change
        self._words = words
        self._words.token.reset(offered=False)
        for row in range(MAX_DOORBELLS):
            self._words.write_terms(row, NEVER)
        self._open: dict[int, Doorbell] = {}  # by row
        self._offered: dict[int, tuple[Doorbell, Permit]] = {}
        self.running: Take | None = None  # the worker owes an answer for it

    def add(self, page: Page, hang_up: Callable[[], None]) -> Doorbell | None:
        free = set(range(MAX_DOORBELLS)) - self._open.keys()
        if not free:
            return None
        doorbell = self._open[min(free)] = Doorbell(self, min(free), page, hang_up)
        return doorbell

    def remove(self, doorbell: Doorbell) -> None:
        self.withdraw()
        del self._open[doorbell.row]
        self._words.write_terms(doorbell.row, NEVER)
        self.on_change()

    def offer(self, permits: Mapping[object, Permit]) -> None:
        self.withdraw()
        if self.running:
            return
        for row, doorbell in self._open.items():
            if (permit := permits.get(doorbell.key)) and not (doorbell.open_jobs or doorbell.take):
                self._offered[row] = doorbell, permit
                self._words.write_terms(row, _terms(doorbell, permit))
            else:
                self._words.write_terms(row, NEVER)
        if self._offered:
            self._words.token.offer()

    def withdraw(self) -> None:
        """Disarms the worker, unless that is too late."""
        offered, self._offered = self._offered, {}
        if offered and not self._words.token.take():
            row, number, began_ns = self._words.take()
            doorbell, permit = offered.get(row) or next(iter(offered.values()))
            self.running = Take(doorbell, number, began_ns, permit)
            if row in offered:  # else it went by older terms, and does not run
                doorbell.take = self.running

    def end_take(self) -> Take:
        """The worker has answered for it."""
        self.withdraw()
        take, self.running = self.running, None
        assert take is not None
        return take

    def close(self) -> None:
        for doorbell in list(self._open.values()):
            doorbell.close()
        self.running, self.on_change = None, lambda: None  # cycles would keep the memory mapped


def _terms(doorbell: Doorbell, permit: Permit) -> Terms:
    state = permit.state
    read, write, step = (state.place, state.spare, permit.steps + 1) if state else (-1, -1, 0)
    due_ns = int(permit.due_ns)
    return Terms(doorbell.heard, due_ns, read, write, step, permit.pausable, permit.busy_poll)
