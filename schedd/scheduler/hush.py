"""The moments at which the daemon's loop must be free, as a critical job is about to come or end.

Readers of background messages ask before they read. What they leave unread stays in its socket,
and is offered again at the loop's next turn.
"""

import math
from collections.abc import Iterable

from schedd.scheduler.clock import Clock
from schedd.scheduler.foresight import Expected
from schedd.scheduler.workload import Workload

_LONGEST_NS = 4_000_000  # however closely critical jobs follow each other
_MESSAGE_NS = 400_000  # that a background message can take, on a slow host


class Hush:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._from_ns = self._until_ns = 0.0
        self._since_ns: int | None = None
        self._clear_ns = -math.inf

    def keep_free_for(self, clear_ns: float) -> None:
        """No message may be under way when a job's way is to be cleared."""
        self._clear_ns = clear_ns

    def follow(self, expected: Iterable[Expected], running: Iterable[Workload]) -> None:
        """Also keeps the loop from sleeping until then."""
        self._from_ns = 0
        awake_ns = self._until_ns = max([0, *(e.until_ns for e in expected if e.workload.polls)])
        for workload in running:
            if ending := workload.ending():
                awake_ns = max(awake_ns, ending.last_ns)
                if workload.critical:
                    self._from_ns, self._until_ns = ending
        self._clock.stay_awake(awake_ns)

    def holds(self) -> bool:
        now = self._clock.now_ns()
        if self._from_ns <= now < self._until_ns or abs(now - self._clear_ns) < _MESSAGE_NS:
            self._since_ns = self._since_ns or now
            return now - self._since_ns < _LONGEST_NS
        self._since_ns = None
        return False
