"""The local socket: the broker's topics and payloads, without the broker."""

import asyncio
import socket
from collections.abc import Callable

import msgspec

from schedd.config import Config
from schedd.daemon.frontend.context import ReplyChannel, RequestContext
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.reader import RequestReader, send_within_bounds
from schedd.daemon.frontend.unix_listener import SocketListener
from schedd.protocol import topics
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.status import Status
from schedd.transport.frames import Connection, Payload, peer_of
from schedd.transport.spool import Spool

MAX_CONNECTIONS = 256
RESERVED_CONNECTIONS = 256  # beyond those, for critical jobs only
_NO_ROOM = Failure(
    "refused",
    Reason.QUEUE_FULL,
    f"the socket's {MAX_CONNECTIONS} connections are taken, and its reserve is for critical jobs: "
    "close idle clients, or share one among threads",
)


class ClientConnection:
    def __init__(
        self,
        sock: socket.socket,
        intake: RequestHandler,
        on_close: Callable[["ClientConnection"], None],
        may_send: Callable[["ClientConnection", RequestContext], bool] = lambda *_: True,
    ) -> None:
        self._intake, self._may_send, self._on_close = intake, may_send, on_close
        self._refusal: Failure | None = None
        self._gone = asyncio.Event()
        self._caller = ReplyChannel(self._send, peer_of(sock).uid)
        self._inlet = inlet = RequestReader(intake)
        self._status: tuple[str, bytes] | None = None
        self.connection = Connection(
            sock, self._head, inlet.body, self._closed, self._send_status, must_wait=inlet.must_wait
        )

    @property
    def busy(self) -> bool:
        return bool(self._caller.jobs or self._caller.holds)

    async def evict(self) -> None:
        """A job that crosses this on its way is refused, or else fails to be sent."""
        self._refusal = _NO_ROOM
        self.connection.stop_receiving()
        await self._gone.wait()

    def tell(self, status: tuple[str, bytes]) -> None:
        """One that is behind with its reading gets only the latest."""
        self._status = status
        if not self.connection.backlog:
            self._send_status()

    def _send_status(self) -> None:
        status, self._status = self._status, None
        if status:
            self.connection.send(*status)

    def _send(self, topic: str, payload: Payload) -> None:
        send_within_bounds(self.connection, topic, payload)

    def _head(self, topic: str, size: int) -> Spool | bool:
        exchange = self._intake.begin(topic, size, self._caller, self._refusal)
        if exchange and not self._may_send(self, exchange):
            exchange.respond(_NO_ROOM)
            exchange = None
        return self._inlet.head(exchange)

    def _closed(self) -> None:
        self._intake.abandon(self._caller)
        self._on_close(self)
        self._gone.set()


class UnixFrontend:
    def __init__(self, config: Config, intake: RequestHandler) -> None:
        self._intake = intake
        self._topic = topics.status_topic(config.node)
        self._status = self._topic, msgspec.json.encode(Status("starting"))
        self._guests: set[ClientConnection] = set()
        # Those of the guests that are in the reserve, longest idle first. True if critical.
        self._reserve: dict[ClientConnection, bool] = {}
        self._listener = SocketListener(config, self._add)
        self.path = self._listener.path

    @property
    def problem(self) -> str | None:
        return self._listener.problem

    def start(self) -> None:
        self._listener.start()
        self.group_id = self._listener.group_id

    def publish_status(self, status: Status) -> None:
        self._status = self._topic, msgspec.json.encode(status)
        for guest in self._guests:
            guest.tell(self._status)

    async def close(self) -> None:
        await self._listener.close()
        self.publish_status(Status("offline"))
        await asyncio.gather(*(guest.connection.flush() for guest in self._guests))
        for guest in self._guests:
            guest.connection.close()

    async def _add(self, sock: socket.socket) -> None:
        guest = ClientConnection(sock, self._intake, self._forget, self._may_send)
        if not self._has_room:
            self._reserve[guest] = False
        self._guests.add(guest)
        guest.tell(self._status)
        if len(self._reserve) > RESERVED_CONNECTIONS:
            await self._least_needed(guest).evict()

    @property
    def _has_room(self) -> bool:
        return len(self._guests) - len(self._reserve) < MAX_CONNECTIONS

    def _may_send(self, guest: ClientConnection, exchange: RequestContext) -> bool:
        if guest not in self._reserve:
            return True
        has_room, was_critical = self._has_room, self._reserve.pop(guest)
        critical = bool(exchange.workload and exchange.workload.critical)
        if not has_room:
            self._reserve[guest] = was_critical or critical
        return has_room or critical

    def _least_needed(self, newcomer: ClientConnection) -> ClientConnection:
        """Only a job shows that a connection is critical, so a newcomer must get its chance."""
        idle = [
            guest
            for guest, critical in self._reserve.items()
            if guest is not newcomer and not (critical and (guest.busy or guest.connection.backlog))
        ]
        return min(idle, key=self._reserve.__getitem__, default=newcomer)

    def _forget(self, guest: ClientConnection) -> None:
        self._guests.remove(guest)
        self._reserve.pop(guest, None)
