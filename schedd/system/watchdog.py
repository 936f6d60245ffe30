"""Timeouts for another process's work, which leave out the time that this one was suspended.

After Ctrl-Z or a frozen container, the answer lies unread, or the other was frozen too.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

_TICKS = 20


class Watchdog:
    """Counts the loop's ticks and not the clock, so a suspension of any length costs one."""

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._tick_s, self._on_expiry = seconds / _TICKS, on_expiry
        self._wait(_TICKS)

    def cancel(self) -> None:
        self._handle.cancel()

    def _wait(self, ticks: int) -> None:
        if ticks:
            self._handle = asyncio.get_running_loop().call_later(
                self._tick_s, self._wait, ticks - 1
            )
        else:
            self._on_expiry()


@contextlib.asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    """`asyncio.timeout`, by a `Watchdog`."""
    async with asyncio.timeout(None) as scope:
        watchdog = Watchdog(seconds, lambda: scope.reschedule(0))
        try:
            yield
        finally:
            watchdog.cancel()
