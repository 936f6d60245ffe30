"""Turns a message into a job, or into a refusal that says what was wrong.

A door calls `begin` when it knows a message's topic and size, and `arrive` with its payload.
"""

import asyncio
import functools
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from schedd.admission.decision import Refusal
from schedd.config import Config
from schedd.daemon.frontend import decoding, limits
from schedd.daemon.frontend.codec.messages import Answer, Broken, Wake
from schedd.daemon.frontend.codec.offloader import CodecProcess
from schedd.daemon.frontend.context import (
    INLINE_JSON_VALUES,
    InflightQuota,
    ReplyChannel,
    RequestContext,
)
from schedd.daemon.telemetry.metrics import Metrics
from schedd.policies.base import Ticket
from schedd.protocol import topics
from schedd.protocol.messages import BadInput, Failure, Options, Reason, Request, boot_id
from schedd.protocol.pools import why_not_pooled
from schedd.protocol.topics import JobId
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.job import Job
from schedd.scheduler.workload import Workload
from schedd.system.watchdog import Watchdog
from schedd.tensors import total_bytes, total_values
from schedd.transport.frames import Payload
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
_ENCODINGS = {"model": ("json", "tensors", "shm", "image"), "external": ("hold",)}
_EXPIRED = Failure("expired", Reason.DEADLINE, "its deadline passed before it was decoded")
_CANCELLED = Failure("refused", Reason.CANCELLED, "it was cancelled")
_SPENT = Failure("refused", Reason.TOO_LATE, "its deadline_ms is zero or less")


