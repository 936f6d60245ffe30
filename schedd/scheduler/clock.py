"""The scheduler's only source of time."""

import asyncio
import ctypes
import math
import os
import struct
import time
from collections.abc import Callable
from typing import Literal, Protocol, TypeAlias

# A coarse timer may be 1 ms late. The loop polls just before an exact one, and all the time before
# one that is "poll".
Mode: TypeAlias = Literal["coarse", "exact", "poll"]
_WAKING_NS = (100_000, 1_500_000)
_WAKING_FADES = 0.99  # with each timer that was slept for
_libc = ctypes.CDLL(None, use_errno=True)  # `os` has timerfd only from Python 3.13
_ABSOLUTE = 1


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def call_at(self, at_ns: float, callback: Callable[[], None], mode: Mode = "coarse") -> Timer:
        """Never early, and never from within this call."""

    def stay_awake(self, until_ns: float) -> None:
        """Polls for messages until then, in place of any time given before. Waking takes longer."""


class LoopClock:
    now_ns = staticmethod(time.monotonic_ns)

    def __init__(self) -> None:
        self._awake_until_ns = 0.0
        self._polling = False
        self._timers = _TimerFds()

    def call_at(self, at_ns: float, callback: Callable[[], None], mode: Mode = "coarse") -> Timer:
        if mode == "coarse":
            return _CoarseTimer(at_ns, callback)
        wake_ns = at_ns - self._timers.waking_ns if mode == "exact" else 0
        return _ExactTimer(at_ns, wake_ns, callback, self._timers)

    def stay_awake(self, until_ns: float) -> None:
        self._awake_until_ns = until_ns
        if not self._polling:
            self._poll()

    def _poll(self) -> None:
        self._polling = time.monotonic_ns() < self._awake_until_ns
        if self._polling:
            asyncio.get_running_loop().call_soon(self._poll)


class _CoarseTimer:
    """The event loop's timers count whole milliseconds, and may fire early."""

    def __init__(self, at_ns: float, callback: Callable[[], None]) -> None:
        self._at_ns = at_ns
        self._callback = callback
        self._arm()

    def cancel(self) -> None:
        self._handle.cancel()

    def _arm(self) -> None:
        whole_ms = math.ceil((self._at_ns - time.monotonic_ns()) / 1e6)
        self._handle = asyncio.get_running_loop().call_later(whole_ms / 1e3, self._fire)

    def _fire(self) -> None:
        if time.monotonic_ns() < self._at_ns:
            self._arm()
        else:
            self._callback()


class _TimerFd:
    """A timerfd that stays with the loop. Once it fires, it stays readable until it is set."""

    def __init__(self) -> None:
        self._descriptor = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create failed")
        self._on_poll: Callable[[], None] | None = None
        asyncio.get_running_loop().add_reader(self._descriptor, self._fire)

    def set(self, at_ns: int, on_poll: Callable[[], None] | None) -> None:
        """0 turns it off."""
        self._on_poll = on_poll
        setting = struct.pack("4q", 0, 0, *divmod(at_ns, 10**9))
        _libc.timerfd_settime(self._descriptor, _ABSOLUTE, setting, None)

    def _fire(self) -> None:
        if self._on_poll:
            self._on_poll()


class _TimerFds:
    """Spare timerfds, and how late they have fired. A machine that idles wakes slowly."""

    def __init__(self) -> None:
        self.spare: list[_TimerFd] = []
        self.waking_ns = _WAKING_NS[0]

    def note_lateness(self, late_ns: int) -> None:
        least, most = _WAKING_NS
        self.waking_ns = min(max(least, late_ns, int(self.waking_ns * _WAKING_FADES)), most)


class _ExactTimer:
    """From `wake_ns` until its time, the loop polls."""

    def __init__(
        self, at_ns: float, wake_ns: float, callback: Callable[[], None], timers: _TimerFds
    ) -> None:
        self._at_ns, self._callback, self._timers = at_ns, callback, timers
        self._wake_ns = int(wake_ns) if wake_ns > time.monotonic_ns() else 0
        timer = timers.spare.pop() if timers.spare else _TimerFd()
        timer.set(self._wake_ns or 1, self._check)
        self._timer: _TimerFd | None = timer

    def cancel(self) -> None:
        if timer := self._timer:
            self._timer = None
            timer.set(0, None)
            self._timers.spare.append(timer)

    def _check(self) -> None:
        now = time.monotonic_ns()
        if self._wake_ns:
            self._timers.note_lateness(now - self._wake_ns)
            self._wake_ns = 0
        if now >= self._at_ns:
            self.cancel()
            self._callback()
