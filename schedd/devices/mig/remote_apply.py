"""`schedd partition apply` changes MIG on behalf of a running daemon, which holds the GPU's lock.

The command offers a layout. The daemon reloads, and orders `apply` once it has left the instances
that this touches, `undo` if its new config then fails, and at last `done`. Each is a line of JSON.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

import msgspec

from schedd.devices.mig import apply, planner
from schedd.devices.mig.gpu import Gpu
from schedd.devices.mig.layout import Partitions
from schedd.devices.mig.planner import MigPlan
from schedd.devices.partitions.lock import gpu_lock
from schedd.errors import ScheddError
from schedd.system import watchdog
from schedd.transport.frames import peer_of

log = logging.getLogger(__name__)
_CHANGE_S = 600
_OFFER_S = 5


class _Message(msgspec.Struct):
    says: Literal["offer", "apply", "undo", "done"]
    layout: dict[str, Any] = {}
    problem: str | None = None

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def _address(gpu_index: int) -> str:
    return f"\0schedd/gpu{gpu_index}/loan"


def _layout(partitions: Partitions) -> dict[str, Any]:
    return {name: p.model_dump(exclude={"policy", "cores"}) for name, p in partitions.items()}


def apply_with_daemon(gpu: Gpu, partitions: Partitions | None) -> MigPlan:
    """Applies the layout: together with the GPU's daemon if it has one, or else under the lock."""
    with socket.socket(socket.AF_UNIX) as daemon:
        if partitions is None or daemon.connect_ex(_address(gpu.index)):
            with gpu_lock(gpu.index):
                return apply.apply_layout(gpu, partitions)
        log.info("the daemon, process %d, reloads its config for this", peer_of(daemon).pid)
        before = gpu.read()
        plan = planner.plan(before, partitions)
        with contextlib.suppress(ConnectionError), daemon.makefile("rb") as orders:
            daemon.sendall(_Message("offer", _layout(partitions)).line())
            for line in orders:
                order, answer = msgspec.json.decode(line, type=_Message), _Message("done")
                if order.says == "done" and order.problem:
                    raise ScheddError(f"the daemon keeps its old config: {order.problem}")
                if order.says == "done":
                    return plan if not plan.in_place else MigPlan(plan.layout, [], plan.warnings)
                try:
                    if order.says == "apply":
                        plan = apply.apply_layout(gpu, partitions)
                    else:
                        apply.undo_layout(gpu, before)
                except ScheddError as error:
                    answer.problem = str(error)
                daemon.sendall(answer.line())
    raise ScheddError("the daemon hung up: it has stopped, or takes this only from root")


class RemoteMigApplier:
    """The daemon's end: a `MigApplier` whose steps the command performs."""

    def __init__(
        self, offer: _Message, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._offer, self._reader, self._writer = offer, reader, writer

    def check(self, partitions: Partitions) -> None:
        if _layout(partitions) != self._offer.layout:
            raise ScheddError(
                "partitions: `schedd partition apply` was given another layout than this config's: "
                "give it the daemon's own file"
            )
        if self._reader.at_eof():
            raise ScheddError("partitions: `schedd partition apply` has gone: run it again")

    async def apply(self) -> None:
        await self._order(_Message("apply"))

    async def undo(self) -> None:
        await self._order(_Message("undo"))

    def close(self, problem: str | None) -> None:
        if not self._writer.is_closing():
            self._writer.write(_Message("done", problem=problem).line())
        self._writer.close()

    async def _order(self, order: _Message) -> None:
        """With no answer, the GPU itself will show how far it got."""
        with contextlib.suppress(OSError):
            if not self._writer.is_closing():
                self._writer.write(order.line())
            async with watchdog.timeout(_CHANGE_S):
                line = await self._reader.readline()
            if line and (problem := msgspec.json.decode(line, type=_Message).problem):
                raise ScheddError(problem)


@contextlib.asynccontextmanager
async def accepting_offers(
    gpu_index: int, on_offer: Callable[[RemoteMigApplier], None]
) -> AsyncIterator[None]:
    """From root and from our own user. Hold `gpu_lock` first."""

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            if peer_of(writer.get_extra_info("socket")).uid in (0, os.geteuid()):
                async with watchdog.timeout(_OFFER_S):
                    line = await reader.readline()
                on_offer(RemoteMigApplier(msgspec.json.decode(line, type=_Message), reader, writer))
                return
        writer.close()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_address(gpu_index))
        with contextlib.closing(await asyncio.start_unix_server(greet, sock=listener)):
            yield
