"""Turns a message into a job, or into a refusal that says what was wrong."""

import asyncio
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable

from schedd.daemon.dispatcher import Dispatcher, not_ready
from schedd.daemon.exchange import INLINE_JSON_VALUES, Exchange, Send
from schedd.daemon.holds import Holds
from schedd.daemon.job import Job
from schedd.daemon.metrics import Metrics
from schedd.daemon.offload import Offload
from schedd.daemon.recent import RecentJobs
from schedd.daemon.workload import Workload
from schedd.errors import suggest
from schedd.policies.base import Ticket
from schedd.protocol import hold_encoding, json_encoding, shm_encoding, tensors_encoding
from schedd.protocol.messages import BadInput, Failure, Options, Reason, Request, boot_id
from schedd.protocol.topics import JobId
from schedd.tensors import describe

log = logging.getLogger(__name__)
_ENCODINGS = {"model": ("json", "tensors", "shm"), "external": ("hold",)}
_INLINE_JSON_BYTES = 16 * 1024
# JSON may be this long: room for any indentation, and for a wrong tensor to be named as such.
_JSON_BYTES_PER_VALUE = 128
_JSON_SPARE_BYTES = 8 * 1024 * 1024


class Intake:
    def __init__(self, node: str, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._node = node
        self._dispatcher = dispatcher
        self._metrics = metrics
        # Apart by workload and class, so that a flood of one cannot crowd out another.
        self._recent: dict[Workload | None, RecentJobs] = defaultdict(RecentJobs)
        self._offloads = {True: Offload(niceness=0), False: Offload(niceness=10)}
        self.closed: Failure | None = Failure("refused", Reason.NOT_READY, "schedd is starting")

    @property
    def open_jobs(self) -> int:
        return sum(recent.open_jobs for recent in self._recent.values())

    async def open(self) -> None:
        for workload in self._dispatcher.workloads.values():
            specs = [*workload.inputs.values(), *workload.outputs.values()]
            values = sum(math.prod(spec.shape) for spec in specs)
            if workload.traits.deadline_ns and values > INLINE_JSON_VALUES / 8:
                await self._offloads[workload.config.critical].run(os.getpid)
        self.closed = None

    def close(self) -> None:
        for offload in self._offloads.values():
            offload.close()

    def receive(self, job_id: JobId, encoding: str, payload: bytes, send: Send) -> None:
        now = time.monotonic_ns()
        workload = self._dispatcher.workloads.get(job_id.workload)
        if encoding == "release" and workload and isinstance(workload.executor, Holds):
            workload.executor.release(job_id)
            return
        recent = self._recent[workload]
        if not recent.open(job_id, now):
            self._metrics.ignored("duplicate")
            return
        offload = self._offloads[bool(workload and workload.config.critical)]
        has_deadline = bool(workload and workload.traits.deadline_ns)
        exchange = Exchange(
            job_id, encoding, now, send, workload, recent, self._metrics, offload, has_deadline
        )
        if workload is None:
            known = ", ".join(self._dispatcher.workloads) or "none"
            name = job_id.workload[:64]
            detail = f"expected a workload ({known}); got {name!r}"
            hint = suggest(name, self._dispatcher.workloads)
            exchange.refuse(Reason.UNKNOWN_WORKLOAD, detail + f": {hint}" * hint.endswith("?"))
        elif encoding not in (encodings := _ENCODINGS[workload.config.kind]):
            detail = f"expected the topic to end in {' or '.join(encodings)}; got {encoding!r}"
            exchange.refuse(Reason.BAD_INPUT, detail)
        elif self.closed or workload.executor is None:
            exchange.respond(self.closed or not_ready(workload))
        elif encoding == "json" and len(payload) > _INLINE_JSON_BYTES:
            self._decode_elsewhere(exchange, workload, payload)
        else:
            self._submit(exchange, workload, lambda: self._decode(exchange, workload, payload))

    def _decode(self, exchange: Exchange, workload: Workload, payload: bytes) -> Request:
        match exchange.encoding:
            case "tensors":
                return tensors_encoding.decode_request(payload, workload.inputs)
            case "shm":
                client = exchange.id.client
                return shm_encoding.decode_request(payload, workload.inputs, self._node, client)
            case "json":
                return json_encoding.decode_request(payload, workload.inputs)
        return hold_encoding.decode_request(payload)

    def _decode_elsewhere(self, exchange: Exchange, workload: Workload, payload: bytes) -> None:
        values = sum(math.prod(spec.shape) for spec in workload.inputs.values())
        if len(payload) > (limit := values * _JSON_BYTES_PER_VALUE + _JSON_SPARE_BYTES):
            expected = f"at most {limit} bytes of JSON for {describe(workload.inputs)}"
            exchange.refuse(Reason.BAD_INPUT, f"expected {expected}; got {len(payload)}")
        elif exchange.offload.full:
            detail = "too much JSON waits to be decoded: send less, or use the tensors encoding"
            exchange.refuse(Reason.QUEUE_FULL, detail)
        else:
            decoding: asyncio.Future[Request]
            decoding = exchange.offload.run(json_encoding.decode_request, payload, workload.inputs)
            decoding.add_done_callback(lambda done: self._submit(exchange, workload, done.result))

    def _submit(
        self, exchange: Exchange, workload: Workload, decode: Callable[[], Request]
    ) -> None:
        try:
            request = decode()
        except Exception as error:  # a payload that trips a decoder still gets its reply
            if not isinstance(error, BadInput):
                log.exception("a payload could not be decoded")
            exchange.refuse(Reason.BAD_INPUT, str(error))
            return
        ticket = _ticket(exchange.arrived_ns, request.options, workload.traits.deadline_ns)
        exchange.has_deadline = ticket.has_deadline
        exchange.shared_outputs = request.shared_outputs
        self._dispatcher.submit(workload, Job(exchange.id, ticket, request, exchange.respond))


def _ticket(arrived_ns: int, options: Options, configured_ns: int | None) -> Ticket:
    """A request can shorten its deadline, and start it at the send if it shares our clock."""
    allowed_ns = min(configured_ns or math.inf, (options.deadline_ms or math.inf) * 1e6)
    start_ns = arrived_ns
    if options.sent_ns is not None and options.boot_id == boot_id():
        start_ns = min(options.sent_ns, arrived_ns)
    return Ticket(arrived_ns, start_ns + allowed_ns)
