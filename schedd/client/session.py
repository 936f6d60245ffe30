"""A client's conversation with one daemon: who is waiting for which reply, and is anyone there."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Callable

import msgspec
from paho.mqtt.client import MQTTMessage

from schedd.client.results import JobRefused, Unavailable, error_for
from schedd.mqtt import Broker, Link, PacketTooLarge
from schedd.protocol import topics
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId


class _Outcome(msgspec.Struct):
    status: str


class Session:
    def __init__(self, broker: Broker, node: str, name: str, qos: int, window: int) -> None:
        self._node, self._name, self._qos = node, name, qos
        self._window = asyncio.Semaphore(window)
        token = secrets.token_hex(4)  # job ids must differ from those of this name's last run
        self._job_names = (f"{token}-{number}" for number in itertools.count())
        self._waiting: dict[JobId, asyncio.Future[tuple[str, bytes]]] = {}
        self._changed = asyncio.Event()
        self.status: Status | None = None
        filters = [topics.results_filter(node, name), topics.status_topic(node)]
        self._link = Link(broker, f"{name}-{token}", filters, self._receive, self._relink, qos=qos)

    def start(self) -> None:
        self._link.start()

    async def close(self) -> None:
        await self._link.close()

    def new_job(self, workload: str) -> JobId:
        return JobId(workload, self._name, next(self._job_names))

    async def until(self, condition: Callable[[Status], bool]) -> Status:
        while not (self._link.connected and self.status and condition(self.status)):
            self._changed.clear()
            await self._changed.wait()
        return self.status

    @contextlib.asynccontextmanager
    async def within(self, timeout_s: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            raise Unavailable(f"nothing came in {timeout_s:g} s: {self._situation()}") from None

    @contextlib.asynccontextmanager
    async def turn(self, timeout_s: float) -> AsyncIterator[None]:
        """Waits for room in the window and for a daemon that answers."""
        async with self.within(timeout_s), self._window:
            await self.until(lambda status: status.state not in ("starting", "offline"))
            yield

    def send(self, job: JobId, encoding: str, payload: bytes) -> None:
        try:
            self._link.publish(topics.job_topic(self._node, job, encoding), payload, self._qos)
        except PacketTooLarge as error:
            raise JobRefused("refused", Reason.BAD_INPUT, str(error)) from None

    async def request(self, job: JobId, encoding: str, payload: bytes) -> bytes:
        """The payload of an `ok` reply. Any other outcome is raised."""
        self._waiting[job] = asyncio.get_running_loop().create_future()
        try:
            self.send(job, encoding, payload)
            reply_encoding, reply = await self._waiting[job]
        finally:
            del self._waiting[job]
        if reply_encoding == "json" and msgspec.json.decode(reply, type=_Outcome).status != "ok":
            raise error_for(msgspec.json.decode(reply, type=Failure))
        return reply

    def _receive(self, link: Link, message: MQTTMessage) -> None:
        if message.topic == topics.status_topic(self._node):
            payload = message.payload
            self.status = msgspec.json.decode(payload, type=Status) if payload else None
            self._update()
        elif parsed := topics.parse(message.topic):
            job, encoding = parsed
            if (waiter := self._waiting.get(job)) and not waiter.done():
                waiter.set_result((encoding, bytes(message.payload)))

    def _relink(self) -> None:
        if not self._link.connected:
            self.status = None
        self._update()

    def _update(self) -> None:
        if self.status is None or self.status.state == "offline":
            for waiter in self._waiting.values():
                if not waiter.done():
                    waiter.set_exception(Unavailable(f"no reply will come: {self._situation()}"))
        self._changed.set()

    def _situation(self) -> str:
        if not self._link.connected:
            return self._link.problem
        if self.status is None:
            return f"the broker knows no node {self._node!r}: check that it is the config's node"
        return f"node {self._node!r} is {self.status.state}"
