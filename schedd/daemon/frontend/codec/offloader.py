"""A helper process for images and large JSON, which would hold the daemon's loop for many ms."""

import asyncio
import contextlib
import logging
import socket
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from schedd.daemon.frontend.codec.messages import MAX_BYTES, Answer, Broken, Task, decode_answer
from schedd.system import processes, watchdog
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
_HUNG_S = 60


class _Call(NamedTuple):
    task: Task
    spool: Spool | None
    then: Callable[[Answer], None]


class CodecProcess:
    """Does one task at a time, in order. A task that kills the helper fails alone."""

    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self._calls: OrderedDict[object, _Call] = OrderedDict()
        self._worker: asyncio.Task[None] | None = None
        self._helper: tuple[processes.Child, socket.socket] | None = None

    def run(
        self, key: object, task: Task, spool: Spool | None, then: Callable[[Answer], None]
    ) -> None:
        """The spool is kept until the helper has done with it, or its path would name another."""
        self._calls[key] = _Call(task, spool, then)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    def withdraw(self, key: object) -> None:
        """A task that has started is still answered."""
        self._calls.pop(key, None)

    async def close(self) -> None:
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])
        await self._stop_helper()

    async def _work(self) -> None:
        while self._calls:
            await self._serve(self._calls.popitem(last=False)[1])

    async def _serve(self, call: _Call) -> None:
        try:
            async with watchdog.timeout(_HUNG_S):
                answer = await self._ask(call.task)
        except OSError as error:
            answer = Broken(f"the helper that converts it {await self._stop_helper() or error}")
        try:
            call.then(answer)
        except Exception:  # whatever it is, the other tasks must go on
            log.exception("a converted payload could not be handled")

    async def _ask(self, task: Task) -> Answer:
        if self._helper and self._helper[0].returncode is not None:
            await self._stop_helper()
        if self._helper is None:
            near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with far:
                arguments = str(far.fileno()), str(self._niceness)
                module = "schedd.daemon.frontend.codec.process"
                self._helper = processes.Child(module, *arguments, fds=[far.fileno()]), near
            near.setblocking(False)
        loop, channel = asyncio.get_running_loop(), self._helper[1]
        await loop.sock_sendall(channel, msgspec.msgpack.encode(task))
        if packet := await loop.sock_recv(channel, MAX_BYTES):
            return decode_answer(packet)
        raise ConnectionResetError

    async def _stop_helper(self) -> str | None:
        """Says what became of it."""
        if self._helper is None:
            return None
        (process, channel), self._helper = self._helper, None
        channel.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 0.2)
        await process.stop(grace_s=1)
        return processes.describe_exit(await process.wait())
