"""Takes each request through its states: from a front end, to the scheduler, to its reply.

A front end calls `begin` with a request's header, and `arrive` with its payload.
"""

import asyncio
import functools
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

from schedd.admission.decision import Refusal
from schedd.config import Config
from schedd.daemon.frontend import decoding, limits, replies
from schedd.daemon.frontend.codec.messages import Answer, Wake
from schedd.daemon.frontend.codec.supervisor import CodecProcess
from schedd.daemon.frontend.context import (
    MOVES,
    UNANSWERED,
    Header,
    InflightQuota,
    Origin,
    RequestContext,
    State,
)
from schedd.daemon.frontend.doorbells import DoorbellRegistry
from schedd.daemon.telemetry.metrics import Metrics
from schedd.daemon.workers.doorbells import Rung
from schedd.errors import Undeliverable
from schedd.policies.base import Ticket
from schedd.protocol import json_encoding
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.inputs import NeedsCodec
from schedd.protocol.messages import BadInput, Failure, Options, Reason, Request, Success, boot_id
from schedd.protocol.topics import JobId
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.job import IllegalMove, Job, Outcome
from schedd.scheduler.workload import Workload
from schedd.system.malloc import keep_freed_memory
from schedd.system.watchdog import Watchdog
from schedd.tensors import total_values
from schedd.transport.frames import Payload
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
_EXPIRED = Failure("expired", Reason.DEADLINE, "its deadline passed before it was decoded")
_CANCELLED = Failure("refused", Reason.CANCELLED, "it was cancelled")
_SPENT = Failure("refused", Reason.TOO_LATE, "its deadline_ms is zero or less")
# Such a request never became a job, so its id may be used again once it is fixed.
_NOT_A_JOB = (Reason.BAD_INPUT, Reason.UNKNOWN_WORKLOAD)


