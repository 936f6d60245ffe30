"""The scheduler's only source of time."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol

_EXACT_LEAD_NS = 1_200_000


class Alarm(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def alarm(self, at_ns: float, callback: Callable[[], None], *, exact: bool = False) -> Alarm:
        """Never early, and never from within this call. Unless exact, it may be 1 ms late."""


class LoopClock:
    now_ns = staticmethod(time.monotonic_ns)

    def alarm(self, at_ns: float, callback: Callable[[], None], *, exact: bool = False) -> Alarm:
        return _LoopAlarm(at_ns, callback, exact)


class _LoopAlarm:
    """The event loop's timers count whole milliseconds, and may fire early.

    An exact alarm keeps the loop turning through its last stretch, serving I/O all the while.
    """

    def __init__(self, at_ns: float, callback: Callable[[], None], exact: bool) -> None:
        self._lead_ns = _EXACT_LEAD_NS if exact else 0
        self._at_ns = at_ns
        self._callback = callback
        self._arm()

    def cancel(self) -> None:
        self._handle.cancel()

    def _arm(self) -> None:
        whole_ms = math.ceil((self._at_ns - self._lead_ns - time.monotonic_ns()) / 1e6)
        self._handle = asyncio.get_running_loop().call_later(whole_ms / 1e3, self._fire)

    def _fire(self) -> None:
        if time.monotonic_ns() < self._at_ns:
            self._arm()
        else:
            self._callback()
