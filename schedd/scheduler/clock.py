"""The scheduler's only source of time."""

import asyncio
import bisect
import ctypes
import itertools
import math
import os
import struct
import time
from collections.abc import Callable
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from schedd.system.host import has_cores_to_spare

# The loop sleeps until a coarse timer, polls just before an exact one, and never sleeps before one
# that is "poll".
Mode: TypeAlias = Literal["coarse", "exact", "poll"]
_LEAST_WAKING_NS, _MOST_WAKING_NS = 100e3, 1500e3
_WAKING_FADES = 0.99  # with each timer that was slept for
_libc = ctypes.CDLL(None)  # `os` has timerfd only from Python 3.13
_ABSOLUTE = 1


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def call_at(self, at_ns: float, callback: Callable[[], None], mode: Mode = "coarse") -> Timer:
        """Never early, and never from within this call."""


class _Timer(Struct, order=True):
    wake_ns: float  # from which the loop polls
    number: int
    at_ns: float
    callback: Callable[[], None]
    remove: Callable[["_Timer"], bool]

    def cancel(self) -> None:
        self.remove(self)


class LoopClock:
    """On one timerfd, as the event loop's own timers count whole milliseconds and may be early."""

    now_ns = staticmethod(time.monotonic_ns)

    def __init__(self) -> None:
        self._timers: list[_Timer] = []
        self._numbers = itertools.count()
        self._waking_ns, self._sleeping_until_ns = _LEAST_WAKING_NS, 0.0
        # With few cores it wakes late because they are busy, and polling would make that worse.
        self._most_waking_ns = _MOST_WAKING_NS if has_cores_to_spare() else _LEAST_WAKING_NS
        self._descriptor = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        self._armed_ns, self._will_arm = 0, False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._fire)

    def call_at(self, at_ns: float, callback: Callable[[], None], mode: Mode = "coarse") -> Timer:
        wake_ns = 1 if mode == "poll" else at_ns - self._waking_ns * (mode == "exact")
        timer = _Timer(wake_ns, next(self._numbers), at_ns, callback, self._remove)
        bisect.insort(self._timers, timer)
        if self._timers[0] is timer:
            self._arm_soon()
        return timer

    def close(self) -> None:
        """No timer fires after this."""
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)
        self._descriptor = -1

    def _remove(self, timer: _Timer) -> bool:
        index = bisect.bisect_left(self._timers, timer)
        if found := index < len(self._timers) and self._timers[index] is timer:
            del self._timers[index]
            if not index:
                self._arm_soon()
        return found

    def _arm_soon(self) -> None:
        """A job sets and cancels several timers, and each system call would be on its path."""
        if not self._will_arm:
            self._will_arm = True
            self._loop.call_soon(self._arm)

    def _arm(self) -> None:
        """Once the time has come, the descriptor stays readable, and so the loop polls."""
        first, self._will_arm = self._timers[0] if self._timers else None, False
        wake_ns = max(1, math.ceil(first.wake_ns)) if first else 0
        if wake_ns == self._armed_ns:
            return
        self._armed_ns = wake_ns
        is_early = first and time.monotonic_ns() < wake_ns < first.at_ns
        self._sleeping_until_ns = wake_ns if is_early else 0
        setting = struct.pack("4q", 0, 0, *divmod(wake_ns, 10**9))
        _libc.timerfd_settime(self._descriptor, _ABSOLUTE, setting, None)

    def _fire(self) -> None:
        now = time.monotonic_ns()
        if self._sleeping_until_ns:  # a machine that idles wakes slowly
            late_ns, faded_ns = now - self._sleeping_until_ns, self._waking_ns * _WAKING_FADES
            self._waking_ns = min(max(_LEAST_WAKING_NS, late_ns, faded_ns), self._most_waking_ns)
            self._sleeping_until_ns = 0
        for timer in list(itertools.takewhile(lambda each: each.wake_ns <= now, self._timers)):
            if timer.at_ns <= now and self._remove(timer):
                timer.callback()
