"""One request from its first byte to its outcome, which it encodes, sends and counts."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from schedd.daemon.frontend.codec.messages import Answer, Broken, EncodeJson, Rejected
from schedd.daemon.frontend.codec.offloader import CodecProcess
from schedd.daemon.frontend.dedup import DedupCache
from schedd.daemon.telemetry.metrics import Metrics
from schedd.errors import Undeliverable
from schedd.protocol import json_encoding, shm_encoding, tensors_encoding, topics
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import (
    BorrowedOutputs,
    BufferRef,
    Failure,
    Options,
    Reason,
    Request,
    Success,
    Timing,
)
from schedd.protocol.topics import JobId
from schedd.scheduler.clock import Timer
from schedd.scheduler.job import Outcome
from schedd.scheduler.workload import Workload
from schedd.transport.frames import Payload
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
INLINE_JSON_VALUES = 2048
_AS_JSON = ("json", "image")
_COPIED_BYTES = 256 * 1024
# Such a request never became a job, so its id may be used again once it is mended.
_NOT_A_JOB = (Reason.BAD_INPUT, Reason.UNKNOWN_WORKLOAD)


@dataclass(slots=True)
class ReplyChannel:
    """Where requests come from and replies go. Those that share `jobs` may cancel each other's."""

    send: Callable[[str, Payload], None]
    uid: int | None = None
    pooled: bool = False
    jobs: dict[JobId, "RequestContext"] = field(default_factory=dict)
    holds: dict[str, tuple[Workload, JobId]] = field(default_factory=dict)  # the latest granted
    anonymous: bool = False  # anyone may send under any client's name


@dataclass(slots=True)
class InflightQuota:
    """What one workload's open requests take. Each has its own, so none can crowd out another."""

    recent: DedupCache = field(default_factory=DedupCache)
    nbytes: int = 0
    converting: int = 0  # with the helper, or behind one of their client's that is
    lines: dict[str, deque["RequestContext"]] = field(default_factory=dict)  # by client


@dataclass(slots=True, eq=False)
class RequestContext:
    node: str
    id: JobId
    encoding: str
    arrived_ns: int
    caller: ReplyChannel
    workload: Workload | None
    tally: InflightQuota
    metrics: Metrics
    offload: CodecProcess
    has_deadline: bool
    options: Options | None = None  # if known before it is submitted, as an image's are
    alarm: Timer | None = None  # until it is submitted
    sighted: bool = False
    nbytes: int = 0
    spool: Spool | None = None
    decoded: Request | None = None  # while it waits for an earlier one to be decoded
    shared_outputs: BufferRef | None = None
    settle: Callable[[bool], None] | None = None
    parts: int = 0
    submitted: bool = False
    answered: bool = False

    def reserve(self, nbytes: int) -> None:
        self.nbytes += nbytes
        self.tally.nbytes += nbytes

    def set_alarm(self, alarm: Timer | None) -> None:
        if self.alarm:
            self.alarm.cancel()
        self.alarm = alarm

    def send_part(self, outputs: bytes, stop: Callable[[], None]) -> None:
        if self.answered:
            return
        try:
            self._send("json", json_encoding.encode_part(self.parts, outputs))
            self.parts += 1
        except Undeliverable as error:
            self.respond(_undeliverable(error))
            stop()

    def respond(self, outcome: Outcome) -> None:
        """Works once. A success's arrays are the worker's slot, and hold only until it returns."""
        if self.answered:
            return
        self.answered = True
        try:
            if isinstance(outcome, Failure):
                self._send("json", outcome.encode())
            elif isinstance(outcome, Grant):
                self._send("hold", msgspec.json.encode(outcome))
                assert self.workload is not None
                self.caller.holds[self.id.workload] = self.workload, self.id
            elif not self._send_success(outcome):
                return
        except Exception as error:  # whatever it is, the driver must carry on
            self._not_sent(outcome, error)
        else:
            self._close(outcome)

    def _send_success(self, success: Success) -> bool:
        """False if a thread or the helper must encode it first."""
        self.settle = success.settle
        if isinstance(success.outputs, BorrowedOutputs):
            self._copy_in_a_thread(success, success.outputs.keep())
            return False
        if self.encoding in _AS_JSON or (self.workload and self.workload.model.streams):
            if sum(array.size for array in success.outputs.values()) > INLINE_JSON_VALUES:
                self._turn_into_json(tensors_encoding.spool_reply(success), success.timing)
                return False
            self._send("json", json_encoding.encode_reply(success))
        elif self.shared_outputs:
            self._send("shm", shm_encoding.encode_reply(success, self.shared_outputs))
        else:
            self._send("tensors", tensors_encoding.encode_reply(success))
        return True

    def _copy_in_a_thread(self, success: Success, give_back: Callable[[], None]) -> None:
        def copy() -> Payload:
            if self.shared_outputs:
                return shm_encoding.encode_reply(success, self.shared_outputs)
            return tensors_encoding.spool_reply(success)

        def deliver(copied: asyncio.Future[Payload]) -> None:
            give_back()
            counted = Success({}, success.timing)
            try:
                payload = copied.result()
                if self.encoding in _AS_JSON and isinstance(payload, Spool):
                    self._turn_into_json(payload, success.timing)
                    return
                self._send(self.encoding, payload)
            except Exception as error:
                self._not_sent(counted, error)
            else:
                self._close(counted)

        asyncio.get_running_loop().run_in_executor(None, copy).add_done_callback(deliver)

    def _turn_into_json(self, spool: Spool, timing: Timing) -> None:
        counted = Success({}, timing)
        self.reserve(len(spool))
        self.tally.converting += 1

        def deliver(answer: Answer) -> None:
            self.tally.converting -= 1
            try:
                if isinstance(answer, Broken | Rejected):
                    raise Undeliverable(answer.detail)
                # A spool that waits for a slow reader takes a descriptor.
                self._send("json", spool if len(spool) > _COPIED_BYTES else spool.read(len(spool)))
            except Exception as error:
                self._not_sent(counted, error)
            else:
                self._close(counted)

        self.offload.run(spool, EncodeJson(spool.path), spool, deliver)

    def _send(self, encoding: str, payload: Payload) -> None:
        self.caller.send(topics.result_topic(self.node, self.id, encoding), payload)

    def _not_sent(self, outcome: Outcome, error: Exception) -> None:
        if not isinstance(error, Undeliverable | OSError):
            log.error("a reply could not be sent", exc_info=error)
        if isinstance(outcome, Failure):
            self._close(outcome)
        else:
            self.answered = False
            self.respond(_undeliverable(error))

    def _close(self, outcome: Outcome) -> None:
        was_job = not (isinstance(outcome, Failure) and outcome.reason in _NOT_A_JOB)
        del self.caller.jobs[self.id]
        if self.settle:
            self.settle(isinstance(outcome, Success))
        self.spool = self.decoded = None
        if self.alarm:
            self.set_alarm(None)
        self.tally.nbytes -= self.nbytes
        self.tally.recent.close(self.id, time.monotonic_ns(), remember=was_job)
        self.metrics.record(self.id.workload, outcome, had_deadline=self.has_deadline)


def _undeliverable(error: Exception) -> Failure:
    return Failure("failed", Reason.UNDELIVERABLE, f"the result cannot be sent: {error}")
