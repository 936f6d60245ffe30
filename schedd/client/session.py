"""A client's conversation with one daemon: who is waiting for which reply, and is anyone there."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import msgspec

from schedd.client.calls import Call
from schedd.client.results import JobRefused, Unavailable
from schedd.client.transports import Transport
from schedd.errors import Undeliverable
from schedd.protocol import json_encoding, pools, topics
from schedd.protocol.messages import Bytes, Reason
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId

Reply: TypeAlias = tuple[str, Bytes]  # an encoding and a payload
_MAX_UNREAD_BYTES = 64 * 1024 * 1024
_BRIEF_MS = 2
_POLL_SPARE_MS = 0.5


class Inbox:
    """One job's replies, in order. An error comes after those that came before it."""

    __slots__ = ("_error", "_nbytes", "_replies", "_waiter")

    def __init__(self) -> None:
        self._replies: deque[Reply] = deque()
        self._nbytes = 0
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, reply: Reply) -> None:
        if self._nbytes > _MAX_UNREAD_BYTES:
            self.fail(Unavailable(f"{self._nbytes} bytes of its parts were left unread"))
        elif not self._error:
            self._replies.append(reply)
            self._nbytes += len(reply[1])
            self._wake()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake()

    def wait(self) -> asyncio.Future[None] | None:
        """None if `take` can be called at once."""
        if self._replies or self._error:
            return None
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def take(self) -> Reply:
        if not self._replies:
            assert self._error is not None
            raise self._error
        self._nbytes -= len(self._replies[0][1])
        return self._replies.popleft()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Session:
    def __init__(
        self,
        way: Transport,
        node: str,
        token: str,
        window: int,
        on_status: Callable[[Status], None],
        on_reply: Callable[[JobId], None] | None,
    ) -> None:
        """`token` starts the id of each of its jobs."""
        self.on_reply, self._token = on_reply, token
        self.way, self.node, self.window, self._on_status = way, node, window, on_status
        self.inboxes: dict[JobId, Inbox] = {}
        self.status: Status | None = None
        self.serving = False  # a daemon is there that answers
        self.poll_s: dict[str, float] = {}  # how soon a brief job on a GPU is back
        self.pooled = False
        self._own_status: Status | None = None
        self._members: dict[str, Status] = {}
        self._doubts: deque[set[JobId]] = deque()  # jobs that no member has claimed yet
        self._loop: asyncio.AbstractEventLoop | None = None
        self._in_line = 0
        self._closed = False

    @property
    def started(self) -> bool:
        return self._loop is not None and not self._loop.is_closed()

    def start(self) -> None:
        self._closed, self._loop = False, asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._line = asyncio.Lock()  # it is fair, so calls that wait keep their order
        self.way.start(self._receive, self._relink)

    def succeed(self, parents: "Session") -> None:
        """In a forked child, where the parent's must send nothing more."""
        self.status, self._closed, parents._closed = parents.status, parents._closed, True

    async def close(self) -> None:
        for job in self.inboxes:
            self.cancel(job)
        self._closed = True
        if self.started:
            await self.way.close()
            self._update()

    async def until(self, condition: Callable[[Status], bool], timeout_s: float) -> Status:
        self._start_if_needed()
        try:
            async with asyncio.timeout(timeout_s):
                return await self._until(condition)
        except TimeoutError:
            raise self.timed_out(timeout_s) from None

    async def wait_for_room(self, timeout_s: float, began: float) -> None:
        """The caller must open its job before it next yields."""
        if not self._in_line and self._has_room():
            return
        self._start_if_needed()
        self._in_line += 1
        try:
            async with asyncio.timeout(began + timeout_s - time.monotonic()), self._line:
                await self._until(lambda _: self._has_room())
        except TimeoutError:
            raise self.timed_out(timeout_s) from None
        finally:
            self._in_line -= 1

    async def exchange(self, call: Call, timeout_s: float, began: float) -> Reply:
        """Sends a job and waits for its outcome. Giving up cancels it."""
        inbox = self.open(call)
        poll_s = self.poll_s.get(call.job.workload, 0) if self.way.is_local else 0
        try:
            return await self.receive(inbox, timeout_s, began, poll_s)
        except BaseException:
            self.cancel(call.job)
            raise
        finally:
            self.forget(call.job)

    def send(self, job: JobId, encoding: str, payload: Bytes = b"") -> None:
        try:
            if not self._closed:
                self.way.send(topics.job_topic(self.node, job, encoding), payload)
        except Undeliverable as error:
            raise JobRefused("refused", Reason.BAD_INPUT, str(error)) from None

    def cancel(self, job: JobId) -> None:
        if not self.pooled:  # it would go to any member
            self.send(job, "cancel")

    def open(self, call: Call) -> Inbox:
        self.send(call.job, call.encoding, call.payload)
        inbox = self.inboxes[call.job] = Inbox()
        return inbox

    def forget(self, job: JobId) -> None:
        self.inboxes.pop(job, None)
        if self._in_line:
            self._changed.set()

    async def receive(
        self, inbox: Inbox, timeout_s: float, began: float, poll_s: float = 0
    ) -> Reply:
        """The timeout runs from `began`. For `poll_s` the loop is kept from sleeping."""
        if waiter := inbox.wait():
            loop, now = waiter.get_loop(), time.monotonic()
            timer = loop.call_later(began + timeout_s - now, self._give_up, inbox, timeout_s)
            if poll_s:
                _keep_turning(waiter, now + poll_s)
            try:
                await waiter
            finally:
                timer.cancel()
        return inbox.take()

    def timed_out(self, timeout_s: float) -> Unavailable:
        return Unavailable(f"nothing came in {timeout_s:g} s: {self._situation()}")

    def _start_if_needed(self) -> None:
        """A forked child connects at its first call, on whichever loop makes that."""
        if self._closed:
            raise Unavailable(self._situation())
        if not self.started:
            self.start()

    def _give_up(self, inbox: Inbox, timeout_s: float) -> None:
        inbox.fail(self.timed_out(timeout_s))

    def _has_room(self) -> bool:
        return self.serving and len(self.inboxes) < self.window and not self.way.congested

    @property
    def _can_tell(self) -> bool:
        """A retained status may come while the connection is still being set up."""
        return self.way.connected or self.status is self.way.after_loss

    async def _until(self, condition: Callable[[Status], bool]) -> Status:
        while not (self.status and self._can_tell and condition(self.status)):
            if self._closed:
                raise Unavailable(self._situation())
            self._changed.clear()
            await self._changed.wait()
        return self.status

    def _receive(self, topic: str, payload: Bytes) -> None:
        if parsed := topics.parse(topic):
            job, encoding = parsed
            if encoding == pools.PENDING:
                for doubted in self._doubts:
                    doubted.discard(job)
                return
            if inbox := self.inboxes.get(job):
                inbox.put((encoding, payload))
            if (
                self.on_reply
                and job.job.startswith(self._token)
                and not json_encoding.is_part(payload)
            ):
                self.on_reply(job)
        else:
            status = msgspec.json.decode(payload, type=Status) if payload else None
            self._note_status(topic.split("/")[3:], status)

    def _note_status(self, member: list[str], status: Status | None) -> None:
        if not member:
            self._own_status = status
        else:
            self._members[member[0]] = status or Status("offline")
            if self.inboxes and not (status and status.state == "ready"):
                self._doubts.append(set(self.inboxes))
                asyncio.get_running_loop().call_later(pools.GIVE_UP_AFTER_S, self._end_doubt)
        own = self._own_status
        self.pooled = bool(self._members) and (own is None or own.state == "offline")
        self.status = pools.merged(self._members.values()) if self.pooled else own
        if self.status:
            self.poll_s = _poll_times(self.status)
            self._on_status(self.status)
        self._update()

    def _end_doubt(self) -> None:
        for job in self._doubts.popleft() & self.inboxes.keys():
            lost = Unavailable("no reply will come: it was lost with a member of the pool")
            self.inboxes[job].fail(lost)

    def _relink(self) -> None:
        if self.status and not self.way.connected:
            self.status, self._own_status, self._members = self.way.after_loss, None, {}
        self._update()

    def _update(self) -> None:
        if self._closed:
            self.status = None
        state = self.status.state if self.status and self.way.connected else "offline"
        self.serving = state not in ("starting", "offline")
        if self.status is None or self.status.state == "offline":
            for inbox in self.inboxes.values():
                inbox.fail(Unavailable(f"no reply will come: {self._situation()}"))
        self._changed.set()

    def _situation(self) -> str:
        if self._closed:
            return "the client is closed"
        if not self.way.connected:
            return self.way.problem
        if self.status is None:
            return self.way.silence
        advice = self.way.advice if self.serving else ""
        return f"node {self.node!r} is {self.status.state}{advice}"


def _keep_turning(waiter: asyncio.Future[None], until: float) -> None:
    """Waking a process can take longer than all else that schedd does. Other tasks run on."""
    if not waiter.done() and time.monotonic() < until:
        waiter.get_loop().call_soon(_keep_turning, waiter, until)


def _poll_times(status: Status) -> dict[str, float]:
    return {
        name: min(2 * workload.run_ms, _BRIEF_MS) / 1e3 + _POLL_SPARE_MS / 1e3
        for name, workload in status.workloads.items()
        if status.device != "cpu"
        and (workload.class_, workload.kind) == ("critical", "model")
        and workload.run_ms
        and workload.run_ms <= _BRIEF_MS
    }