class RequestHandler:
    def __init__(self, driver: Driver, metrics: Metrics) -> None:
        self._driver = driver
        self.is_quiet = driver.is_quiet
        self._metrics = metrics
        self._tallies: dict[str | None, InflightQuota] = defaultdict(InflightQuota)
        self._offloads = {
            True: CodecProcess(niceness=0),
            False: CodecProcess(niceness=10),
        }  # if critical
        self._workloads: Mapping[str, Workload] = {}
        self._left_out: Mapping[str, Refusal] = {}
        self.closed: Failure | None = Failure("refused", Reason.NOT_READY, "schedd is starting")

    @property
    def open_jobs(self) -> int:
        return sum(tally.recent.open_jobs for tally in self._tallies.values())

    async def prepare_for(self, config: Config, models: Mapping[str, Workload]) -> None:
        """Starts the helpers that a job with a deadline might wait for."""
        for name, model in models.items():
            declared = config.workloads[name]
            large = (
                total_values(model.model.signature.inputs) + total_values(model.model.outputs)
                > INLINE_JSON_VALUES / 8
            )
            if declared.image or (large and declared.deadline_ms):
                awake: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
                self._offloads[declared.critical].run(awake, Wake(), None, awake.set_result)
                await asyncio.shield(awake)

    def apply_deployment(
        self, workloads: Mapping[str, Workload], left_out: Mapping[str, Refusal]
    ) -> None:
        self._workloads, self._left_out = workloads, left_out
        self.closed = None

    async def close(self) -> None:
        for offload in self._offloads.values():
            await offload.close()

    def receive(self, topic: str, payload: bytes | bytearray, caller: ReplyChannel) -> None:
        """For a door that has the whole message."""
        if exchange := self.begin(topic, len(payload), caller):
            if exchange.spool is not None:
                exchange.spool.append(payload)
            self.arrive(exchange, payload if exchange.spool is None else exchange.spool)

    def begin(
        self, topic: str, size: int, caller: ReplyChannel, refusal: Failure | None = None
    ) -> RequestContext | None:
        """None if the payload is not wanted. It goes in the exchange's spool, if it has one."""
        now = time.monotonic_ns()
        parsed = topics.parse(topic)
        if parsed is None:
            self._metrics.ignored("bad_topic")
            return None
        job_id, encoding = parsed
        if encoding in ("cancel", "release"):
            self._call_off(job_id, caller, release=encoding == "release")
            return None
        workload = self._workloads.get(job_id.workload)
        critical = workload is not None and workload.critical
        if workload and critical:
            self._driver.post(events.HeaderSeen(workload))
        tally = self._tallies[workload.name if workload else None]
        if job_id in caller.jobs or not tally.recent.open(job_id, now):
            if workload and critical:
                self._driver.post(events.HeaderDropped(workload))
            self._metrics.ignored("duplicate")
            return None
        exchange = caller.jobs[job_id] = RequestContext(
            topics.node_of(topic),
            job_id,
            encoding,
            now,
            caller,
            workload,
            tally,
            self._metrics,
            self._offloads[critical],
            has_deadline=bool(workload and workload.reservation.traits.deadline_ns),
            sighted=critical,
        )
        if encoding.startswith("image?"):
            exchange.encoding = "image"
            try:
                exchange.options = decoding.image_options(encoding.removeprefix("image?"))
                refusal = refusal or _if_spent(exchange, exchange.options)
            except BadInput as error:
                refusal = Failure("refused", Reason.BAD_INPUT, str(error))
        if refusal := self.closed or refusal or self._make_room(exchange, size, critical):
            self._refuse(exchange, refusal)
            return None
        return exchange

    def arrive(self, exchange: RequestContext, payload: Payload) -> None:
        workload = exchange.workload
        assert workload is not None
        if exchange.answered:  # it was cancelled as it came
            return
        if exchange.alarm:
            exchange.set_alarm(None)
        if exchange.spool is not None and exchange.encoding != "tensors":
            self._join_line(exchange)
            task = decoding.task_for(exchange, workload)
            then = functools.partial(self._converted, exchange)
            exchange.offload.run(exchange, task, exchange.spool, then)
        elif request := self._decode(exchange, decoding.decode, workload, payload):
            if exchange.id.client in exchange.tally.lines:
                exchange.decoded, exchange.options = request, request.options
                self._join_line(exchange)
            else:
                self._submit(exchange, request)

    def cancel(self, exchange: RequestContext) -> None:
        workload = exchange.workload
        assert workload is not None
        if not exchange.submitted:
            self._give_up(exchange, _CANCELLED)
        elif not exchange.answered:
            self._driver.post(events.Cancelled(workload, exchange.id))

    def await_payload(self, exchange: RequestContext) -> None:
        """A sender that stops half-way must not keep the room that it was given."""
        within_s = limits.arrival_s(exchange.nbytes)
        detail = f"expected its whole payload within {within_s:.0f} s; it stopped coming"
        stalled = Failure("refused", Reason.BAD_INPUT, detail)
        exchange.set_alarm(Watchdog(within_s, functools.partial(self._give_up, exchange, stalled)))

    def abandon(self, caller: ReplyChannel) -> None:
        """It has gone, so nothing is kept or done for it."""
        for workload in self._workloads.values():
            if workload.states:
                self._driver.post(events.Disconnected(workload, caller))
        for exchange in reversed(list(caller.jobs.values())):  # or each would start the next
            self.cancel(exchange)
        for _, job_id in list(caller.holds.values()):
            self._call_off(job_id, caller, release=True)

    def _call_off(self, job_id: JobId, caller: ReplyChannel, *, release: bool) -> None:
        """A job's name that ends in `*` stands for all of that client's that start so."""
        named = {job_id}
        if job_id.job.endswith("*"):
            known = [*caller.jobs, *(held for _, held in caller.holds.values())]
            start = job_id.job[:-1]
            named = {job for job in known if job[:2] == job_id[:2] and job.job.startswith(start)}
        for job in named:
            exchange = caller.jobs.get(job)
            if exchange and (exchange.encoding == "hold" or not release):
                self.cancel(exchange)
        holder, held = caller.holds.get(job_id.workload, (None, None))
        if holder and held in named and held:
            del caller.holds[job_id.workload]
            self._driver.post(events.Cancelled(holder, held))

    def _make_room(self, exchange: RequestContext, size: int, critical: bool) -> Failure | None:
        """Checks all that can be checked before the payload is read."""
        workload, encoding, tally = exchange.workload, exchange.encoding, exchange.tally
        if workload is None:
            return self._not_served(exchange.id.workload)
        config, signature = workload.reservation.config, workload.model.signature
        if encoding not in (encodings := _ENCODINGS[config.kind]):
            detail = f"expected the topic to end in {' or '.join(encodings)}; got {encoding!r}"
            return Failure("refused", Reason.BAD_INPUT, detail)
        if exchange.caller.pooled and (
            why := why_not_pooled(
                encoding, stateful=bool(config.state), streams=workload.model.streams
            )
        ):
            return Failure("refused", Reason.BAD_INPUT, why)
        if size > limits.SMALL_BYTES and (refusal := limits.oversized(size, encoding, signature)):
            return refusal
        spooled = decoding.needs_spool(encoding, size, critical=critical)
        converted = spooled and encoding != "tensors"
        if tally.converting >= limits.MAX_CONVERTING and (
            encoding in ("json", "image") or exchange.id.client in tally.lines
        ):
            detail = "too many of its jobs wait to be converted: send fewer, or send tensors"
            return Failure("refused", Reason.QUEUE_FULL, detail)
        size = max(size, total_bytes(signature.inputs)) if converted else size
        if refusal := limits.overfull(tally.nbytes, size, signature):
            return refusal
        exchange.reserve(size)
        try:
            exchange.spool = Spool() if spooled else None
        except OSError as error:
            return Failure("refused", Reason.QUEUE_FULL, f"there is no room for it: {error}")
        return None

    def _not_served(self, name: str) -> Failure:
        if refusal := self._left_out.get(name):
            return Failure("refused", Reason.NOT_ADMITTED, f"{name} is left out: {refusal}")
        detail = f"expected a workload ({', '.join(self._workloads)}); got {name[:64]!r}"
        return Failure("refused", Reason.UNKNOWN_WORKLOAD, detail)

    def _refuse(self, exchange: RequestContext, failure: Failure) -> None:
        self._lose_sight(exchange)
        exchange.respond(failure)

    def _give_up(self, exchange: RequestContext, failure: Failure) -> None:
        """For one that is not submitted yet."""
        exchange.offload.withdraw(exchange)
        self._refuse(exchange, failure)
        self._advance_line(exchange)

    def _lose_sight(self, exchange: RequestContext) -> None:
        if exchange.sighted and exchange.workload:
            exchange.sighted = False
            self._driver.post(events.HeaderDropped(exchange.workload))

    def _decode(
        self, exchange: RequestContext, decode: Callable[..., Request], *arguments: object
    ) -> Request | None:
        try:
            request = decode(exchange, *arguments)
        except Exception as error:  # a payload that trips a decoder still gets its reply
            if not isinstance(error, BadInput):
                log.exception("a payload could not be decoded")
            self._refuse(exchange, Failure("refused", Reason.BAD_INPUT, str(error)))
            return None
        if refusal := _if_spent(exchange, request.options):
            self._refuse(exchange, refusal)
            return None
        return request

    def _join_line(self, exchange: RequestContext) -> None:
        """A client's jobs keep their order, though some take the long way through the helper."""
        self._lose_sight(exchange)
        exchange.tally.lines.setdefault(exchange.id.client, deque()).append(exchange)
        exchange.tally.converting += 1
        assert exchange.workload is not None
        ticket, _ = _ticket(exchange, exchange.workload, exchange.options or Options())
        if ticket.has_deadline and not exchange.workload.reservation.config.runs_late:
            exchange.has_deadline = True
            expire = functools.partial(self._give_up, exchange, _EXPIRED)
            exchange.set_alarm(self._driver.clock.call_at(ticket.deadline_ns, expire))

    def _converted(self, exchange: RequestContext, answer: Answer) -> None:
        if isinstance(answer, Broken):
            exchange.respond(Failure("failed", Reason.WORKER_LOST, answer.detail))
        elif not exchange.answered:
            exchange.decoded = self._decode(exchange, decoding.request_from, answer)
        self._advance_line(exchange)

    def _advance_line(self, exchange: RequestContext) -> None:
        tally, client = exchange.tally, exchange.id.client
        while (line := tally.lines.get(client)) and (line[0].answered or line[0].decoded):
            first = line.popleft()
            tally.converting -= 1
            if not line:
                del tally.lines[client]
            if first.decoded:
                first.set_alarm(None)
                self._submit(first, first.decoded)

    def _submit(self, exchange: RequestContext, request: Request) -> None:
        workload = exchange.workload
        assert workload is not None
        current = self._workloads.get(workload.name, workload)
        if (
            current is not workload and current.model.signature == workload.model.signature
        ):  # reloaded
            workload = exchange.workload = current
        ticket, transit_ms = _ticket(exchange, workload, request.options)
        exchange.has_deadline = ticket.has_deadline
        exchange.shared_outputs = request.shared_outputs
        exchange.submitted, exchange.sighted = True, False
        connection = None if exchange.caller.uid is None else exchange.caller  # the socket's
        job = Job(
            exchange.id,
            ticket,
            request,
            exchange.respond,
            transit_ms=transit_ms,
            connection=connection,
        )
        if workload.model.streams:
            stop = functools.partial(self._driver.post, events.Cancelled(workload, exchange.id))
            job.send_part = functools.partial(exchange.send_part, stop=stop)
        self._driver.post(events.Arrived(workload, job))


def _if_spent(exchange: RequestContext, options: Options) -> Failure | None:
    if options.deadline_ms is None or options.deadline_ms > 0:
        return None
    exchange.has_deadline = True  # so it counts as a miss
    return _SPENT


def _ticket(
    exchange: RequestContext, workload: Workload, options: Options
) -> tuple[Ticket, float | None]:
    """With the time in transit. A request can shorten its deadline, and start it at the send."""
    start_ns = arrived_ns = exchange.arrived_ns
    transit_ms = None
    if options.sent_ns is not None and options.boot_id == boot_id():
        start_ns = min(options.sent_ns, arrived_ns)
        transit_ms = (arrived_ns - start_ns) // 1000 / 1e3
    most_ms = workload.reservation.config.deadline_ms or math.inf
    deadline_ns = start_ns + 1e6 * min(most_ms, options.deadline_ms or math.inf)
    return Ticket(arrived_ns, arrived_ns, deadline_ns), transit_ms
