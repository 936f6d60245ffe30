"""How a client reaches the daemon: through a broker, or through its local socket."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from schedd.protocol import topics
from schedd.protocol.messages import Bytes
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId
from schedd.system.forks import keep_from_children
from schedd.transport import addresses
from schedd.transport.credentials import Broker
from schedd.transport.frames import Connection, Messages, peer_of
from schedd.transport.mqtt import MqttConnection
from schedd.transport.mqtt_session import Will
from schedd.transport.reconnect import stay_connected

OnMessage: TypeAlias = Callable[[str, Bytes], None]
_MAX_BACKLOG_BYTES = 64 * 1024 * 1024


class MqttTransport:
    after_loss: Status | None = None  # what a lost connection says of the daemon

    def __init__(self, broker: Broker, node: str, name: str, token: str, qos: int) -> None:
        self._broker, self._node, self._name, self._qos = broker, node, name, qos
        self._identifier = f"{name}-{token}"
        self.is_local = broker.address.is_loopback
        # What it means that no status has come, and that a ready daemon does not answer a job.
        self.silence = f"the broker knows no node {node!r}: check that it is the config's node"
        self.advice = ""
        if broker.username not in (None, name):
            self.advice = "; if the broker has an ACL, set name= to the user name"

    @property
    def connected(self) -> bool:
        return self._connection.connected

    @property
    def congested(self) -> bool:
        """Never by its backlog: a broker that stalls is dropped, with what was queued for it."""
        return self._connection.is_in_doubt

    @property
    def problem(self) -> str:
        return self._connection.problem

    def start(self, on_message: OnMessage, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._wills: dict[JobId, MqttConnection] = {}
        node, members = self._node, topics.member_topic(self._node)  # in case it is a pool
        self._connection = MqttConnection(
            self._broker,
            self._identifier,
            [topics.results_filter(node, self._name), topics.status_topic(node), members],
            lambda _, message: on_message(message.topic, message.payload),
            self._changed,
            qos=self._qos,
            optional=[members],
        )
        self._connection.on_certain = on_change
        self._connection.start()

    def send(self, topic: str, payload: Bytes) -> bool:
        self._connection.publish(topic, payload, self._qos)
        return True

    def set_last_will(self, jobs: JobId) -> bool:
        """Sees to it that those jobs are cancelled if this process dies. True once that holds.

        A connection has one will, and an ACL may allow only some workloads: so one for each.
        """
        if jobs not in self._wills:
            will = Will(topics.job_topic(self._node, jobs, "cancel"), b"")
            identifier = f"{self._identifier}-{len(self._wills)}"
            self._wills[jobs] = MqttConnection(
                self._broker, identifier, [], lambda *_: None, self._changed, qos=0, will=will
            )
            self._wills[jobs].start()
        return self._wills[jobs].connected

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in (self._connection, *self._wills.values())))

    def _changed(self) -> None:
        for each in (self._connection, *self._wills.values()):
            if each.socket:
                keep_from_children(each.socket)
        self._on_change()


class UnixTransport:
    silence = "the daemon does not answer on its socket"
    advice = ""
    after_loss: Status | None = Status("offline")
    is_local = True

    def __init__(self, url: str, node: str) -> None:
        self._given, self._node = url.removeprefix(addresses.UNIX), node
        self._connection: Connection | None = None
        self.problem = "not connected yet"
        self.path: Path | None = None
        self.peer_pid: int | None = None

    @property
    def connected(self) -> bool:
        return self._connection is not None

    @property
    def congested(self) -> bool:
        current = self._connection
        return current is not None and (current.backlog > _MAX_BACKLOG_BYTES or current.hung_up)

    def start(self, on_message: OnMessage, on_change: Callable[[], None]) -> None:
        serve = functools.partial(self._serve, Messages(on_message), on_change)
        self._task = asyncio.create_task(stay_connected(serve, self._on_failure))

    def send(self, topic: str, payload: Bytes) -> bool:
        """False if the daemon had hung up. It is then congested until it has reconnected."""
        if not self._connection:
            return False
        self._connection.send(topic, payload)
        return not self._connection.hung_up

    def set_last_will(self, jobs: JobId) -> bool:
        return True  # the daemon sees the socket close

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    def connect(self) -> socket.socket:
        """Never waits. Raises OSError, with a message that says where it looked."""
        problems = []
        for path in [Path(self._given)] if self._given else addresses.socket_paths(self._node):
            sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            keep_from_children(sock)
            try:
                if path.parent == addresses.user_folder() and not addresses.is_trusted(path.parent):
                    raise OSError("its folder is open to another user")
                sock.connect(str(path))
            except OSError as error:
                sock.close()
                hint = ", so join its group" if isinstance(error, PermissionError) else ""
                problems.append(f"{path} ({error.strerror or error}{hint})")
            else:
                self.path = path
                return sock
        raise OSError(f"no connection to the socket at {' or '.join(problems)}")

    def _on_failure(self, error: OSError) -> None:
        self.problem = str(error)

    async def _serve(self, messages: Messages, on_change: Callable[[], None]) -> None:
        sock = self.connect()
        closed, self.peer_pid = asyncio.Event(), peer_of(sock).pid
        connection = Connection(
            sock, messages.head, messages.body, closed.set, on_change, eager=True
        )
        with contextlib.closing(connection):
            try:
                self._connection = connection
                on_change()
                await closed.wait()
            finally:
                self._connection = self.peer_pid = None
                self.problem = f"the daemon closed {self.path}: it is offline, or has no room"
                on_change()


# Each connects in the background, and again after an outage.
Transport: TypeAlias = MqttTransport | UnixTransport
