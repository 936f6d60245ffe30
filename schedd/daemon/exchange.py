"""One request's way back: encodes its outcome, sends it and counts it."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from schedd.daemon.metrics import Metrics
from schedd.daemon.offload import Offload
from schedd.daemon.recent import RecentJobs
from schedd.mqtt import PacketTooLarge
from schedd.protocol import json_encoding, shm_encoding, tensors_encoding
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Failure, Place, Reason, Success
from schedd.protocol.topics import JobId
from schedd.scheduling.job import Outcome

log = logging.getLogger(__name__)
Send: TypeAlias = Callable[[JobId, str, bytes], None]  # the job, an encoding and a payload
INLINE_JSON_VALUES = 4096
# Such a request never became a job, so its id may be used again once it is mended.
_NOT_A_JOB = (Reason.BAD_INPUT, Reason.UNKNOWN_WORKLOAD)


@dataclass(slots=True)
class Exchange:
    id: JobId
    encoding: str
    arrived_ns: int
    send: Send
    recent: RecentJobs
    metrics: Metrics
    offload: Offload
    has_deadline: bool
    shared_outputs: Place | None = None

    def refuse(self, reason: Reason, detail: str) -> None:
        self.respond(Failure("refused", reason, detail))

    def respond(self, outcome: Outcome) -> None:
        """A success's arrays are the worker's slot, and hold only until this returns."""
        if isinstance(outcome, Success) and self.encoding == "json" and _is_large(outcome):
            copy = outcome._replace(outputs={n: a.copy() for n, a in outcome.outputs.items()})
            encoding: asyncio.Future[bytes] = self.offload.run(json_encoding.encode_reply, copy)
            encoding.add_done_callback(lambda done: self._deliver(copy, done.result))
        else:
            self._deliver(outcome, lambda: self._encode(outcome))

    def _encode(self, outcome: Outcome) -> bytes:
        if isinstance(outcome, Failure):
            return outcome.encode()
        if isinstance(outcome, Grant):
            return msgspec.json.encode(outcome)
        if self.shared_outputs:
            return shm_encoding.encode_reply(outcome, self.shared_outputs)
        codec = json_encoding if self.encoding == "json" else tensors_encoding
        payload: bytes = codec.encode_reply(outcome)
        return payload

    def _deliver(self, outcome: Outcome, encode: Callable[[], bytes]) -> None:
        try:
            self.send(self.id, "json" if isinstance(outcome, Failure) else self.encoding, encode())
        except Exception as error:  # whatever it is, the dispatcher must carry on
            if not isinstance(error, PacketTooLarge | OSError):
                log.exception("a reply could not be sent")
            if not isinstance(outcome, Failure):
                detail = f"the result cannot be sent: {error}"
                self.respond(Failure("failed", Reason.UNDELIVERABLE, detail))
                return
        was_job = not (isinstance(outcome, Failure) and outcome.reason in _NOT_A_JOB)
        self.recent.close(self.id, time.monotonic_ns(), remember=was_job)
        self.metrics.record(self.id.workload, outcome, had_deadline=self.has_deadline)


def _is_large(success: Success) -> bool:
    return sum(array.size for array in success.outputs.values()) > INLINE_JSON_VALUES
