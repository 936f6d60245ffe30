"""Times the ways in: jobs that do no work on a socket, and messages through the broker."""

import asyncio
import contextlib
import itertools
import secrets
import select
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

import numpy as np
from paho.mqtt.client import MQTTv311

from schedd.admission.bandwidth import SourcedValue
from schedd.admission.supply import Capacity, MemoryDomain, Supply
from schedd.config import Config
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.unix import ClientConnection
from schedd.daemon.programs.registry import Programs
from schedd.daemon.telemetry.metrics import Metrics
from schedd.devices.partitions.layout import WHOLE, Partition
from schedd.protocol import tensors_encoding, topics
from schedd.protocol.messages import Options, boot_id
from schedd.scheduler import events
from schedd.scheduler.clock import LoopClock
from schedd.scheduler.driver import Driver
from schedd.scheduler.executor import Executor, Launch
from schedd.scheduler.reservation import Reservation
from schedd.scheduler.workload import ModelInfo, Workload
from schedd.signature import Signature
from schedd.tensors import TensorSpec
from schedd.transport import frames
from schedd.transport.mqtt_session import MqttSession

Probe: TypeAlias = Callable[[], Awaitable[float]]  # one trial, in ms
_NAME = "probe"
_TENSORS = {"x": np.zeros((1, 64), np.float32)}
# It is never refused, and never slow enough to be taken for periodic.
_TABLE = {
    "model": "none.onnx",
    "class": "critical",
    "rate_hz": 1e-6,
    "deadline_ms": 1,
    "late": "run",
}
_BROKER_S = 1  # a broker that is down, or that bars the topic, must not hold up the start


class Miniature(Executor):
    """A daemon with one critical model that does nothing. It shares the real one's code only."""

    def __init__(self) -> None:
        config = Config.model_validate({"node": _NAME, "workloads": {_NAME: _TABLE}})
        partition = Partition(WHOLE, "whole", graphics=False)
        memory = MemoryDomain(WHOLE, None, SourcedValue(0, "declared"))
        supply = Supply(_NAME, None, {WHOLE: Capacity(partition, 1, 0, memory)})
        self._driver = Driver(LoopClock(), journal_entries=1)
        workload, table = Workload(_NAME, WHOLE), config.workloads[_NAME]
        model = ModelInfo(Signature({"x": TensorSpec.of(_TENSORS["x"])}))
        reservations = {workload: Reservation(table, table.traits(_NAME))}
        self._driver.post(events.Attached(workload, model, self))
        self._driver.post(events.Configured(config, supply, reservations))
        self._finished = events.Finished(workload, [_TENSORS])
        self._handler = RequestHandler(self._driver, Metrics(), on_hold=lambda *_: None)
        self._handler.apply_deployment({_NAME: workload}, {})
        self._numbers = itertools.count()

    def start(self, launch: Launch) -> None:
        asyncio.get_running_loop().call_soon(self._driver.post, self._finished)

    @contextlib.asynccontextmanager
    async def probe(self) -> AsyncIterator[Probe]:
        """A trial gives a job's latency at a client in another thread, less its run."""
        near, far = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        programs = Programs(self._driver, lambda: None)
        client = ClientConnection(far, self._handler, programs, lambda _: None)
        with near, contextlib.closing(client.connection):
            yield lambda: asyncio.to_thread(self._call, near)

    def _call(self, sock: socket.socket) -> float:
        """Both ends sleep until they are needed, as for a job that nobody foresaw."""
        replies: list[bytes | bytearray] = []
        messages = frames.Messages(lambda _, payload: replies.append(payload))
        reader, poller = frames.FrameReader(sock, messages.head, messages.body), select.poll()
        poller.register(sock, select.POLLIN)
        time.sleep(0.001)  # for the loop to fall asleep
        sent_ns = time.monotonic_ns()
        job = topics.JobId(_NAME, _NAME, str(next(self._numbers)))
        options = Options(sent_ns=sent_ns, boot_id=boot_id())
        request = tensors_encoding.encode_request(_TENSORS, options)
        frames.send_whole(sock, topics.job_topic(_NAME, job, "tensors"), request)
        while not replies:
            if not reader.step():
                poller.poll()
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
                session.publish(topic, _TENSORS["x"].tobytes(), 0, False, None)
                await echoes.get()
            return (time.monotonic_ns() - sent_ns) / 1e6

    async with contextlib.AsyncExitStack() as stack:
        async with asyncio.timeout(_BROKER_S):
            await stack.enter_async_context(session.connect())
            if await session.subscribe([topic], 0):
                raise ConnectionError(f"it refused a subscription to {topic}")
        yield trial
