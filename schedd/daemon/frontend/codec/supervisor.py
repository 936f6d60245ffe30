"""The daemon's end of the codec process. Images and large JSON would hold its loop for many ms."""

import asyncio
import contextlib
import logging
import socket
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from schedd.daemon.frontend.codec.messages import MAX_BYTES, Answer, Task
from schedd.protocol.messages import Failure, Reason
from schedd.system import watchdog
from schedd.system.processes import Child
from schedd.system.supervisor import Supervisor
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
_HUNG_S = 60


class _Call(NamedTuple):
    task: Task
    spool: Spool | None
    then: Callable[[Answer], None]


class CodecProcess(Supervisor):
    """Starts when it has a task, and does them in order. A task that kills it fails alone."""

    name, module = "the codec process", "schedd.daemon.frontend.codec.process"
    socket_type, exit_s = socket.SOCK_SEQPACKET, 0.2

    def __init__(self, niceness: int) -> None:
        self._niceness = str(niceness)
        self._calls: OrderedDict[object, _Call] = OrderedDict()
        self._called = asyncio.Event()
        self._current: _Call | None = None

    def run(
        self, key: object, task: Task, spool: Spool | None, then: Callable[[Answer], None]
    ) -> None:
        """The spool is kept until the process has done with it, or its path would name another."""
        self._calls[key] = _Call(task, spool, then)
        self._called.set()
        self.start(self._niceness)

    def withdraw(self, key: object) -> None:
        """A task that has started is still answered."""
        self._calls.pop(key, None)

    async def _before_start(self, problem: str | None) -> None:
        if problem:
            self._answer(Answer(failure=Failure("failed", Reason.WORKER_LOST, problem)))
        await self._until_called()
        self._current = self._calls.popitem(last=False)[1]

    async def _serve(self, child: Child, channel: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):  # it has ended, or it hangs
            while self._current:
                async with watchdog.timeout(_HUNG_S):
                    await loop.sock_sendall(channel, msgspec.msgpack.encode(self._current.task))
                    if not (packet := await loop.sock_recv(channel, MAX_BYTES)):
                        return
                self._answer(msgspec.msgpack.decode(packet, type=Answer))
                await self._until_called()
                if child.returncode is None:  # else it died idle, which is no task's fault
                    self._current = self._calls.popitem(last=False)[1]

    async def _until_called(self) -> None:
        while not self._calls:
            self._called.clear()
            await self._called.wait()

    def _answer(self, answer: Answer) -> None:
        call, self._current = self._current, None
        try:
            if call:
                call.then(answer)
        except Exception:  # whatever it is, the other tasks must go on
            log.exception("a converted payload could not be handled")
