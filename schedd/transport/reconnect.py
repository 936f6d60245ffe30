"""Reconnecting with exponential back-off, for a broker and for the local socket alike."""

import asyncio
from collections.abc import Awaitable, Callable

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.05, 1.0


async def stay_connected(
    serve: Callable[[], Awaitable[None]], on_failure: Callable[[OSError], None]
) -> None:
    """`serve` connects, or raises OSError, and returns once that connection is lost."""
    delay = _FIRST_DELAY_S
    while True:
        try:
            await serve()
            delay = _FIRST_DELAY_S
        except OSError as error:
            on_failure(error)
        await asyncio.sleep(delay)
        delay = min(delay * 2, _LONGEST_DELAY_S)
