"""One MQTT connection that stays up: it reconnects, resubscribes and knows the broker's limit."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import aiomqtt
from aiomqtt import Will as Will
from aiomqtt.exceptions import MqttConnectError
from paho.mqtt.client import MQTTMessage
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from schedd.errors import Undeliverable
from schedd.transport.credentials import Broker

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # a client raises Unavailable, and need not print too
_PAHO_LOG = logging.Logger(
    "paho", logging.CRITICAL
)  # what it would say, `MqttConnection` says better
KEEPALIVE_S = 5
MOST_IN_FLIGHT = 65_535
PROTOCOL_LIMIT = 268_435_455
_PACKET_OVERHEAD = 10  # fixed header, topic length, packet id and empty properties
RETRY_S = (0.05, 1.0)
_LOGIN_REFUSED = (0x86, 0x87)  # bad user name or password; not authorized


def check_packet(topic: str, size: int, limit: int) -> None:
    """A packet over the broker's limit would make it close the connection."""
    size += len(topic.encode()) + _PACKET_OVERHEAD
    if size > limit:
        raise Undeliverable(
            f"the message is {size} bytes and the broker takes {limit}: "
            "use the shm encoding, or raise the broker's max_packet_size"
        )


class _Session(aiomqtt.Client):
    """aiomqtt without its queues: messages pass in and out with no task between."""

    packet_limit = PROTOCOL_LIMIT
    receive: Callable[[MQTTMessage], None]
    _receiving = _sending = False

    def _on_connect(
        self, client: Any, userdata: Any, flags: Any, reason_code: Any, properties: Any = None
    ) -> None:
        self.packet_limit = getattr(properties, "MaximumPacketSize", PROTOCOL_LIMIT)
        super()._on_connect(client, userdata, flags, reason_code, properties)

    def _on_message(self, client: Any, userdata: Any, message: MQTTMessage) -> None:
        self._receiving = True
        try:
            self.receive(message)
        except Exception:  # raised here, it would drop the connection and other clients' jobs
            log.exception("a message could not be handled")
        self._receiving = False

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        if not self._sending:
            self._loop.call_soon_threadsafe(self._write_when_possible, sock)

    def _write_when_possible(self, sock: Any) -> None:
        """aiomqtt would watch the descriptor even if it has been closed, and is now another's."""
        if sock.fileno() >= 0:
            self._loop.add_writer(sock.fileno(), self._write)

    def _write(self) -> None:
        try:
            self._client.loop_write()
        except Exception as error:
            if not self._disconnected.done():
                self._disconnected.set_exception(error)

    def send(self, topic: str, payload: bytes | bytearray, qos: int, retain: bool) -> None:
        """Writes at once, so that nothing gets in between. In a callback that would deadlock."""
        paho = self._client
        self._sending = at_once = not (self._receiving or paho.want_write())
        try:
            paho.publish(topic, payload, qos, retain)
            if at_once:
                paho.loop_write()
        finally:
            self._sending = False
        if at_once and paho.want_write() and (sock := paho.socket()):
            self._on_socket_register_write(paho, None, sock)


