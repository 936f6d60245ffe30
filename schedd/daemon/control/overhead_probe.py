"""Times the ways in: jobs that do no work on a socket, and messages through the broker."""

import asyncio
import contextlib
import secrets
import select
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeAlias

from paho.mqtt.client import MQTTv311

from schedd.config import Config
from schedd.daemon.miniature import TENSORS, Miniature
from schedd.protocol import tensors_encoding
from schedd.protocol.messages import Options, boot_id
from schedd.transport import frames
from schedd.transport.mqtt_session import MqttSession

Probe: TypeAlias = Callable[[], Awaitable[float]]  # one trial, in ms
_BROKER_S = 1  # a broker that is down, or that bars the topic, must not hold up the start


@contextlib.contextmanager
def socket_probe() -> Iterator[Probe]:
    """A trial gives a job's latency at a client in another thread, less its run."""
    with contextlib.closing(Miniature()) as daemon:
        yield lambda: asyncio.to_thread(_call, daemon)


def _call(daemon: Miniature) -> float:
    """Both ends sleep until they are needed, as for a job that nobody foresaw."""
    replies: list[bytes | bytearray] = []
    messages = frames.Messages(lambda _, payload: replies.append(payload))
    reader, poller = frames.FrameReader(daemon.socket, messages.head, messages.body), select.poll()
    poller.register(daemon.socket, select.POLLIN)
    time.sleep(0.001)  # for the loop to fall asleep
    sent_ns = time.monotonic_ns()
    request = tensors_encoding.encode_request(TENSORS, Options(sent_ns=sent_ns, boot_id=boot_id()))
    frames.send_whole(daemon.socket, daemon.next_topic("probe", "tensors"), request)
    while not replies:
        if not reader.step():
            poller.poll(1000)  # a stop may close the socket meanwhile, which wakes nobody
    run_ms = tensors_encoding.decode_reply(replies[0]).timing.run_ms
    return (time.monotonic_ns() - sent_ns) / 1e6 - run_ms


@contextlib.asynccontextmanager
async def broker_probe(config: Config) -> AsyncIterator[Probe]:
    """A trial gives the time of two passes through the broker, as a job and its result make.

    Raises OSError if the broker does not take part.
    """
    token, echoes = secrets.token_hex(4), asyncio.Queue[object]()
    topic = f"schedd/{config.node}/echo/{token}"
    broker = await asyncio.to_thread(config.broker.connection)
    session = MqttSession(broker, f"schedd-echo-{token}", MQTTv311, echoes.put_nowait)

    async def trial() -> float:
        async with asyncio.timeout(_BROKER_S):
            sent_ns = time.monotonic_ns()
            for _ in range(2):
                session.publish(topic, bytes(256), 0, False, None)
                await echoes.get()
            return (time.monotonic_ns() - sent_ns) / 1e6

    async with contextlib.AsyncExitStack() as stack:
        async with asyncio.timeout(_BROKER_S):
            await stack.enter_async_context(session.connect())
            if await session.subscribe([topic], 0):
                raise ConnectionError(f"it refused a subscription to {topic}")
        yield trial
