"""One MQTT session, from CONNECT to its end: paho, driven by the asyncio loop.

Messages pass in and out with no queue, task or thread between.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any, NamedTuple, cast

from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.properties import Properties as PahoProperties

from schedd.compat import Self
from schedd.transport.credentials import Broker
from schedd.transport.mqtt_messages import Message, Properties, decode_publish

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())
KEEPALIVE_S = 5
PROTOCOL_LIMIT = 268_435_455
LOST = "the connection was lost"
_FLUSH_S = 1
_NEVER_SUBSCRIBED = "schedd"
_CONNACK = 0  # its key among the awaited acknowledgements: no packet has this id


class Will(NamedTuple):
    topic: str
    payload: bytes
    qos: int = 0
    retain: bool = False


class Refused(ConnectionError):
    """The broker's answer to CONNECT was a failure, with this MQTT 5 reason code."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(f"[code:{code}] {reason}")
        self.code = code


class _Paho5(Client):
    """It leaves a PUBLISH to `decode_publish`, for which paho has no public hook."""

    deliver: Callable[[Message], None]

    def _handle_publish(self) -> MQTTErrorCode:
        message, packet_id = decode_publish(self._in_packet["command"], self._in_packet["packet"])
        self.deliver(message)  # at QoS 2 too: a clean session is sent nothing twice
        if not message.qos:
            return MQTTErrorCode.MQTT_ERR_SUCCESS
        return (self._send_puback if message.qos == 1 else self._send_pubrec)(packet_id)


