"""The local socket: the broker's topics and payloads, without the broker."""

import asyncio
import contextlib
import grp
import logging
import os
import socket
import stat
from collections.abc import Callable

import msgspec

from schedd.config import Config
from schedd.daemon.exchange import Caller, Exchange
from schedd.daemon.inlet import Inlet, send_within_bounds
from schedd.daemon.intake import Intake
from schedd.errors import ScheddError
from schedd.protocol import topics
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.status import Status
from schedd.transport import addresses
from schedd.transport.frames import Connection, Payload, peer_of
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
MAX_CONNECTIONS = 256
RESERVED_CONNECTIONS = 256  # beyond those, for critical jobs only
_OUT_OF_DESCRIPTORS_S = 0.1
_CHECK_S = 1
_NO_ROOM = Failure(
    "refused",
    Reason.QUEUE_FULL,
    f"the socket's {MAX_CONNECTIONS} connections are taken, and its reserve is for critical jobs: "
    "close idle clients, or share one among threads",
)


class Guest:
    def __init__(
        self,
        sock: socket.socket,
        intake: Intake,
        on_close: Callable[["Guest"], None],
        may_send: Callable[["Guest", Exchange], bool] = lambda *_: True,
    ) -> None:
        self._intake, self._may_send, self._on_close = intake, may_send, on_close
        self._refusal: Failure | None = None
        self._gone = asyncio.Event()
        self._caller = Caller(self._send, peer_of(sock).uid)
        self._inlet = inlet = Inlet(intake)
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


class SocketFront:
    def __init__(self, config: Config, intake: Intake) -> None:
        self._intake = intake
        self._group = config.socket.group
        self._topic = topics.status_topic(config.node)
        self._status = self._topic, msgspec.json.encode(Status("starting"))
        self._guests: set[Guest] = set()
        # Those of the guests that are in the reserve, longest idle first. True if critical.
        self._reserve: dict[Guest, bool] = {}
        self._file: os.stat_result | None = None
        self._why_not_back: str | None = None
        self.path = config.socket.path or addresses.socket_paths(config.node)[0]

    @property
    def problem(self) -> str | None:
        with contextlib.suppress(OSError):
            if not self._file or os.path.samestat(self.path.lstat(), self._file):
                return None
        return self._why_not_back or f"the socket {self.path} was removed or replaced"

    def start(self) -> None:
        self.group_id = self._group_id()  # besides the daemon's user, its members may connect
        self._listen()
        self._keeper = asyncio.create_task(self._keep_listening())

    def publish_status(self, status: Status) -> None:
        self._status = self._topic, msgspec.json.encode(status)
        for guest in self._guests:
            guest.tell(self._status)

    async def close(self) -> None:
        self._keeper.cancel()
        self._accepting.cancel()
        await asyncio.wait([self._keeper, self._accepting])
        if not self.problem:
            self.path.unlink(missing_ok=True)
        self.publish_status(Status("offline"))
        await asyncio.gather(*(guest.connection.flush() for guest in self._guests))
        for guest in self._guests:
            guest.connection.close()

    def _listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._bind(listener)
            self._file = self.path.lstat()
        except (OSError, ScheddError) as error:
            listener.close()
            if isinstance(error, ScheddError):
                raise
            raise ScheddError(
                f"socket.path: cannot listen on {self.path}: {error.strerror or error}"
            ) from None
        listener.listen(socket.SOMAXCONN)  # only now can anyone connect
        self._accepting = asyncio.create_task(self._accept(listener))
        self._accepting.add_done_callback(lambda _: listener.close())

    async def _keep_listening(self) -> None:
        """Whatever cleans /tmp may take the file, and its folder too."""
        while True:
            await asyncio.sleep(_CHECK_S)
            accepting, why_not_back = self._accepting, None
            if self.problem:
                try:
                    self._listen()
                except ScheddError as error:
                    why_not_back = str(error)
                else:
                    accepting.cancel()
                    log.warning("the socket %s was lost; listening there again", self.path)
            if why_not_back and why_not_back != self._why_not_back:
                log.error("%s", why_not_back)
            self._why_not_back = why_not_back

    def _bind(self, listener: socket.socket) -> None:
        folder, group = self.path.parent, self.group_id
        if folder == addresses.user_folder():
            folder.mkdir(0o711, exist_ok=True)
            if not addresses.is_trusted(folder):
                raise OSError(f"{folder} is open to another user: remove it, or set a path")
            folder.chmod(0o711)  # whatever the umask, the socket's group must get through
        self._remove_if_stale()
        listener.bind(str(self.path))
        self.path.chmod(0o600)
        if group is not None:
            try:
                os.chown(self.path, -1, group)
            except PermissionError:
                self.path.unlink()
                raise ScheddError(
                    f"socket.group: the daemon's user is not in {self._group!r}: add it"
                ) from None
            self.path.chmod(0o660)

    def _group_id(self) -> int | None:
        if self._group is None:  # a service has a group of its own, and a user may not
            return os.getegid() if self.path.parent == addresses.SERVICE_FOLDER else None
        try:
            return grp.getgrnam(self._group).gr_gid
        except KeyError:
            raise ScheddError(f"socket.group: there is no group {self._group!r}") from None

    def _remove_if_stale(self) -> None:
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(self.path.lstat().st_mode):
                raise OSError("another file is there")
            probe.setblocking(False)
            try:
                probe.connect(str(self.path))
            except ConnectionRefusedError:
                self.path.unlink()
                return
            except BlockingIOError:  # it is alive, and busy or stopped
                pass
            raise OSError("another daemon is serving there: stop it, or give this one another node")

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_OUT_OF_DESCRIPTORS_S)
                continue
            guest = Guest(sock, self._intake, self._forget, self._may_send)
            if not self._has_room:
                self._reserve[guest] = False
            self._guests.add(guest)
            guest.tell(self._status)
            if len(self._reserve) > RESERVED_CONNECTIONS:
                await self._least_needed(guest).evict()
            await asyncio.sleep(0)  # one in a turn

    @property
    def _has_room(self) -> bool:
        return len(self._guests) - len(self._reserve) < MAX_CONNECTIONS

    def _may_send(self, guest: Guest, exchange: Exchange) -> bool:
        if guest not in self._reserve:
            return True
        has_room, was_critical = self._has_room, self._reserve.pop(guest)
        critical = bool(exchange.workload and exchange.workload.critical)
        if not has_room:
            self._reserve[guest] = was_critical or critical
        return has_room or critical

    def _least_needed(self, newcomer: Guest) -> Guest:
        """Only a job shows that a connection is critical, so a newcomer must get its chance."""
        idle = [
            guest
            for guest, critical in self._reserve.items()
            if guest is not newcomer and not (critical and (guest.busy or guest.connection.backlog))
        ]
        return min(idle, key=self._reserve.__getitem__, default=newcomer)

    def _forget(self, guest: Guest) -> None:
        self._guests.remove(guest)
        self._reserve.pop(guest, None)
