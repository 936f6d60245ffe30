"""A process that only sleeps and wakes. Where it wakes late, the host has stalled."""

import asyncio
import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from schedd.trials.remote import Remote

Stall: TypeAlias = tuple[float, float]  # from and until, on the monotonic clock
_SLEEP_S = 0.0005
_LEAST_STALL_S = 0.00025


class Timer(contextlib.AsyncExitStack):
    async def start(self) -> None:
        def tick() -> list[float]:
            woken = [time.monotonic()]
            while self._ticking or len(woken) < 2:
                time.sleep(_SLEEP_S)
                woken.append(time.monotonic())
            return woken

        gc.disable()
        self._ticking = True
        self._woken = asyncio.get_running_loop().run_in_executor(None, tick)

    async def stop(self) -> list[Stall]:
        self._ticking = False
        return stalls_of(await self._woken)

    async def __aexit__(self, *_: object) -> None:
        self._ticking = False


def stalls_of(woken: Sequence[float]) -> list[Stall]:
    """What counts is the time beyond the usual sleep, which differs from host to host."""
    gaps = list(itertools.pairwise(woken))
    usual = statistics.median(after - before for before, after in gaps)
    late = ((before + usual, after) for before, after in gaps)
    return [(round(due, 6), round(at, 6)) for due, at in late if at - due >= _LEAST_STALL_S]


def timer() -> Remote:
    return Remote(f"{__name__}:Timer")


@contextlib.contextmanager
def watching(process: Remote) -> Iterator[list[Stall]]:
    """After the block, the list holds the stalls in it."""
    stalls: list[Stall] = []
    process.ask("start")
    try:
        yield stalls
    finally:
        stalls += process.ask("stop")
