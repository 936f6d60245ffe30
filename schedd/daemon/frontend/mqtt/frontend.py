"""The MQTT front end. The relay receives every job, and passes them on at a safe pace.

Small critical jobs take a shorter path: the daemon receives them on a direct connection, to which
the broker sends nothing large. The relay leaves those alone while that connection is up.
"""

import asyncio
import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import msgspec

from schedd.config import Config
from schedd.daemon.control.deployment import Deployment
from schedd.daemon.frontend.context import Origin, RequestContext
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.mqtt import relay_messages as kinds
from schedd.daemon.frontend.mqtt.relay import Relay
from schedd.daemon.frontend.mqtt.relay_messages import DIRECT_BYTES, Announcement, RelaySetup
from schedd.daemon.frontend.mqtt.responses import redirected
from schedd.daemon.frontend.routing import route
from schedd.daemon.frontend.switching import OnMode
from schedd.protocol import modes, pools, topics
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.status import Status
from schedd.scheduler.workload import Workload
from schedd.tensors import total_values
from schedd.transport.credentials import Credentials
from schedd.transport.frames import Payload
from schedd.transport.mqtt import MOST_IN_FLIGHT, MqttConnection
from schedd.transport.mqtt_messages import Message, Properties
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
_LINGER_S = 0.1
_HANDOVER_S = 1
_JSON_BYTES_PER_VALUE = 32  # as programs write it
_OUT_OF_ORDER = Failure(
    "refused",
    Reason.BAD_INPUT,
    f"expected at most {DIRECT_BYTES} bytes for a step, or the next might overtake it",
)


