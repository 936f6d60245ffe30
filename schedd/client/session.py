"""A client's conversation with one daemon: who is waiting for which reply, and is anyone there."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import msgspec

from schedd.client.doorbell import Doorbell
from schedd.client.results import Unavailable
from schedd.client.ringer import Ringer
from schedd.client.transports import Transport, UnixTransport
from schedd.compat import Self, timeout
from schedd.protocol import pools, topics
from schedd.protocol.doorbell import doorbell_topic
from schedd.protocol.json_encoding import is_part
from schedd.protocol.messages import Bytes
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId

Reply: TypeAlias = tuple[str, Bytes]  # an encoding and a payload
_MAX_UNREAD_BYTES = 64 * 1024 * 1024
_SHORT_JOB_MS = 5  # as profiled, which for a job of 1 ms may be over 2
_POLL_SPARE_MS = 1.5
_SPINS = range(200)  # some 20 us, between turns of the loop


class Inbox:
    """One job's replies, in order. An error comes after those that came before it."""

    __slots__ = ("_error", "_nbytes", "_replies", "job", "ready", "waiter")

    def __init__(self, job: JobId) -> None:
        self.job = job
        self.ready = False  # `take` may be called
        self.waiter: asyncio.Future[None] | None = None
        self._replies: deque[Reply] = deque()
        self._nbytes = 0
        self._error: Exception | None = None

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

    def take(self) -> Reply:
        if not self._replies:
            assert self._error is not None
            raise self._error
        reply = self._replies.popleft()
        self._nbytes -= len(reply[1])
        self.ready = bool(self._replies or self._error)
        return reply

    def _wake(self) -> None:
        self.ready = True
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class Session:
    """It is also the `Channel` that all the jobs of its event loop share."""

    def __init__(
        self,
        transport: Transport,
        node: str,
        name: str | None,
        token: str,
        window: int,
        on_status: Callable[[Status], None],
        on_reply: Callable[[JobId], None] | None,
    ) -> None:
        """`token` starts the id of each of its jobs. With no `name` it opens no doorbells."""
        self._on_status, self.on_reply, self._token = on_status, on_reply, token
        self.transport, self.node, self.window = transport, node, window
        self._name = name
        self.inboxes: dict[str, Inbox] = {}
        self.ringers: dict[str, Ringer] = {}  # for the workloads that have been armed
        self.status: Status | None = None
        self.serving = False  # a daemon is there that answers
        self.poll_s: dict[str, float] = {}  # how soon a short job on a GPU is back
        self.pooled = False
        self._own_status: Status | None = None
        self._members: dict[str, Status] = {}
        self._unconfirmed: deque[set[str]] = deque()  # jobs that no member has claimed yet
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting = 0
        self._closed = False

    @property
    def started(self) -> bool:
        return self._loop is not None and not self._loop.is_closed()

    def start(self) -> None:
        self._closed, self._loop = False, asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._queue = asyncio.Lock()  # it is fair, so calls that wait keep their order
        self.transport.start(self._receive, self._on_connection_change)

    def succeed(self, parents: "Session") -> None:
        """In a forked child, where the parent's must send nothing more."""
        self.status, self._closed, parents._closed = parents.status, parents._closed, True

    async def close(self) -> None:
        for inbox in self.inboxes.values():
            self._cancel(inbox.job)
        self._closed = True
        for ringer in self.ringers.values():
            ringer.close()
        if self.started:
            await self.transport.close()
            self._update()

    async def until(self, condition: Callable[[Status], bool], timeout_s: float) -> Status:
        self._start_if_needed()
        try:
            async with timeout(timeout_s):
                return await self._until(condition)
        except TimeoutError:
            raise self.timed_out(timeout_s) from None

    async def acquire(self, give_up: float) -> Self:
        """Waits for room in the window. The caller must add its inbox before it next yields."""
        if self._waiting or not self._has_room():
            self._start_if_needed()
            self._waiting += 1
            try:
                async with timeout(give_up - time.monotonic()), self._queue:
                    await self._until(lambda _: self._has_room())
            finally:
                self._waiting -= 1
        return self

    async def send(self, topic: str, payload: Bytes, give_up: float) -> bool:
        return self.transport.send(topic, payload)

    async def wait(
        self, inbox: Inbox, give_up: float, poll_s: float, doorbell: Doorbell | None = None
    ) -> None:
        # Waking a process can take longer than all else that schedd does. Other tasks run on.
        sleep_from = time.monotonic() + poll_s
        while time.monotonic() < sleep_from:
            if inbox.ready or (doorbell and doorbell.is_done_within(_SPINS)):
                return
            await asyncio.sleep(0)
        if inbox.ready or (doorbell and doorbell.is_done()):
            return
        loop = asyncio.get_running_loop()
        waiter = inbox.waiter = loop.create_future()
        timer = loop.call_later(give_up - time.monotonic(), inbox.fail, TimeoutError())

        def on_wake(doorbell: Doorbell) -> None:
            if not doorbell.drain():
                loop.remove_reader(wake)
            if doorbell.is_done() and not waiter.done():
                waiter.set_result(None)

        if doorbell:
            loop.add_reader(wake := doorbell.wake.fileno(), on_wake, doorbell)
        try:
            await waiter
        finally:
            timer.cancel()
            if doorbell:
                loop.remove_reader(wake)

    def release(self, abandoned: JobId | None) -> None:
        if abandoned:
            self._cancel(abandoned)
        if self._waiting:
            self._changed.set()

    def call_soon(self, callback: Callable[[], None]) -> None:
        """On its loop, from any thread, unless it is closed by then."""
        if self._loop and self.started:
            self._loop.call_soon_threadsafe(lambda: None if self._closed else callback())

    def signal(self, job: JobId, what: Literal["cancel", "release"]) -> None:
        if not self._closed:
            self.transport.send(topics.job_topic(self.node, job, what), b"")

    def deliver(self, inboxes: Mapping[str, Inbox], topic: str, payload: Bytes) -> bool:
        """Matches a reply to its job, on any channel. False if the message is no reply."""
        match topic.split("/"):
            case [_, _, _, _, _, job, pools.PENDING]:
                for jobs in self._unconfirmed:
                    jobs.discard(job)
            case [_, _, _, workload, client, job, encoding]:
                if inbox := inboxes.get(job):
                    inbox.put((encoding, payload))
                if self.on_reply and job.startswith(self._token) and not is_part(payload):
                    self.on_reply(JobId(workload, client, job))
            case [_, _, "status", *_]:
                return False
        return True

    def timed_out(self, timeout_s: float) -> Unavailable:
        return Unavailable(f"nothing came in {timeout_s:g} s: {self._situation()}")

    def _start_if_needed(self) -> None:
        """A forked child connects at its first call, on whichever loop makes that."""
        if self._closed:
            raise Unavailable(self._situation())
        if not self.started:
            self.start()

    def _cancel(self, job: JobId) -> None:
        if not self.pooled:  # it would go to any member
            self.signal(job, "cancel")

    def _has_room(self) -> bool:
        return self.serving and len(self.inboxes) < self.window and not self.transport.congested

    @property
    def _status_is_current(self) -> bool:
        """A retained status may come while the connection is still being set up."""
        return self.transport.connected or self.status is self.transport.after_loss

    async def _until(self, condition: Callable[[Status], bool]) -> Status:
        while not (self.status and self._status_is_current and condition(self.status)):
            if self._closed:
                raise Unavailable(self._situation())
            self._changed.clear()
            await self._changed.wait()
        return self.status

    def _receive(self, topic: str, payload: Bytes) -> None:
        if not self.deliver(self.inboxes, topic, payload):
            status = msgspec.json.decode(payload, type=Status) if payload else None
            self._note_status(topic.split("/")[3:], status)

    def _note_status(self, member: list[str], status: Status | None) -> None:
        if not member:
            self._own_status = status
        else:
            self._members[member[0]] = status or Status("offline")
            if self.inboxes and not (status and status.state == "ready"):
                self._unconfirmed.append(set(self.inboxes))
                asyncio.get_running_loop().call_later(pools.GIVE_UP_AFTER_S, self._fail_unconfirmed)
        own = self._own_status
        self.pooled = bool(self._members) and (own is None or own.state == "offline")
        self.status = pools.merged(self._members.values()) if self.pooled else own
        if self.status:
            self.poll_s = _poll_times(self.status) if self.transport.is_local else {}
            self._add_ringers(self.status)
            self._on_status(self.status)
        self._update()

    def _add_ringers(self, status: Status) -> None:
        for name, workload in status.workloads.items():
            if workload.armed and self._name and isinstance(self.transport, UnixTransport):
                topic = doorbell_topic(self.node, name, self._name)
                self.ringers.setdefault(name, Ringer(self.transport.connect, topic))

    def _fail_unconfirmed(self) -> None:
        for job in self._unconfirmed.popleft() & self.inboxes.keys():
            lost = Unavailable("no reply will come: it was lost with a member of the pool")
            self.inboxes[job].fail(lost)

    def _on_connection_change(self) -> None:
        if self.status and not self.transport.connected:
            self.status, self._own_status, self._members = self.transport.after_loss, None, {}
        self._update()

    def _update(self) -> None:
        if self._closed:
            self.status = None
        state = self.status.state if self.status and self.transport.connected else "offline"
        self.serving = state not in ("starting", "offline")
        if self.status is None or self.status.state == "offline":
            for inbox in self.inboxes.values():
                inbox.fail(Unavailable(f"no reply will come: {self._situation()}"))
        self._changed.set()

    def _situation(self) -> str:
        if self._closed:
            return "the client is closed"
        if not self.transport.connected:
            return self.transport.problem
        if self.status is None:
            return self.transport.silence
        advice = self.transport.advice if self.serving else ""
        return f"node {self.node!r} is {self.status.state}{advice}"


def _poll_times(status: Status) -> dict[str, float]:
    return {
        name: (workload.run_ms + _POLL_SPARE_MS) / 1e3
        for name, workload in status.workloads.items()
        if status.device != "cpu"
        and (workload.class_, workload.kind) == ("critical", "model")
        and workload.run_ms
        and workload.run_ms <= _SHORT_JOB_MS
    }
