"""Topics and payloads over a stream socket: two lengths, the topic, the payload."""

import asyncio
import contextlib
import os
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from schedd.system import watchdog
from schedd.transport.spool import Spool

Payload: TypeAlias = bytes | bytearray | Spool
# Gets the topic and the payload's size. Says where the payload goes: a spool, memory or nowhere.
OnHead: TypeAlias = Callable[[str, int], Spool | bool]
OnBody: TypeAlias = Callable[[Payload], None]

MAX_TOPIC_BYTES = 8192
_LENGTHS = struct.Struct("<II")
_PEER = struct.Struct("iII")
_ENDED = 0, "the other end closed it"
_FIRST_READ = 16 * 1024
_EAGER_STEPS = 64
_FLUSH_S = 2
_CHUNK = 256 * 1024  # the most that one step moves


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_of(sock: socket.socket) -> Peer:
    return Peer(*_PEER.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)))


def head(topic: str, size: int) -> bytes:
    encoded = topic.encode()
    return _LENGTHS.pack(len(encoded), size) + encoded


def send_whole(
    sock: socket.socket, topic: str, payload: bytes | bytearray, give_up: float | None = None
) -> None:
    """Waits for room on a non-blocking socket, until that time on the monotonic clock."""
    start = head(topic, len(payload))
    rest: bytes | bytearray | memoryview = payload
    while True:
        try:
            sent = sock.sendmsg((start, rest), (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        if sent == len(start) + len(rest):
            return
        start, rest = start[sent:], memoryview(rest)[max(0, sent - len(start)) :]
        poller = select.poll()
        poller.register(sock, select.POLLOUT)
        if not poller.poll(give_up and max(0, give_up - time.monotonic()) * 1e3):
            raise TimeoutError


class FrameReader:
    """Reads a non-blocking socket in steps, each of at most one frame and one chunk."""

    def __init__(
        self,
        sock: socket.socket,
        on_head: OnHead,
        on_body: OnBody,
        takes_descriptor: bool = False,
        max_topic_bytes: int = MAX_TOPIC_BYTES,
    ) -> None:
        self._socket, self._on_head, self._on_body = sock, on_head, on_body
        self._max_topic_bytes = max_topic_bytes
        self.unread = b""  # taken from the socket, which will not announce it again
        self._left = 0  # of the payload under way
        self._store: bytearray | Spool | None = None
        self._recv: Callable[[int], bytes] = self._recv_first if takes_descriptor else sock.recv
        self.descriptors: list[int] = []  # that came with the stream's first bytes

    def step(self) -> bool:
        """False if it must wait for the socket. Raises OSError at the end of the stream."""
        try:
            if self._left:
                self._read_payload()
                return True
            while not (self.unread and self._take_head()):
                self.unread += self._receive(_FIRST_READ)
        except BlockingIOError:
            return False
        return True

    def _receive(self, size: int) -> bytes:
        if data := self._recv(size):
            return data
        raise ConnectionResetError(*_ENDED)

    def _recv_first(self, size: int) -> bytes:
        data, self.descriptors, *_ = socket.recv_fds(self._socket, size, 2)
        self._recv = self._socket.recv
        return data

    def _take_head(self) -> bool:
        data = self.unread
        if len(data) < _LENGTHS.size:
            return False
        topic_size, size = _LENGTHS.unpack_from(data)
        if topic_size > self._max_topic_bytes:
            raise ConnectionAbortedError(0, "what came is not a frame")
        start = _LENGTHS.size + topic_size
        if len(data) < start:
            return False
        first, self.unread = data[start : start + size], data[start + size :]
        self._left = size - len(first)
        where = self._on_head(data[_LENGTHS.size : start].decode(errors="replace"), size)
        if where is True and not self._left:
            self._on_body(first)
        elif where is True:
            self._store = bytearray(size)
            self._store[: len(first)] = first
        elif where is not False:
            self._store = where
            where.append(first)
            self._end_if_whole()
        return True

    def _read_payload(self) -> None:
        store, most = self._store, min(self._left, _CHUNK)
        if isinstance(store, bytearray):
            size = self._socket.recv_into(memoryview(store)[-self._left :], most)
            if not size:
                raise ConnectionResetError(*_ENDED)
            self._left -= size
        else:
            data = self._receive(most)
            self._left -= len(data)
            if store is not None:
                store.append(data)
        self._end_if_whole()

    def _end_if_whole(self) -> None:
        if not self._left and (store := self._store) is not None:
            self._store = None
            self._on_body(store)


class Messages:
    """Takes whole messages from a `FrameReader`."""

    def __init__(self, on_message: Callable[[str, bytes | bytearray], object]) -> None:
        self._on_message = on_message

    def head(self, topic: str, size: int) -> bool:
        self._topic = topic
        return True

    def body(self, payload: Payload) -> None:
        assert not isinstance(payload, Spool)
        self._on_message(self._topic, payload)


class Connection:
    """Takes one step in each iteration of the loop, so that no connection starves the others."""

    def __init__(
        self,
        sock: socket.socket,
        on_head: OnHead,
        on_body: OnBody,
        on_close: Callable[[], None],
        on_drain: Callable[[], None] = lambda: None,
        *,
        eager: bool = False,
        must_wait: Callable[[], bool] = lambda: False,
        takes_descriptor: bool = False,
        max_topic_bytes: int = MAX_TOPIC_BYTES,
    ) -> None:
        """An eager one takes many steps at once, for a process that has nothing more urgent."""
        self._must_wait = must_wait
        self._steps = range(_EAGER_STEPS if eager else 1)
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _CHUNK)
        self._socket, self._on_close, self._on_drain = sock, on_close, on_drain
        self._reader = FrameReader(sock, on_head, on_body, takes_descriptor, max_topic_bytes)
        self._more: asyncio.Handle | None = None
        self._outbox: deque[tuple[bytes | bytearray | Spool, int]] = deque()  # each with its size
        self._reset = 0
        self._sent = 0  # of the first in the outbox
        self.backlog = 0  # bytes that the other end has not taken yet
        self.closed = False
        self.hung_up = False  # what is sent is dropped, as a send has found or as it is closed
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock.fileno(), self._read)

    @property
    def waiting(self) -> int:
        """How many frames the backlog holds."""
        return len(self._outbox) // 2

    @property
    def descriptors(self) -> list[int]:
        """Those that came with the first frame. They are closed with the connection."""
        return self._reader.descriptors

    def close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def send(self, topic: str, payload: Payload) -> None:
        """Writes at once if it can. A closed connection drops it."""
        size = len(payload)
        parts: tuple[Payload, ...] = (head(topic, size), payload)
        sent = 0
        if self.closed:
            return
        if not self._outbox:
            try:
                ready = parts[:1] if isinstance(payload, Spool) else parts
                sent = self._socket.sendmsg(ready, (), socket.MSG_NOSIGNAL)  # type: ignore[arg-type]
            except BlockingIOError:
                pass
            except OSError:  # reading will come to the end too
                self.hung_up = True
                return
            if sent == len(parts[0]) + size:
                return
            self._sent = sent
            self._loop.add_writer(self._socket.fileno(), self._write)
        self._outbox += (parts[0], len(parts[0])), (payload, size)
        self.backlog += len(parts[0]) + size - sent

    async def flush(self) -> None:
        """Gives the other end a while to take the backlog."""
        with contextlib.suppress(TimeoutError):
            async with watchdog.timeout(_FLUSH_S):
                while self.backlog:
                    await asyncio.sleep(0.01)

    def stop_receiving(self) -> None:
        """What has been sent is still read, and then it closes. Later sends fail at the sender."""
        if not self.closed:
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """`on_close` comes later, as the caller may be in the middle of a decision."""
        if not self.closed:
            self.closed, self.hung_up, self.backlog = True, True, 0
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._outbox.clear()
            self._loop.call_soon(self._after_close)

    def _after_close(self) -> None:
        self.close_descriptors()
        del self._reader  # with any payload that came in part
        self._on_close()

    def _read(self) -> None:
        if self._more:  # a step is booked already
            return
        try:
            for _ in self._steps:
                if self.closed:
                    return
                if not ((self._must_wait() or self._reader.step()) and self._reader.unread):
                    if self.closed or not self._was_reset():
                        return
                    break
            self._more = self._loop.call_soon(self._read_more)
        except OSError:
            self.close()
        except BaseException:  # the position in the stream is lost
            self.close()
            raise

    def _was_reset(self) -> bool:
        """By a peer that left something unread. uvloop then calls the reader one last time."""
        self._reset = self._reset or self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return bool(self._reset)

    def _read_more(self) -> None:
        self._more = None
        self._read()

    def _write(self) -> None:
        outbox, budget = self._outbox, _CHUNK
        with contextlib.suppress(BlockingIOError):
            while outbox and budget > 0:
                payload, size = outbox[0]
                if self._sent >= size:
                    self._sent -= outbox.popleft()[1]
                    continue
                sent = self._write_some(payload, min(size - self._sent, _CHUNK))
                self._sent += sent
                self.backlog -= sent
                budget -= max(sent, _CHUNK // 32)
        if not outbox:
            self._loop.remove_writer(self._socket.fileno())
            self._on_drain()

    def _write_some(self, payload: Payload, size: int) -> int:
        try:
            if isinstance(payload, Spool):
                return os.sendfile(self._socket.fileno(), payload.descriptor, self._sent, size)
            rest = memoryview(payload)[self._sent : self._sent + size]
            return self._socket.send(rest, socket.MSG_NOSIGNAL)
        except ConnectionError:  # reading will come to the end too
            return size
