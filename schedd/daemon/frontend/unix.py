"""The local socket: the broker's topics and payloads, without the broker."""

import asyncio
import functools
import socket
from collections.abc import Callable

import msgspec

from schedd.config import Config
from schedd.daemon.frontend.attachment import Attachment
from schedd.daemon.frontend.context import Origin, RequestContext
from schedd.daemon.frontend.doorbells import DoorbellConnection
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.reader import RequestReader, send_within_bounds
from schedd.daemon.frontend.routing import route
from schedd.daemon.frontend.switching import OnMode
from schedd.daemon.frontend.unix_listener import SocketListener
from schedd.daemon.programs.registry import Programs
from schedd.protocol import modes, topics
from schedd.protocol.doorbell import is_doorbell_topic
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.programs import is_program_topic
from schedd.protocol.status import Status
from schedd.transport.frames import Connection, Payload, peer_of
from schedd.transport.spool import Spool

MAX_CONNECTIONS = 256
RESERVED_CONNECTIONS = 256  # beyond those, for critical jobs only
_FULL = Failure(
    "refused",
    Reason.QUEUE_FULL,
    f"the socket's {MAX_CONNECTIONS} connections are taken, and its reserve is for critical jobs: "
    "close idle clients, or share one among threads",
)


class ClientConnection:
    def __init__(
        self,
        sock: socket.socket,
        handler: RequestHandler,
        programs: Programs,
        on_close: Callable[["ClientConnection"], None],
        on_mode: OnMode = lambda *_: None,
    ) -> None:
        self._handler, self._programs, self._on_close = handler, programs, on_close
        self._on_mode = on_mode
        self._mode_topic: str | None = None  # while the name is being read
        self.may_send: Callable[[RequestContext], bool] | None = None  # while in the reserve
        self._refusal: Failure | None = None
        self._gone = asyncio.Event()
        self._peer = peer_of(sock)
        self._origin = Origin(self._peer.uid, self._peer.pid)
        self._attachment: Attachment | DoorbellConnection | None = None
        self._is_new = True
        self._status: tuple[str, bytes] | None = None
        self._reader = RequestReader(handler)
        self.connection = Connection(
            sock,
            self._head,
            self._body,
            self._closed,
            self._send_status,
            must_wait=self._reader.must_wait,
            takes_descriptor=True,
        )
        self._send = functools.partial(send_within_bounds, self.connection)

    @property
    def busy(self) -> bool:
        return bool(self._origin.jobs or self._origin.holds or self.connection.backlog)

    async def evict(self) -> None:
        """A job that is sent meanwhile is refused, or else fails to be sent."""
        self._refusal = _FULL
        self.connection.stop_receiving()
        await self._gone.wait()

    def publish_status(self, status: tuple[str, bytes]) -> None:
        """One that is behind with its reading gets only the latest."""
        self._status = None if isinstance(self._attachment, DoorbellConnection) else status
        if not self.connection.backlog:
            self._send_status()

    def _send_status(self) -> None:
        status, self._status = self._status, None
        if status:
            self.connection.send(*status)

    def _head(self, topic: str, size: int) -> Spool | bool:
        if self._is_new:
            self._is_new = False
            if is_program_topic(topic):
                self._attachment = Attachment(
                    topic, self.connection, self._peer.pid, self._programs
                )
                self._reader.head(None)  # so that it yields to critical jobs
            elif is_doorbell_topic(topic):
                self._attachment = DoorbellConnection(
                    topic, self.connection, self._peer.uid, self._handler.doorbells
                )
        if self._attachment:
            return self._attachment.head(topic, size)
        if modes.is_mode_topic(topic):
            if size <= modes.MAX_NAME_BYTES:
                self._mode_topic = topic
            else:
                self._on_mode(topic, modes.TOO_LONG, self._send)
            return self._mode_topic is not None
        context = route(self._handler, self._origin, topic, size, self._send, self._refusal)
        if context and self.may_send and not self.may_send(context):
            self._handler.refuse(context, _FULL)
            context = None
        return self._reader.head(context)

    def _body(self, payload: Payload) -> None:
        if topic := self._mode_topic:
            assert not isinstance(payload, Spool)
            self._mode_topic = None
            self._on_mode(topic, modes.name_in(payload), self._send)
        else:
            (self._attachment or self._reader).body(payload)

    def _closed(self) -> None:
        if self._attachment:
            self._attachment.close()
        self._handler.disconnect(self._origin)
        self._on_close(self)
        self._gone.set()


class UnixFrontend:
    def __init__(
        self, config: Config, handler: RequestHandler, programs: Programs, on_mode: OnMode
    ) -> None:
        self._handler, self._programs, self._on_mode = handler, programs, on_mode
        self._topic = topics.status_topic(config.node)
        self._status = self._topic, msgspec.json.encode(Status("starting"))
        self._clients: set[ClientConnection] = set()
        # The connections that are in the reserve, longest idle first. True if critical.
        self._reserve: dict[ClientConnection, bool] = {}
        self.listener = SocketListener(config, self._add)

    def publish_status(self, status: Status) -> None:
        self._status = self._topic, msgspec.json.encode(status)
        for client in self._clients:
            client.publish_status(self._status)

    async def close(self) -> None:
        await self.listener.close()
        self.publish_status(Status("offline"))
        await asyncio.gather(*(client.connection.flush() for client in self._clients))
        for client in self._clients:
            client.connection.close()

    async def _add(self, sock: socket.socket) -> None:
        client = ClientConnection(sock, self._handler, self._programs, self._forget, self._on_mode)
        if not self._below_limit:
            self._reserve[client] = False
            client.may_send = functools.partial(self._may_send, client)
        self._clients.add(client)
        client.publish_status(self._status)
        if len(self._reserve) > RESERVED_CONNECTIONS:
            await self._least_needed(client).evict()

    @property
    def _below_limit(self) -> bool:
        return len(self._clients) - len(self._reserve) < MAX_CONNECTIONS

    def _may_send(self, client: ClientConnection, context: RequestContext) -> bool:
        below_limit, was_critical = self._below_limit, self._reserve.pop(client)
        if below_limit:
            client.may_send = None
        else:
            self._reserve[client] = was_critical or context.critical
        return below_limit or context.critical

    def _least_needed(self, newcomer: ClientConnection) -> ClientConnection:
        """Only a job shows that a connection is critical, so a newcomer must get its chance."""
        others = ((c, critical) for c, critical in self._reserve.items() if c is not newcomer)
        idle = [client for client, critical in others if not (critical and client.busy)]
        return min(idle, key=self._reserve.__getitem__, default=newcomer)

    def _forget(self, client: ClientConnection) -> None:
        self._clients.remove(client)
        self._reserve.pop(client, None)