class MqttConnection:
    def __init__(
        self,
        broker: Broker,
        identifier: str,
        filters: Sequence[str],
        on_message: Callable[["MqttConnection", MQTTMessage], None],
        on_change: Callable[[], None],
        *,
        qos: int,
        will: aiomqtt.Will | None = None,
        optional: Collection[str] = (),
        largest_packet: int | None = None,
        checks_logins: bool = False,
    ) -> None:
        """The broker may refuse the `optional` filters. If it speaks MQTT 5, it drops the packets
        for this connection that are over `largest_packet`.
        """
        self._optional = optional
        self._checks_logins = checks_logins and broker.username is not None
        self.needs_login = False  # the broker was found to turn away those who do not log in
        self._largest_packet = largest_packet
        self._broker = broker
        self._identifier = identifier
        self._filters = set(filters)
        self._qos = qos
        self._on_message = on_message
        self._on_change = on_change
        self._will = will
        self._session: _Session | None = None
        self.packet_limit = PROTOCOL_LIMIT
        self._task: asyncio.Task[None] | None = None
        self.problem = "not connected yet"

    @property
    def connected(self) -> bool:
        return self._session is not None

    @property
    def socket(self) -> Any:
        """The live connection's, or None."""
        return self._session._client.socket() if self._session else None

    def start(self) -> None:
        self._task = asyncio.create_task(self._stay_connected())

    async def close(self) -> None:
        """Sends what is queued, then leaves cleanly, so that the will is not published."""
        while self._task and not self._task.done():
            self._task.cancel()  # again and again, as Python 3.11's wait_for can swallow one
            await asyncio.wait([self._task], timeout=1)

    async def listen_to(self, filters: Iterable[str]) -> None:
        """Returns once the broker has the new filters, or will have them at the next connection."""
        old, self._filters = self._filters, set(filters)
        with contextlib.suppress(aiomqtt.MqttError):
            if self._session and (added := self._filters - old):
                await self._session.subscribe([(each, self._qos) for each in added])
            if self._session and (dropped := old - self._filters):
                await self._session.unsubscribe(list(dropped))

    def publish(
        self, topic: str, payload: bytes | bytearray, qos: int = 0, *, retain: bool = False
    ) -> None:
        """Queues a message. With no connection it is dropped: its receiver sees the outage too."""
        check_packet(topic, len(payload), self.packet_limit)
        if self._session:
            self._session.send(topic, payload, qos, retain)

    async def _stay_connected(self) -> None:
        delay = RETRY_S[0]
        while True:
            try:
                await self._serve_one_session()
            except aiomqtt.MqttError as error:
                problem = f"no connection to the broker at {self._broker.address}: {error}"
                if self._broker.address.tls and "timed out" in problem:  # TLS 1.3 says no more
                    problem += " (it may need a client certificate, or not trust this one)"
                is_news, self.problem = problem != self.problem, problem
                if is_news or self.connected:
                    log.warning("%s; retrying", problem)
                if is_news and not self.connected:
                    self._on_change()
            finally:
                if self.connected:
                    self._session, delay = None, RETRY_S[0]
                    self._on_change()
            await asyncio.sleep(delay)
            delay = min(delay * 2, RETRY_S[1])

    async def _serve_one_session(self) -> None:
        # Only MQTT 5 tells the packet limit, and only 3.1.1 is spoken by every broker.
        self.packet_limit = PROTOCOL_LIMIT
        protocol, properties = aiomqtt.ProtocolVersion.V311, None
        with contextlib.suppress(MqttConnectError):
            async with self._new_session(aiomqtt.ProtocolVersion.V5, None) as probe:
                self.packet_limit = probe.packet_limit
            if self._largest_packet:
                protocol, properties = aiomqtt.ProtocolVersion.V5, Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
                properties.MaximumPacketSize = self._largest_packet
                properties.ReceiveMaximum = MOST_IN_FLIGHT
        if self._checks_logins:
            self.needs_login = await self._is_refused_without_login()
        async with self._new_session(protocol, self._will, properties) as session:
            subscribed: set[str] = set()
            while missing := self._filters - subscribed:  # they may change meanwhile
                codes: Sequence[Any] = await session.subscribe([(f, self._qos) for f in missing])
                refused = {f for f, code in zip(missing, codes, strict=True) if code.is_failure}
                if refused.difference(self._optional):
                    raise aiomqtt.MqttError("it refused a subscription: check its access rules")
                subscribed |= missing
            self._session = session
            self._on_change()
            with contextlib.suppress(aiomqtt.MqttError):
                await anext(session.messages)  # yields nothing, and raises at the end
            raise aiomqtt.MqttError("the connection was lost")

    async def _is_refused_without_login(self) -> bool:
        try:
            async with self._new_session(aiomqtt.ProtocolVersion.V311, None, logs_in=False):
                return False
        except MqttConnectError as error:
            return error.rc in _LOGIN_REFUSED

    def _new_session(
        self,
        protocol: aiomqtt.ProtocolVersion,
        will: aiomqtt.Will | None,
        properties: Properties | None = None,
        *,
        logs_in: bool = True,
    ) -> _Session:
        broker = self._broker
        session = _Session(
            broker.address.host,
            broker.address.port,
            identifier=self._identifier,
            username=broker.username if logs_in else None,
            password=broker.password if logs_in else None,
            tls_context=(broker.tls or ssl.create_default_context())
            if broker.address.tls
            else None,
            logger=_PAHO_LOG,
            protocol=protocol,
            will=will,
            properties=properties,
            keepalive=KEEPALIVE_S,
            timeout=KEEPALIVE_S,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )
        session.receive = lambda message: self._on_message(self, message)
        return session
