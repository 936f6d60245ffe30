"""Connections to the local socket on which a thread waits for its own reply, with no loop."""

import queue
import select
import socket
import time

from schedd.client.calls import Call
from schedd.client.results import Unavailable
from schedd.client.session import Reply, Session
from schedd.client.transports import UnixTransport
from schedd.protocol import json_encoding, topics
from schedd.protocol.messages import Bytes
from schedd.transport import frames


class BlockingConnection:
    """It carries one job at a time. After any error it is of no more use."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        messages = frames.Messages(self._take)
        self._reader = frames.FrameReader(sock, messages.head, messages.body)
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        self._awaited = ""  # the result's topic, up to its encoding
        self._reply: Reply | None = None

    def send(self, topic: str, payload: Bytes, give_up: float) -> None:
        """If this raises, the daemon has no job."""
        frames.send_whole(self._socket, topic, payload, give_up)

    def receive(self, awaited: str, give_up: float, poll_s: float) -> Reply:
        self._awaited, sleep_from = awaited, time.monotonic() + poll_s
        while self._reply is None:
            now = time.monotonic()
            if self._poller.poll(0 if now < sleep_from else max(0, give_up - now) * 1e3):
                while self._reply is None and self._reader.step():
                    pass
            elif now >= give_up:
                raise TimeoutError
        reply, self._reply = self._reply, None
        return reply

    def close(self) -> None:
        self._socket.close()

    def _take(self, topic: str, payload: Bytes) -> None:
        if topic.startswith(self._awaited):
            self._reply = topic[len(self._awaited) :], payload


class ConnectionPool:
    """One for each call in flight, up to the window. They are made as they are needed."""

    def __init__(self, way: UnixTransport, session: Session) -> None:
        self._way, self._session = way, session
        self._idle: list[BlockingConnection] = []
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore written in C
        self._closed = False
        for _ in range(session.window):
            self._turns.put(None)

    def exchange(self, call: Call, timeout_s: float, began: float) -> Reply:
        """As the session's does. Giving up closes the line, which cancels the job."""
        try:
            self._turns.get(timeout=max(0, began + timeout_s - time.monotonic()))
            try:
                return self._exchange(call, began + timeout_s)
            finally:
                self._turns.put(None)
        except (TimeoutError, queue.Empty):
            raise self._session.timed_out(timeout_s) from None

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close()

    def _exchange(self, call: Call, give_up: float) -> Reply:
        topic = topics.job_topic(self._session.node, call.job, call.encoding)
        try:
            line: BlockingConnection | None = self._idle.pop()
        except IndexError:
            line = None
        try:
            try:
                if line:
                    line.send(topic, call.payload, give_up)
            except ConnectionError:  # the daemon has restarted since its last job
                assert line is not None
                line.close()
                line = None
            if line is None:
                line = BlockingConnection(self._way.connect())
                line.send(topic, call.payload, give_up)
            awaited = topics.result_topic(self._session.node, call.job, "")
            reply = line.receive(awaited, give_up, self._session.poll_s.get(call.job.workload, 0))
            if not self._closed and not json_encoding.is_part(reply[1]):
                self._idle.append(line)
                line = None
            if self._session.on_reply:
                self._session.on_reply(call.job)
            return reply
        except TimeoutError:
            raise
        except OSError as error:
            why = f"the daemon is offline, or has no room: {error.strerror or error}"
            raise Unavailable(f"no reply will come: {why}") from None
        finally:
            if line:
                line.close()
