"""A timer on the monotonic clock that never fires early, as the event loop's own may."""

import asyncio
import math
import time
from collections.abc import Callable


class Alarm:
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
