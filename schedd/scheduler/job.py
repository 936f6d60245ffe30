"""A job inside the scheduler, and the one table of its legal moves.

A job gets exactly one outcome, so every path to "done" has one `answer` on it. Work that
has started cannot be taken back: a job that expires or is cancelled on the device is answered at
once, and runs on with its result unwanted. A hold runs like that from the start, since its grant
is its answer. A job that can no longer be on time is dropped, and answered at its deadline.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from schedd.policies.base import Ticket
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Failure, Reason, Request, Success, Timing
from schedd.protocol.topics import JobId
from schedd.scheduler.sequences import State

Outcome: TypeAlias = Success | Grant | Failure
DeviceMove: TypeAlias = Literal["start", "pause", "resume", "end"]
Move: TypeAlias = Literal["queue", "drop", "answer"] | DeviceMove

MOVES: dict[str, dict[Move, str]] = {
    "new": {"queue": "waiting", "answer": "done"},
    "waiting": {"start": "running", "drop": "dropped", "answer": "done"},
    "dropped": {"answer": "done"},
    "running": {"pause": "paused", "answer": "running, answered"},
    "paused": {"resume": "running", "answer": "paused, answered"},
    "running, answered": {"pause": "paused, answered", "end": "done"},
    "paused, answered": {"resume": "running, answered", "end": "done"},
    "done": {},
}


class IllegalMove(Exception):
    pass


class Job(Struct, eq=False):
    id: JobId
    ticket: Ticket
    request: Request
    respond: Callable[[Outcome], None]  # this and the next are the driver's to call
    send_part: Callable[[bytes], None] | None = None  # a stream's
    transit_ms: float | None = None
    connection: object = None  # its sender's, if `Disconnected` will tell when that ends
    is_profiling: bool = False  # it has no state, and of a stream it makes one part
    doorbell: object = None  # that its client rang for it
    rung: object = None  # what its executor knows of that ring
    began_ns: int | None = None  # if its worker has started it by itself

    phase: str = "new"
    number: int = 0  # no other job of its workload has it
    state: State | None = None
    batch: Sequence["Job"] = ()  # itself and those that run with it, if it is their first
    variant: int = 0  # of that batch
    started_ns: int | None = None
    running_since_ns: int | None = None  # None while it waits or is paused
    pausable: bool = False
    preempted_another: bool = False
    bytes_remaining: float = 0
    parts: int | None = None
    first_part_ms: float | None = None
    progress_ns: int = 0  # its run time when it made its latest part
    _ran_ns: int = 0

    def move(self, move: Move, now_ns: int) -> None:
        try:
            self.phase = MOVES[self.phase][move]
        except KeyError:
            raise IllegalMove(f"{self.id} cannot {move}, as it is {self.phase}") from None
        if move == "start":
            self.started_ns = self.running_since_ns = now_ns
        elif move == "pause":
            self._ran_ns, self.running_since_ns = self.run_ns(now_ns), None
        elif move == "resume":
            self.running_since_ns = now_ns

    @property
    def is_open(self) -> bool:
        return "answer" in MOVES[self.phase]

    @property
    def paused(self) -> bool:
        return "resume" in MOVES[self.phase]

    def run_ns(self, now_ns: int) -> int:
        since = self.running_since_ns
        return self._ran_ns + (0 if since is None else now_ns - since)

    def paused_ns(self, now_ns: int) -> int:
        return 0 if self.started_ns is None else now_ns - self.started_ns - self.run_ns(now_ns)

    def timing(self, now_ns: int, *, late: bool = False) -> Timing:
        run_us, paused_us = self.run_ns(now_ns) // 1000, self.paused_ns(now_ns) // 1000
        total_us = (now_ns - self.ticket.arrived_ns) // 1000
        return Timing(
            (total_us - run_us - paused_us) / 1e3,
            run_us / 1e3,
            paused_us / 1e3,
            total_us / 1e3,
            self.transit_ms,
            late,
            self.state.pending if self.state else None,
            self.parts,
            self.first_part_ms,
        )

    def expired(self, now_ns: int) -> Failure:
        timing = self.timing(now_ns)
        detail = (
            f"its deadline passed after {timing.queue_ms:.2f} ms waiting, {timing.run_ms:.2f} ms "
            f"running and {timing.paused_ms:.2f} ms paused"
        )
        return Failure("expired", Reason.DEADLINE, detail)
