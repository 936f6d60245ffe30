"""The embedded broker: amqtt in a process of its own, so that it never holds up the daemon."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

from schedd.errors import ScheddError
from schedd.system import processes
from schedd.transport.addresses import Address, why_not_free

log = logging.getLogger(__name__)
# amqtt copies each payload several times, and glibc would map fresh pages for every copy.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}


@contextlib.asynccontextmanager
async def embedded_broker(address: Address, node: str, group_id: int | None) -> AsyncIterator[None]:
    if problem := why_not_free(address):
        raise ScheddError(
            f"broker.url: the embedded broker cannot listen on {address}: {problem}; "
            f'to use a broker that is there, add [broker] with url = "mqtt://{address}"'
        )
    group = "" if group_id is None else str(group_id)
    keeper = asyncio.create_task(_keep_running(str(address), node, group))
    try:
        await _until_listening(address)
        yield
    finally:
        keeper.cancel()
        await asyncio.wait([keeper])


async def _keep_running(*arguments: str) -> None:
    while True:
        process = processes.Child(
            "schedd.daemon.frontend.broker.amqtt_process", *arguments, env=_MALLOC
        )
        try:
            log.error("the embedded broker %s", processes.describe_exit(await process.wait()))
        finally:
            await process.stop(grace_s=1)
        await asyncio.sleep(0.5)


async def _until_listening(address: Address) -> None:
    """Spares the log a warning about a broker that is only starting."""
    for _ in range(250):
        with contextlib.suppress(OSError), socket.create_connection((address.host, address.port)):
            return
        await asyncio.sleep(0.02)
