"""One MQTT connection that stays up: it reconnects, resubscribes and knows the broker's limit."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import socket
from collections.abc import Callable, Collection, Iterable, Sequence

from paho.mqtt.client import MQTTv5, MQTTv311
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties as PahoProperties

from schedd.errors import Undeliverable
from schedd.transport.credentials import Broker
from schedd.transport.mqtt_messages import Message, Properties
from schedd.transport.mqtt_session import LOST, PROTOCOL_LIMIT, MqttSession, Refused, Will
from schedd.transport.reconnect import stay_connected

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # a client raises Unavailable, and need not print too
MOST_IN_FLIGHT = 65_535
_PACKET_OVERHEAD = 10  # fixed header, topic length, packet id and empty properties
_LOGIN_REFUSED = (0x86, 0x87)  # bad user name or password; not authorized


def check_packet(topic: str, size: int, limit: int, properties: Properties | None) -> None:
    """A packet over the broker's limit would make it close the connection."""
    size += len(topic.encode()) + _PACKET_OVERHEAD + (len(properties.pack()) if properties else 0)
    if size > limit:
        raise Undeliverable(
            f"the message is {size} bytes and the broker takes {limit}: "
            "use the shm encoding, or raise the broker's max_packet_size"
        )


class MqttConnection:
    def __init__(
        self,
        broker: Broker,
        identifier: str,
        filters: Sequence[str],
        on_message: Callable[["MqttConnection", Message], None],
        on_change: Callable[[], None],
        *,
        qos: int,
        will: Will | None = None,
        optional: Collection[str] = (),
        reads_properties: bool = False,
        largest_packet: int | None = None,
        checks_logins: bool = False,
    ) -> None:
        """The broker may refuse the `optional` filters. If it speaks MQTT 5, so does a connection
        that `reads_properties`, for which it then drops the packets over `largest_packet`.
        """
        self._optional = optional
        self._checks_logins = checks_logins and broker.username is not None
        self.needs_login = False  # the broker was found to turn away those who do not log in
        self._reads_properties, self._largest_packet = reads_properties, largest_packet
        self._broker = broker
        self._identifier = identifier
        self._filters = set(filters)
        self._qos = qos
        self._on_message = functools.partial(on_message, self)
        self._on_change = on_change
        self.on_certain: Callable[[], None] = lambda: None  # it is no longer in doubt
        self._will = will
        self._session: MqttSession | None = None
        self.packet_limit = PROTOCOL_LIMIT
        self._task: asyncio.Task[None] | None = None
        self.problem = "not connected yet"

    @property
    def connected(self) -> bool:
        return self._session is not None

    @property
    def is_in_doubt(self) -> bool:
        return self._session is not None and self._session.is_in_doubt

    @property
    def socket(self) -> socket.socket | None:
        """The live connection's, or None."""
        return self._session.socket if self._session else None

    def start(self) -> None:
        self._task = asyncio.create_task(stay_connected(self._serve, self._on_failure))

    async def close(self) -> None:
        """Sends what is queued, then leaves cleanly, so that the will is not published."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def listen_to(self, filters: Iterable[str]) -> None:
        """Returns once the broker has the new filters, or will have them at the next connection."""
        old, self._filters = self._filters, set(filters)
        with contextlib.suppress(OSError):
            if self._session and (added := self._filters - old):
                await self._session.subscribe(added, self._qos)
            if self._session and (dropped := old - self._filters):
                await self._session.unsubscribe(dropped)

    def publish(
        self,
        topic: str,
        payload: bytes | bytearray,
        qos: int = 0,
        properties: Properties | None = None,
        *,
        retain: bool = False,
    ) -> None:
        """Queues a message. With no connection it is dropped: its receiver sees the outage too."""
        check_packet(topic, len(payload), self.packet_limit, properties)
        if self._session:
            self._session.publish(topic, payload, qos, retain, properties)

    def warm(self) -> None:
        """Just ahead of an urgent message, which would find the broker's caches cold."""
        if self._session and self._broker.address.is_loopback:
            self._session.warm()

    def _on_failure(self, error: OSError) -> None:
        problem = f"no connection to the broker at {self._broker.address}: {error}"
        is_new, self.problem = problem != self.problem, problem
        if is_new or self.connected:
            log.warning("%s; retrying", problem)
        if is_new and not self.connected:
            self._on_change()

    async def _serve(self) -> None:
        # Only MQTT 5 tells the packet limit, and only 3.1.1 is spoken by every broker.
        self.packet_limit, version, properties = PROTOCOL_LIMIT, MQTTv311, None
        with contextlib.suppress(Refused):
            async with MqttSession(self._broker, self._identifier, MQTTv5).connect() as probe:
                self.packet_limit = probe.packet_limit
            version = MQTTv5 if self._reads_properties else MQTTv311
            if self._reads_properties and self._largest_packet:
                properties = PahoProperties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
                properties.MaximumPacketSize = self._largest_packet
                properties.ReceiveMaximum = MOST_IN_FLIGHT
        if self._checks_logins:
            self.needs_login = await self._is_refused_without_login()
        session = MqttSession(self._broker, self._identifier, version, self._on_message, self._will)
        async with session.connect(properties):
            subscribed: set[str] = set()
            while missing := self._filters - subscribed:  # they may change meanwhile
                if (await session.subscribe(missing, self._qos)).difference(self._optional):
                    raise ConnectionError("it refused a subscription: check its access rules")
                subscribed |= missing
            try:
                self._session = session
                self._on_change()
                await session.keep_alive(self.on_certain)
                self._on_failure(ConnectionError(LOST))
            finally:
                self._session = None
                self._on_change()

    async def _is_refused_without_login(self) -> bool:
        anonymous = dataclasses.replace(self._broker, username=None, password=None)
        try:
            async with MqttSession(anonymous, self._identifier, MQTTv311).connect():
                return False
        except Refused as error:
            return error.code in _LOGIN_REFUSED