class MqttSession:
    """Each coroutine raises OSError if the broker goes away or does not answer."""

    def __init__(
        self,
        broker: Broker,
        identifier: str,
        version: MQTTProtocolVersion,
        on_message: Callable[[Message], None] = lambda _: None,
        will: Will | None = None,
    ) -> None:
        self._address, self._on_message = broker.address, on_message
        self._loop = asyncio.get_running_loop()
        self._acks: dict[int, asyncio.Future[Any]] = {}
        self._ended = self._loop.create_future()
        self._reading = self._writing = False
        self._tended = time.monotonic()
        self.packet_limit = PROTOCOL_LIMIT
        self._paho = paho = (_Paho5 if version == MQTTv5 else Client)(
            CallbackAPIVersion.VERSION2, identifier, protocol=version, reconnect_on_failure=False
        )
        paho.on_connect = lambda _c, _u, _flags, *answer: self._on_ack(_CONNACK, answer)
        paho.on_subscribe = lambda _c, _u, mid, codes, _properties: self._on_ack(mid, codes)
        paho.on_unsubscribe = paho.on_subscribe
        paho.on_message = lambda _c, _u, m: self._deliver(
            Message(m.topic, m.payload, m.qos, m.retain)
        )
        if isinstance(paho, _Paho5):
            paho.deliver = self._deliver
        paho.on_socket_register_write = lambda *_: None  # so paho writes only in `loop_write`
        if broker.username is not None:
            paho.username_pw_set(broker.username, broker.password)
        if broker.address.tls:
            paho.tls_set_context(broker.tls or ssl.create_default_context())
        if will:
            paho.will_set(will.topic, will.payload, will.qos, will.retain)

    @contextlib.asynccontextmanager
    async def connect(self, properties: PahoProperties | None = None) -> AsyncIterator[Self]:
        """At the end it sends what is queued and leaves cleanly, so no will is published."""
        paho, (host, port, tls) = self._paho, self._address
        await asyncio.to_thread(paho.connect, host, port, KEEPALIVE_S, properties=properties)
        self.socket = cast(socket.socket, paho.socket())
        paho.on_socket_close = lambda *_: self._end()
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._loop.add_reader(self.socket.fileno(), self._read)
            try:
                code, granted = await self._ack(_CONNACK)
            except ConnectionError as error:  # TLS 1.3 says no more
                hint = " (it may need a client certificate, or not trust this one)" if tls else ""
                raise ConnectionError(f"{error}{hint}") from None
            if code.is_failure:
                raise Refused(code.value, str(code))
            self.packet_limit = getattr(granted, "MaximumPacketSize", PROTOCOL_LIMIT)
            try:
                yield self
            finally:
                self._drive(paho.disconnect)
                await asyncio.wait([self._ended], timeout=_FLUSH_S)
        finally:
            self._end()

    @property
    def is_in_doubt(self) -> bool:
        """The loop has been blocked for so long that the broker may have hung up."""
        return time.monotonic() > self._tended + KEEPALIVE_S / 2

    async def keep_alive(self, on_certain: Callable[[], None] = lambda: None) -> None:
        """Returns once the connection is lost. It calls back if one that was in doubt is not."""
        self._tended = time.monotonic()
        while not self._ended.done():
            if not self.is_in_doubt:
                self._tended = time.monotonic()
                await asyncio.wait([self._ended], timeout=1)
            elif await self._is_answered():
                on_certain()
            self._drive(self._paho.loop_misc)

    async def _is_answered(self) -> bool:
        """A hang-up may lie behind unread messages. Paho has no hook for a ping's answer."""
        asked = time.monotonic()
        try:
            await self.unsubscribe([_NEVER_SUBSCRIBED])
        except ConnectionError:  # if the broker is silent, the keep-alive ends it
            return False
        self._tended = asked
        return True

    async def subscribe(self, filters: Collection[str], qos: int) -> set[str]:
        """Gives those that the broker refused."""
        codes = await self._ack(self._paho.subscribe([(each, qos) for each in filters])[1])
        return {each for each, code in zip(filters, codes, strict=True) if code.is_failure}

    async def unsubscribe(self, filters: Collection[str]) -> None:
        await self._ack(self._paho.unsubscribe(list(filters))[1])

    def publish(
        self,
        topic: str,
        payload: bytes | bytearray,
        qos: int,
        retain: bool,
        properties: Properties | None,
    ) -> None:
        """Writes at once, so that nothing gets in between. In a callback that would deadlock."""
        at_once = not (self._reading or self._paho.want_write())
        self._paho.publish(topic, payload, qos, retain, properties)  # type: ignore[arg-type]
        if at_once:
            self._drive(self._paho.loop_write)
        else:
            self._watch_writes()

    def warm(self) -> None:
        """Makes the broker answer, with nothing for an ACL to refuse or a subscriber to see."""
        self._paho.unsubscribe(_NEVER_SUBSCRIBED)
        self._drive(self._paho.loop_write)

    async def _ack(self, packet_id: int | None) -> Any:
        if packet_id is None:
            raise ConnectionError(LOST)
        ack = self._acks[packet_id] = self._loop.create_future()
        self._watch_writes()
        try:
            await asyncio.wait(
                [ack, self._ended], timeout=KEEPALIVE_S, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            self._acks.pop(packet_id, None)
        if not ack.done():
            raise ConnectionError(LOST if self._ended.done() else "its answer timed out")
        return ack.result()

    def _on_ack(self, packet_id: int, answer: object) -> None:
        if ack := self._acks.pop(packet_id, None):
            ack.set_result(answer)

    def _deliver(self, message: Message) -> None:
        try:
            self._on_message(message)
        except Exception:  # raised here, it would drop the connection and other clients' jobs
            log.exception("a message could not be handled")

    def _read(self) -> None:
        self._reading = True
        self._drive(self._paho.loop_read)
        # The loop cannot see what TLS has already taken from the socket.
        while self._address.tls and not self._ended.done() and self.socket.pending():  # type: ignore[attr-defined]
            self._drive(self._paho.loop_read)
        self._reading = False

    def _drive(self, step: Callable[[], object]) -> None:
        if not self._ended.done():
            try:
                step()
            except Exception:  # paho raises at some malformed packets
                self._end()
            self._watch_writes()

    def _watch_writes(self) -> None:
        if self._paho.want_write() != self._writing and not self._ended.done():
            self._writing = not self._writing
            if self._writing:
                self._loop.add_writer(self.socket.fileno(), self._drive, self._paho.loop_write)
            else:
                self._loop.remove_writer(self.socket.fileno())

    def _end(self) -> None:
        """The descriptor must be unwatched before it is closed, and may become another's."""
        if not self._ended.done():
            self._ended.set_result(None)
            self._loop.remove_reader(self.socket.fileno())
            self._loop.remove_writer(self.socket.fileno())
            self.socket.close()