class RequestHandler:
    def __init__(
        self, driver: Driver, metrics: Metrics, on_hold: Callable[[str, int | None], None]
    ) -> None:
        self._on_hold = on_hold
        self._driver, self._metrics = driver, metrics
        self.is_quiet, self.ignore = driver.is_quiet, metrics.ignored
        self._quotas: dict[str | None, InflightQuota] = defaultdict(InflightQuota)
        # Critical jobs have one to themselves.
        self._codecs = {True: CodecProcess(niceness=0), False: CodecProcess(niceness=10)}
        self._workloads: Mapping[str, Workload] = {}
        self._left_out: Mapping[str, Refusal] = {}
        self.doorbells = DoorbellRegistry(driver, lambda name: self._workloads.get(name))
        self.closed: Failure | None = Failure("refused", Reason.NOT_READY, "schedd is starting")

    @property
    def open_jobs(self) -> int:
        return sum(quota.recent.open_jobs for quota in self._quotas.values())

    async def prepare_for(self, config: Config, workloads: Mapping[str, Workload]) -> None:
        """Starts the codec processes that a job with a deadline might wait for."""
        for name, workload in workloads.items():
            declared, model = config.workloads[name], workload.model
            values = total_values(model.signature.inputs) + total_values(model.outputs)
            audio = model.signature.takes_sound
            if declared.critical and model.signature.pictures:  # its JPEGs pass through the heap
                keep_freed_memory()
            large = values > replies.INLINE_JSON_VALUES / 8
            if declared.image or audio or (large and declared.deadline_ms):
                awake: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
                self._codecs[declared.critical].run(awake, Wake(audio), None, awake.set_result)
                await asyncio.shield(awake)

    def apply_deployment(
        self, workloads: Mapping[str, Workload], left_out: Mapping[str, Refusal]
    ) -> None:
        self._workloads, self._left_out, self.closed = workloads, left_out, None

    async def close(self) -> None:
        for codec in self._codecs.values():
            await codec.close()

    # What a front end calls.

    def begin(
        self, header: Header, origin: Origin, refusal: Failure | None = None
    ) -> RequestContext | None:
        """None if the payload is not wanted. It goes in the context's spool, if that has one."""
        now, workload = time.monotonic_ns(), self._workloads.get(header.id.workload)
        quota = self._quotas[workload.name if workload else None]
        if header.id in origin.jobs or not quota.recent.open(header.id, now):
            self.ignore("duplicate")
            return None
        critical = workload is not None and workload.critical
        rung = header.ring and self.doorbells.hear(origin.uid, header.id, header.ring)
        if rung and rung.take:
            now = rung.take.began_ns
        if workload and critical:
            self._driver.post(events.HeaderSeen(workload))
        has_deadline = bool(workload and workload.reservation.traits.deadline_ns)
        context = origin.jobs[header.id] = RequestContext(
            header, origin, now, workload, critical, quota, self._codecs[critical], has_deadline
        )
        context.rung = rung
        if refusal := self.closed or refusal or self._reserve(context):
            self.refuse(context, refusal)
            return None
        return (
            None if header.options and self._refuse_if_spent(context, header.options) else context
        )

    def await_payload(self, context: RequestContext) -> None:
        """A sender that stops half-way must not keep its share of the quota."""
        within_s = limits.arrival_s(context.nbytes)
        detail = f"expected its whole payload within {within_s:.0f} s; it stopped coming"
        stalled = Failure("refused", Reason.BAD_INPUT, detail)
        context.timer = Watchdog(within_s, functools.partial(self.refuse, context, stalled))

    def arrive(self, context: RequestContext, payload: Payload) -> None:
        if context.state != "reading":  # it was cancelled as it came
            return
        try:
            request = self._decode(context, decoding.decode, payload)
        except NeedsCodec:
            self._convert(context)
            return
        if request and context.header.id.client in context.quota.reorder_buffers:
            self._buffer(context, "decoded", request.options)
        elif request:
            self._schedule(context)

    def refuse(self, context: RequestContext, failure: Failure) -> None:
        """For a request that is not scheduled yet."""
        context.codec.withdraw(context)
        self._respond(context, failure)
        self._drain_buffer(context)

    def cancel(self, context: RequestContext) -> None:
        if context.state == "scheduled" and context.workload:
            self._driver.post(events.Cancelled(context.workload, context.header.id))
        elif context.state in UNANSWERED:
            self.refuse(context, _CANCELLED)

    def cancel_named(self, job_id: JobId, origin: Origin, *, holds_only: bool) -> None:
        """A job's name that ends in `*` stands for all of that client's that start so."""
        named = {job_id}
        if job_id.job.endswith("*"):
            known = [*origin.jobs, *(held for _, held in origin.holds.values())]
            start = job_id.job[:-1]
            named = {job for job in known if job[:2] == job_id[:2] and job.job.startswith(start)}
        for job in named:
            context = origin.jobs.get(job)
            if context and (context.header.encoding == "hold" or not holds_only):
                self.cancel(context)
        if (hold := origin.holds.get(job_id.workload)) and hold[1] in named:
            del origin.holds[job_id.workload]
            self._driver.post(events.Cancelled(*hold))

    def disconnect(self, origin: Origin) -> None:
        """It has gone, so nothing is kept or done for it."""
        for workload in self._workloads.values():
            if workload.states:
                self._driver.post(events.Disconnected(workload, origin))
        for context in reversed(list(origin.jobs.values())):  # or each would start the next
            self.cancel(context)
        for _, job_id in list(origin.holds.values()):
            self.cancel_named(job_id, origin, holds_only=True)

    def _move(self, context: RequestContext, state: State) -> None:
        if state not in MOVES[before := context.state]:
            raise IllegalMove(f"{context.header.id} cannot be {state}, as it is {before}")
        context.state = state
        if context.timer and (before, state) != ("decoding", "decoded"):  # its deadline stands
            context.timer.cancel()
            context.timer = None
        if before == "reading" and state != "scheduled" and context.critical and context.workload:
            self._driver.post(events.HeaderDropped(context.workload))  # it is not coming at once

    # Before the scheduler.

    def _reserve(self, context: RequestContext) -> Failure | None:
        header, workload = context.header, context.workload
        if workload is None:
            return self._not_served(header.id.workload)
        if workload.inactive:
            return workload.inactive
        spooled = decoding.needs_spool(header.encoding, header.size, critical=context.critical)
        if refusal := limits.check(context, workload):
            return refusal
        context.nbytes = header.size
        context.quota.nbytes += header.size
        try:
            context.spool = Spool() if spooled else None
        except OSError as error:
            return Failure("refused", Reason.QUEUE_FULL, f"there is no room for it: {error}")
        return None

    def _not_served(self, name: str) -> Failure:
        if refusal := self._left_out.get(name):
            return Failure("refused", Reason.NOT_ADMITTED, f"{name} is left out: {refusal}")
        detail = f"expected a workload ({', '.join(self._workloads)}); got {name[:64]!r}"
        return Failure("refused", Reason.UNKNOWN_WORKLOAD, detail)

    def _decode(
        self, context: RequestContext, decode: Callable[[RequestContext, Any], Request], given: Any
    ) -> Request | None:
        try:
            request = context.request = decode(context, given)
        except NeedsCodec:
            raise
        except Exception as error:  # a payload that trips a decoder still gets its reply
            if not isinstance(error, BadInput):
                log.exception("a payload could not be decoded")
            self.refuse(context, Failure("refused", Reason.BAD_INPUT, str(error)))
            return None
        return None if self._refuse_if_spent(context, request.options) else request

    def _refuse_if_spent(self, context: RequestContext, options: Options) -> bool:
        if spent := options.deadline_ms is not None and not options.deadline_ms > 0:
            context.has_deadline = True  # so it counts as a miss
            self.refuse(context, _SPENT)
        return spent

    def _buffer(self, context: RequestContext, state: State, options: Options) -> None:
        assert context.workload is not None
        self._move(context, state)
        context.quota.reorder_buffers.setdefault(context.header.id.client, deque()).append(context)
        context.quota.converting += 1
        ticket, _ = _ticket(context, context.workload, options)
        if ticket.has_deadline and not context.workload.reservation.runs_late:
            context.has_deadline = True
            expire = functools.partial(self.refuse, context, _EXPIRED)
            context.timer = self._driver.clock.call_at(ticket.deadline_ns, expire)

    def _convert(self, context: RequestContext) -> None:
        if refusal := limits.codec_is_full(context.quota):
            self.refuse(context, refusal)
            return
        self._buffer(context, "decoding", context.header.options or Options())
        then = functools.partial(self._converted, context)
        context.codec.run(context, decoding.task_for(context), context.spool, then)

    def _reserve_again(self, context: RequestContext) -> Failure | None:
        """Its tensors have taken its payload's place."""
        if context.spool is None or context.workload is None:  # it has been answered
            return None
        quota, nbytes = context.quota, len(context.spool)
        refusal = limits.quota_is_full(quota.nbytes - context.nbytes, nbytes, context.workload)
        quota.nbytes += nbytes - context.nbytes
        context.nbytes = nbytes
        return refusal

    def _converted(self, context: RequestContext, answer: Answer) -> None:
        if failure := answer.failure or self._reserve_again(context):
            self.refuse(context, failure)
        elif context.state in UNANSWERED and self._decode(
            context, decoding.request_from, answer.decoded
        ):
            self._move(context, "decoded")
            self._drain_buffer(context)

    def _drain_buffer(self, context: RequestContext) -> None:
        quota, client = context.quota, context.header.id.client
        while (buffer := quota.reorder_buffers.get(client)) and buffer[0].state != "decoding":
            first = buffer.popleft()
            quota.converting -= 1
            if not buffer:
                del quota.reorder_buffers[client]
            if first.state == "decoded":
                self._schedule(first)

    def _schedule(self, context: RequestContext) -> None:
        workload, request, origin = context.workload, context.request, context.origin
        assert workload is not None and request is not None
        reloaded = self._workloads.get(workload.name, workload)
        if reloaded is not workload and reloaded.model.signature == workload.model.signature:
            workload = context.workload = reloaded
        ticket, transit_ms = _ticket(context, workload, request.options)
        context.has_deadline = ticket.has_deadline
        self._move(context, "scheduled")
        respond = functools.partial(self._respond, context)
        send_part = functools.partial(self._send_part, context) if workload.model.streams else None
        connection = None if origin.uid is None else origin
        rang: dict[str, Any] = {}
        if rung := context.rung:
            rung.acknowledge()
            if rung.doorbell.owner.workload is workload:
                began_ns = rung.take.began_ns if rung.take else None
                rang = {"doorbell": rung.doorbell.key, "rung": rung, "began_ns": began_ns}
        job = Job(
            context.header.id, ticket, request, respond, send_part, transit_ms, connection, **rang
        )
        self._driver.post(events.Arrived(workload, job))

    # After the scheduler.

    def _send_part(self, context: RequestContext, outputs: bytes) -> None:
        if context.state not in UNANSWERED:
            return
        try:
            context.header.reply("json", json_encoding.encode_part(context.parts, outputs))
            context.parts += 1
        except Undeliverable as error:
            self._respond(context, replies.undeliverable(error))
            assert context.workload is not None
            self._driver.post(events.Cancelled(context.workload, context.header.id))

    def _respond(self, context: RequestContext, outcome: Outcome) -> None:
        """Only a request's first outcome counts."""
        if context.state in UNANSWERED:
            self._move(context, "replying")
            settle = outcome.settle if isinstance(outcome, Success) else None
            if context.rung and context.rung.is_claimed():
                self._close(context, settle, self._as_claimed(context, context.rung, outcome))
            else:
                replies.send(context, outcome, functools.partial(self._close, context, settle))

    def _as_claimed(self, context: RequestContext, rung: Rung, outcome: Outcome) -> Success:
        """Its client has the result, so nothing more is sent or written."""
        on_time = isinstance(outcome, Success) and not outcome.timing.late
        if rung.take and not on_time:
            workload = rung.doorbell.owner.workload
            self._driver.post(events.Claimed(workload, context.header.id, rung.take.permit))
        return Success({}, rung.timing())

    def _close(
        self, context: RequestContext, settle: Callable[[bool], None] | None, outcome: Outcome
    ) -> None:
        job_id, quota = context.header.id, context.quota
        self._move(context, "closed")
        del context.origin.jobs[job_id]
        if settle:
            settle(isinstance(outcome, Success))
        if context.rung:
            context.rung.settle()
        if isinstance(outcome, Grant) and context.workload:
            context.origin.holds[job_id.workload] = context.workload, job_id
            self._on_hold(job_id.workload, context.origin.pid)
        context.spool = context.request = None
        quota.nbytes -= context.nbytes
        was_job = not (isinstance(outcome, Failure) and outcome.reason in _NOT_A_JOB)
        quota.recent.close(job_id, time.monotonic_ns(), remember=was_job)
        self._metrics.record(job_id.workload, outcome, had_deadline=context.has_deadline)


def _ticket(
    context: RequestContext, workload: Workload, options: Options
) -> tuple[Ticket, float | None]:
    """With the time in transit. A request can shorten its deadline, and start it at the send."""
    start_ns = arrived_ns = context.arrived_ns
    transit_ms = None
    if options.sent_ns is not None and options.boot_id == boot_id():
        start_ns = min(options.sent_ns, arrived_ns)
        transit_ms = (arrived_ns - start_ns) // 1000 / 1e3
    most_ms = workload.reservation.config.deadline_ms or math.inf
    deadline_ns = start_ns + 1e6 * min(most_ms, options.deadline_ms or math.inf)
    return Ticket(arrived_ns, arrived_ns, deadline_ns), transit_ms
