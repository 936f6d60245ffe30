"""Connections to the local socket on which a thread waits for its own reply, with no loop."""

import functools
import queue
import select
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from schedd.client.doorbell import Doorbell
from schedd.client.results import Unavailable
from schedd.client.session import Inbox, Session
from schedd.client.transports import UnixTransport
from schedd.protocol.messages import Bytes
from schedd.protocol.topics import JobId
from schedd.transport import frames


class BlockingConnection:
    """A `Channel` for one job at a time. Its coroutines block, and never suspend."""

    def __init__(self, pool: "ConnectionPool") -> None:
        self._pool = pool
        self._socket: socket.socket | None = None
        self.inboxes: dict[str, Inbox] = {}

    async def send(self, topic: str, payload: Bytes, give_up: float) -> bool:
        reused = self._socket
        try:
            frames.send_whole(reused or self._connect(), topic, payload, give_up)
        except OSError as error:
            if not (reused and isinstance(error, ConnectionError)):
                raise _explained(error) from None
            self.close()
            return False
        return True

    async def wait(
        self, inbox: Inbox, give_up: float, poll_s: float, doorbell: Doorbell | None = None
    ) -> None:
        sleep_from, poller = time.monotonic() + poll_s, self._poller
        try:
            while not (doorbell and doorbell.is_done()):
                now = time.monotonic()
                sleeps = sleep_from <= now < give_up
                if sleeps and doorbell:
                    poller = self._new_poller(*[doorbell.wake] * doorbell.drain())
                    if doorbell.is_done():
                        return
                if poller.poll((give_up - now) * 1e3 if sleeps else 0):
                    while not (doorbell and doorbell.is_done()) and self._reader.step():
                        if inbox.ready:
                            return
                elif now >= give_up:
                    raise TimeoutError
        except OSError as error:
            raise _explained(error) from None

    def release(self, abandoned: JobId | None) -> None:
        if abandoned or self._pool.closed:
            self.close()  # the daemon cancels a closed connection's jobs
        self._pool.idle.append(self)
        self._pool.permits.put(None)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _connect(self) -> socket.socket:
        self._socket = sock = self._pool.transport.connect()
        messages = frames.Messages(functools.partial(self._pool.session.deliver, self.inboxes))
        self._reader = frames.FrameReader(sock, messages.head, messages.body)
        self._poller = self._new_poller()
        return sock

    def _new_poller(self, *others: socket.socket) -> select.poll:
        assert self._socket is not None
        poller = select.poll()
        for each in (self._socket, *others):
            poller.register(each, select.POLLIN)
        return poller


class ConnectionPool:
    """One connection for each call in flight, up to the window. Each connects when first used."""

    def __init__(
        self,
        transport: UnixTransport,
        session: Session,
        run_on_loop: Callable[[Coroutine[Any, Any, object]], object],
    ) -> None:
        self.transport, self.session, self._run_on_loop = transport, session, run_on_loop
        self.closed = False
        self.idle: list[BlockingConnection] = []
        self.permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore written in C
        for _ in range(session.window):
            self.permits.put(None)

    async def acquire(self, give_up: float) -> BlockingConnection:
        if not self.session.serving:
            self._run_on_loop(self.session.acquire(give_up))
        try:
            self.permits.get(timeout=max(0, give_up - time.monotonic()))
            return self.idle.pop()
        except queue.Empty:
            raise TimeoutError from None
        except IndexError:
            return BlockingConnection(self)

    def close(self) -> None:
        self.closed = True
        while self.idle:
            self.idle.pop().close()


def _explained(error: OSError) -> Exception:
    if isinstance(error, TimeoutError):
        return error
    why = f"the daemon is offline, or has no room: {error.strerror or error}"
    return Unavailable(f"no reply will come: {why}")
