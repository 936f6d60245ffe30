"""A job inside the daemon. `answer` is the only way out, and it works once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from schedd.policies.base import Ticket
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Failure, Reason, Request, Success, Timing
from schedd.protocol.topics import JobId
from schedd.scheduler.clock import Alarm
from schedd.scheduler.sequences import State

Outcome: TypeAlias = Success | Grant | Failure


@dataclass(slots=True, eq=False)
class Job:
    id: JobId
    ticket: Ticket
    request: Request
    respond: Callable[[Outcome], None] | None  # None once answered
    transit_ms: float | None = None
    is_connected: Callable[[], bool] | None = None  # its sender, where that can be known
    on_part: Callable[[bytes], None] | None = None  # takes each part of a stream, a JSON object
    trial: bool = False  # the profiler's: it has no state, and of a stream it makes one part
    number: int = 0  # no other job of its workload has it
    state: State | None = None
    riders: Sequence["Job"] = ()  # the rest of its batch
    expiry: Alarm | None = None
    started_ns: int | None = None
    running_since_ns: int | None = None  # None while it waits or is paused
    pausable: bool = False
    interrupted_another: bool = False
    unpaid_bytes: float = 0
    parts: int | None = None
    first_part_ms: float | None = None
    progress_ns: int = 0  # its run time when it made its latest part
    _ran_ns: int = 0

    def answer(self, outcome: Outcome) -> bool:
        respond, self.respond = self.respond, None
        if respond:
            respond(outcome)
        if self.expiry:
            self.expiry.cancel()
            self.expiry = None
        return respond is not None

    @property
    def paused(self) -> bool:
        return self.started_ns is not None and self.running_since_ns is None

    def set_paused(self, paused: bool, now_ns: int) -> None:
        self._ran_ns = self.run_ns(now_ns)
        self.running_since_ns = None if paused else now_ns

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
