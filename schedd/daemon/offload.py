"""A helper process for large JSON. In the daemon it would hold the interpreter for many ms."""

import asyncio
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

from schedd.processes import tie_to_parent

Result = TypeVar("Result")
MAX_BACKLOG = 64


class Offload:
    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self._pool = self._new_pool()
        self._backlog = 0

    @property
    def full(self) -> bool:
        return self._backlog >= MAX_BACKLOG

    def run(self, function: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        """Calls finish in the order in which they were made. The first one starts the process."""
        try:
            future = asyncio.wrap_future(self._pool.submit(function, *arguments))
        except BrokenExecutor:
            self._pool = self._new_pool()
            return self.run(function, *arguments)
        self._backlog += 1
        future.add_done_callback(self._count_done)
        return future

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _count_done(self, _: object) -> None:
        self._backlog -= 1

    def _new_pool(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, _start_helper, (os.getpid(), self._niceness))


def _start_helper(parent_pid: int, niceness: int) -> None:
    import schedd.protocol.json_encoding  # noqa: F401  (so that the first job does not wait for it)

    tie_to_parent(parent_pid)
    os.nice(niceness)
