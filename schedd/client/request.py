"""The path of every job, blocking or not: wait for room, send, take the replies, clean up."""

import functools
import math
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias, TypeVar

import msgspec

from schedd.client.calls import Answer, Call, CallArgs, RequestCodec, SegmentRemoved, bad_input
from schedd.client.doorbell import Doorbell
from schedd.client.ringer import OpenJob
from schedd.client.session import Inbox, Session
from schedd.errors import Undeliverable
from schedd.protocol.doorbell import RING
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Bytes, Success
from schedd.protocol.status import WorkloadStatus
from schedd.protocol.topics import JobId, job_topic

Outcome = TypeVar("Outcome", Success, Grant)


class Channel(Protocol):
    """What carries a job and does its waiting: `Session` suspends, `BlockingConnection` blocks.

    `give_up` is a time on the monotonic clock, at which a wait ends in TimeoutError.
    """

    inboxes: dict[str, Inbox]  # by the last level of the job's id

    async def send(self, topic: str, payload: Bytes, give_up: float) -> bool:
        """False if the daemon had hung up, and so has no job."""

    async def wait(
        self, inbox: Inbox, give_up: float, poll_s: float, doorbell: Doorbell | None = None
    ) -> None:
        """Until the inbox is ready, or the doorbell done. It does not sleep for `poll_s`."""

    def release(self, abandoned: JobId | None) -> None:
        """Frees the job's room in the window, and cancels it if it was abandoned."""


Acquire: TypeAlias = Callable[[float], Awaitable[Channel]]  # waits for room, until that time


class Request(msgspec.Struct):  # a Struct is made in C, and one is made for each job
    """Send and receive in `with`, and leave that before the caller may touch its inputs again."""

    _args: CallArgs
    _codec: RequestCodec
    _session: Session
    _open: OpenJob | None = None  # if the workload has been armed
    _give_up: float = 0
    _channel: Channel | None = None
    _call: Call | None = None

    def __enter__(self) -> None:
        args = self._args
        self._give_up = (time.monotonic() if args.streams else args.sent_ns / 1e9) + args.timeout_s

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        call, channel = self._call, self._channel
        # A job that runs after this has nowhere to put its result, so it moves no state.
        if call and call.scratch:
            call.scratch.remove()
        if self._open:
            self._leave_ringer(self._open, answered=bool(call and call.outcome))
        if channel:
            if call:
                channel.inboxes.pop(call.job.job, None)
            channel.release(call.job if call and not call.outcome else None)
        if isinstance(error, TimeoutError):
            raise self._session.timed_out(self._args.timeout_s) from None

    async def outcome(self, expected: type[Outcome], acquire: Acquire | None = None) -> Outcome:
        """The whole of a job that has one reply."""
        try:
            with self:
                await self.send(acquire)
                if isinstance(answer := await self.receive(), expected):
                    return answer
                raise bad_input(f"{self._args.workload} streams: call stream()")
        except SegmentRemoved:
            self._args.checks_segments = True
        return await Request(self._args, self._codec, self._session).outcome(expected, acquire)

    async def send(self, acquire: Acquire | None = None) -> None:
        session = self._session
        if not self._open and (ringer := session.ringers.get(self._args.workload)):
            self._open = ringer.enter(None)
        job = self._open
        while True:
            self._channel = channel = await (acquire or session.acquire)(self._give_up)
            if job and acquire:
                job.keep_order(channel, self._give_up)
            ring = f"{RING}{job.ring}" if job and job.ring else ""
            self._call = call = self._call or self._codec.make(
                self._args, session.status, session.pooled
            )
            topic = job_topic(session.node, call.job, call.encoding + ring)
            try:
                if await channel.send(topic, call.payload, self._give_up):
                    channel.inboxes[call.job.job] = Inbox(call.job)  # no reply is read before this
                    return
            except Undeliverable as error:
                call.outcome = "error"
                raise bad_input(str(error)) from None
            if job and job.ring:  # it may go to another daemon now
                job.doorbell = job.ring = None
                job.ringer.close()
            self._channel = None
            channel.release(None)

    async def receive(self) -> Answer:
        """Raises any outcome other than ok. A stream's timeout starts afresh for each part."""
        assert self._channel and self._call
        args, inbox = self._args, self._channel.inboxes[self._call.job.job]
        if args.streams:
            self._give_up = time.monotonic() + args.timeout_s
        poll_s = 0 if args.streams else self._session.poll_s.get(args.workload, 0)
        job = self._open
        if job and job.doorbell and (success := await self._claim(job.doorbell, inbox, poll_s)):
            return success
        if not inbox.ready:
            await self._channel.wait(inbox, self._give_up, poll_s)
        if job:
            job.ring = None  # no later job need wait for the daemon to hear of it
        return self._codec.read(self._call, *inbox.take())

    async def _claim(self, doorbell: Doorbell, inbox: Inbox, poll_s: float) -> Success | None:
        assert self._channel and self._call
        args, served = self._args, self._served()
        most_ms = (served.deadline_ms if served else None) or 0  # none is claimed without it
        deadline_ns = args.sent_ns + 1e6 * min(most_ms, args.deadline_ms or math.inf)
        if not doorbell.is_done():
            doorbell.rehearse()
            await self._channel.wait(inbox, self._give_up, poll_s or doorbell.poll_s, doorbell)
        if success := doorbell.claim(args.sent_ns, deadline_ns):
            self._codec.note_claim(self._call)
            if self._session.on_reply:
                self._session.on_reply(self._call.job)
        return success

    def _leave_ringer(self, job: OpenJob, *, answered: bool) -> None:
        """A doorbell is opened between jobs, since that takes longer than a small job does."""
        job.ringer.leave(job, answered=answered)
        if answered and job.wants_doorbell and job.ringer.may_open and (served := self._served()):
            self._session.call_soon(functools.partial(job.ringer.open, served, self._codec.shared))

    def _served(self) -> WorkloadStatus | None:
        status = self._session.status
        served = status.workloads.get(self._args.workload) if status else None
        return served if served and served.armed else None

    async def set_last_will(self) -> None:
        """Before a stream is sent, so that it is cancelled if this process dies."""
        session, args = self._session, self._args
        status = await session.until(lambda _: session.serving, args.timeout_s)
        served, jobs = status.workloads.get(args.workload), self._codec.all_jobs(args.workload)
        if served and served.streams and not session.pooled:
            await session.until(lambda _: session.transport.set_last_will(jobs), args.timeout_s)

    def release_lease(self) -> None:
        """After a hold's timeout too, since its grant might yet come."""
        if self._call and self._call.outcome != "error":
            self._session.signal(self._call.job, "release")