class MqttFrontend:
    def __init__(
        self,
        config: Config,
        handler: RequestHandler,
        on_change: Callable[[], None],
        on_mode: OnMode,
    ) -> None:
        self._on_mode = on_mode
        self._node, self._handler, self._on_change = config.node, handler, on_change
        self._origin, self._pool = Origin(anonymous=True), Origin(pooled=True, anonymous=True)
        credentials = config.broker.credentials()
        broker, identifier = credentials.broker(), _identifier(config.node, credentials)
        # amqtt delivers at the subscription's QoS, where others take the request's if lower.
        qos = 0 if config.broker.embedded else 2
        setup = RelaySetup(credentials, identifier, config.node, config.pool, qos)
        self._relay = Relay(setup, handler, self._from_relay, self._relay_changed)
        self._direct = MqttConnection(
            broker,
            identifier + kinds.DIRECT_SUFFIX,
            [],
            self._from_broker,
            self._direct_changed,
            qos=qos,
            reads_properties=True,
            largest_packet=kinds.DIRECT_PACKET_BYTES,
            checks_logins=True,
        )
        self.warm = self._direct.warm
        self._wanted: set[str] = set()  # the workloads that should take the direct path
        self._in_order: set[str] = set()  # those of them that may take no other
        self._dropped = 0
        self._handover: asyncio.Task[None] | None = None
        self._copies: Counter[str] | None = None  # while both paths may bring a job

    @property
    def problem(self) -> str | None:
        return self._relay.problem or (None if self._direct.connected else self._direct.problem)

    def start(self) -> None:
        self._direct.start()
        self._relay.start()

    def apply_deployment(self, deployment: Deployment) -> None:
        workloads = deployment.workloads
        wanted = {name for name, workload in workloads.items() if _goes_directly(workload)}
        self._in_order = {name for name in wanted if workloads[name].reservation.config.state}
        self._want(wanted)

    def publish_status(self, status: Status) -> None:
        ready = [name for name in status.workloads if pools.serves(status, name)]
        self._relay.announce(Announcement(msgspec.json.encode(status), ready))

    async def close(self) -> None:
        await asyncio.sleep(_LINGER_S)  # replies must reach clients before the relay's goodbye
        await self._relay.close()
        await self._direct.close()
        if self._handover:
            self._handover.cancel()

    def _want(self, names: set[str]) -> None:
        if names != self._wanted:
            self._wanted = names
            self._hand_over()

    def _note_dropped(self, names: set[str]) -> None:
        """Mosquitto 2.0 counts a QoS 1 or 2 packet that it dropped as in flight for ever.

        Before that blocks the connection, a workload with such jobs is left to the relay.
        """
        self._dropped += 1
        if self._dropped > MOST_IN_FLIGHT // 2:
            self._want(self._wanted - names)

    def _direct_changed(self) -> None:
        self._dropped = 0
        self._origin.anonymous = not self._direct.needs_login
        self._hand_over()
        self._on_change()

    def _relay_changed(self) -> None:
        if self._relay.problem:  # their parts are being lost, and so would their clients' wills be
            for context in list(self._origin.jobs.values()):
                if context.workload and context.workload.model.streams:
                    self._handler.cancel(context)
        self._on_change()

    def _hand_over(self) -> None:
        """A workload's new path is open for a while before its old one closes."""

        async def listen_to(names: set[str]) -> None:
            await self._direct.listen_to(topics.jobs_filter(self._node, name) for name in names)

        async def hand_over(before: set[str]) -> None:
            await listen_to(before | self._wanted)
            await asyncio.sleep(_HANDOVER_S)
            self._relay.skip(self._wanted)
            await listen_to(self._wanted)
            await asyncio.sleep(_HANDOVER_S)
            self._copies = None

        if self._handover:
            self._handover.cancel()
        before = self._relay.skipped
        self._relay.skip(before & self._wanted if self._direct.connected else set())
        if self._direct.connected:
            self._copies = Counter() if self._copies is None else self._copies
            self._handover = asyncio.create_task(hand_over(before))
        else:
            self._copies = None

    def _is_copy(self, topic: str, path: int) -> bool:
        """The two paths count +1 and -1, so a message's second arrival undoes its first."""
        if self._copies is None:
            return False
        self._copies[topic] += path
        return self._copies[topic] * path <= 0

    def _from_broker(self, connection: MqttConnection, message: Message) -> None:
        topic, payload = message.topic, message.payload
        if message.retain or not kinds.fits_direct(message) or self._is_copy(topic, +1):
            return
        publish = functools.partial(self._reply_directly, message.qos)
        if context := self._route(self._origin, topic, len(payload), publish, message.properties):
            if context.spool is not None:
                context.spool.append(payload)
            self._handler.arrive(context, payload if context.spool is None else context.spool)

    def _from_relay(self, label: str, size: int) -> RequestContext | None:
        kind = label[0]
        if kind == kinds.RETAINED:
            log.warning("not running the retained request at %r: clear it", label[1:])
            self._handler.ignore("retained")
            return None
        if kind == kinds.MEMBER_LOST:
            asyncio.get_running_loop().call_later(pools.CONFIRM_AFTER_S, self._confirm_pending)
            return None
        if kind == kinds.MODE:
            self._ask_for_mode(msgspec.json.decode(label[1:], type=kinds.ModeRequest))
            return None
        qos, topic, asked = kinds.read_label(label)
        origin, refusal = self._origin, None
        if topics.node_of(topic) != self._node:
            origin = self._pool
        elif size > DIRECT_BYTES:
            direct = self._wanted.intersection(topic.split("/")[3:4])
            if direct and qos:
                self._note_dropped(direct)
            refusal = _OUT_OF_ORDER if direct & self._in_order else None
        elif self._is_copy(topic, -1):
            return None
        publish = functools.partial(self._relay.publish, qos)
        return self._route(origin, topic, size, publish, asked, refusal)

    def _ask_for_mode(self, request: kinds.ModeRequest) -> None:
        publish: Callable[..., None] = functools.partial(self._relay.publish, request.qos)
        refusal = None
        if request.properties and (reply_topic := modes.reply_topic(request.topic)):
            publish, refusal = redirected(reply_topic, request.properties, publish)
        self._on_mode(request.topic, refusal or request.name, publish)

    def _route(
        self,
        origin: Origin,
        topic: str,
        size: int,
        publish: Callable[..., None],
        asked: Properties | None,
        refusal: Failure | None = None,
    ) -> RequestContext | None:
        if asked:
            publish, misdirected = redirected(topic, asked, publish)
            refusal = misdirected or refusal
        return route(self._handler, origin, topic, size, publish, refusal)

    def _reply_directly(
        self, qos: int, topic: str, payload: Payload, properties: Properties | None = None
    ) -> None:
        if self._direct.connected and not (
            isinstance(payload, Spool) or len(payload) > DIRECT_BYTES
        ):
            self._direct.publish(topic, payload, qos, properties)
        else:
            self._relay.publish(qos, topic, payload, properties)

    def _confirm_pending(self) -> None:
        """Clients cannot tell which member has a job. They give up on those that none claims."""
        for context in self._pool.jobs.values():
            context.header.reply(pools.PENDING, b"")


def _goes_directly(workload: Workload) -> bool:
    """Steps of a state must all take one path, so those that may be large take the relay's."""
    config = workload.reservation.config
    inputs = workload.model.signature.inputs
    takes_files = config.image or workload.model.signature.takes_sound
    may_be_large = takes_files or total_values(inputs) * _JSON_BYTES_PER_VALUE > DIRECT_BYTES
    return config.critical and not (config.state and may_be_large) and not workload.model.streams


def _identifier(node: str, credentials: Credentials) -> str:
    """Fixed, so that the broker drops a dead session and sends its will before a new one speaks.

    Whoever connects with the same id throws the daemon off, so it rests on the daemon's secret.
    """
    key_file = credentials.key_file or credentials.cert_file
    secret = (credentials.password or "").encode() or (key_file and Path(key_file).read_bytes())
    if not secret:
        return f"schedd-{node}"
    return (
        f"schedd-{node}.{hashlib.scrypt(secret, salt=node.encode(), n=2**12, r=8, p=1)[:8].hex()}"
    )
