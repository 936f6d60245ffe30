"""Turns a message into a job, or into a refusal that says what was wrong."""

import asyncio
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from schedd.budgets.admission import Refusal
from schedd.config import Config
from schedd.daemon.deployment import Deployment
from schedd.daemon.exchange import INLINE_JSON_VALUES, Exchange, Send
from schedd.daemon.metrics import Metrics
from schedd.daemon.offload import Offload
from schedd.daemon.recent import RecentJobs
from schedd.policies.base import Ticket
from schedd.protocol import hold_encoding, json_encoding, shm_encoding, tensors_encoding
from schedd.protocol.messages import BadInput, Failure, Reason, Request, boot_id
from schedd.protocol.topics import JobId
from schedd.scheduling.dispatcher import Dispatcher
from schedd.scheduling.holds import Holds
from schedd.scheduling.job import Job
from schedd.scheduling.workload import Workload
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
        self._recent: dict[str | None, RecentJobs] = defaultdict(RecentJobs)
        self._offloads = {True: Offload(niceness=0), False: Offload(niceness=10)}
        self._workloads: Mapping[str, Workload] = {}
        self._left_out: Mapping[str, Refusal] = {}
        self.closed: Failure | None = Failure("refused", Reason.NOT_READY, "schedd is starting")

    @property
    def open_jobs(self) -> int:
        return sum(recent.open_jobs for recent in self._recent.values())

    async def get_ready_for(self, config: Config, models: Mapping[str, Workload]) -> None:
        """Starts the JSON helpers that a job with a deadline might otherwise wait for."""
        for name, model in models.items():
            specs = [*model.inputs.values(), *model.outputs.values()]
            large = sum(math.prod(spec.shape) for spec in specs) > INLINE_JSON_VALUES / 8
            if large and config.workloads[name].deadline_ms:
                await self._offloads[config.workloads[name].critical].run(os.getpid)

    def follow(self, deployment: Deployment) -> None:
        self._workloads, self._left_out = deployment.workloads, deployment.admission.refused
        self.closed = None

    def close(self) -> None:
        for offload in self._offloads.values():
            offload.close()

    def receive(self, job_id: JobId, encoding: str, payload: bytes, send: Send) -> None:
        now = time.monotonic_ns()
        workload = self._workloads.get(job_id.workload)
        if encoding == "release":
            if workload and isinstance(workload.executor, Holds):
                workload.executor.release(job_id)
            return
        recent = self._recent[workload.name if workload else None]
        if not recent.open(job_id, now):
            self._metrics.ignored("duplicate")
            return
        traits = workload.terms.traits if workload else None
        offload = self._offloads[bool(traits and traits.critical)]
        has_deadline = bool(traits and traits.deadline_ns)
        exchange = Exchange(
            job_id, encoding, now, send, recent, self._metrics, offload, has_deadline
        )
        if self.closed or workload is None:
            exchange.respond(self.closed or self._not_served(job_id.workload))
        elif encoding not in (encodings := _ENCODINGS[workload.terms.config.kind]):
            detail = f"expected the topic to end in {' or '.join(encodings)}; got {encoding!r}"
            exchange.refuse(Reason.BAD_INPUT, detail)
        elif encoding == "json" and len(payload) > _INLINE_JSON_BYTES:
            self._decode_elsewhere(exchange, workload, payload)
        else:
            self._submit(exchange, workload, lambda: self._decode(exchange, workload, payload))

    def _not_served(self, name: str) -> Failure:
        if refusal := self._left_out.get(name):
            return Failure("refused", Reason.NOT_ADMITTED, f"{name} is left out: {refusal}")
        detail = f"expected a workload ({', '.join(self._workloads)}); got {name[:64]!r}"
        return Failure("refused", Reason.UNKNOWN_WORKLOAD, detail)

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
        # A request can shorten its deadline, and start it at the send if it shares our clock.
        options, arrived_ns = request.options, exchange.arrived_ns
        start_ns, transit_ms = arrived_ns, None
        if options.sent_ns is not None and options.boot_id == boot_id():
            start_ns = min(options.sent_ns, arrived_ns)
            transit_ms = round((arrived_ns - start_ns) / 1e6, 3)
        limits_ms = filter(None, (workload.terms.config.deadline_ms, options.deadline_ms))
        ticket = Ticket(arrived_ns, arrived_ns, start_ns + 1e6 * min(limits_ms, default=math.inf))
        exchange.has_deadline = ticket.has_deadline
        exchange.shared_outputs = request.shared_outputs
        job = Job(exchange.id, ticket, request, exchange.respond, transit_ms)
        self._dispatcher.submit(workload, job)
