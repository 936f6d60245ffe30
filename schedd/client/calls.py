"""Makes a call's message and reads its reply, on either transport. Any thread may use it."""

import itertools
import os
import secrets
import time
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias
from urllib.parse import urlencode

import msgspec
import numpy as np

from schedd.client import values
from schedd.client.results import JobRefused, error_for
from schedd.client.shared import Scratch, SharedTensors
from schedd.protocol import json_encoding, pools, shm_encoding, tensors_encoding
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.inputs import Inputs
from schedd.protocol.messages import (
    BadInput,
    Bytes,
    Failure,
    Options,
    Reason,
    Success,
    boot_id,
    options_as_text,
)
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId, job_topic
from schedd.transport.addresses import check_name

Encoding: TypeAlias = Literal["tensors", "shm", "json"]
Answer: TypeAlias = Success | json_encoding.Part | Grant


class _Kind(msgspec.Struct):
    status: str


_KIND = msgspec.json.Decoder(_Kind)


class SegmentRemoved(Exception):
    """The job was refused unread, for want of a segment. It can be made again without that one."""


class CallArgs(msgspec.Struct):
    """What the caller asked for, with the time at which it did."""

    workload: str
    inputs: Mapping[str, Any]
    deadline_ms: float | None
    timeout_s: float
    reset: bool = False
    encoding: Encoding | Literal["image", "hold"] | None = None
    streams: bool = False
    file: values.File = b""
    seed: int | None = None
    checks_segments: bool = False  # that they still exist, at the cost of a system call each
    sent_ns: int = msgspec.field(default_factory=time.monotonic_ns)


class Call(msgspec.Struct):
    """A job's message, and what must last until its outcome."""

    job: JobId
    encoding: str
    payload: Bytes
    scratch: Scratch | None = None
    inputs: Inputs | None = None  # shared arrays must outlive the job
    checked: bool = False
    outcome: Literal["ok", "error"] | None = None


class RequestCodec:
    def __init__(self, node: str, name: str, shared: SharedTensors) -> None:
        self._node, self._name, self.shared = node, name, shared
        self._numbers = itertools.count()
        self._stepped: set[str] = set()  # the workloads that should have a state of this client's
        self._inherit = True
        self.renew()

    def renew(self, *, apart: bool = False) -> None:
        """Begins a session. One that is `apart` takes over no other's states."""
        self.token = secrets.token_hex(4)
        self._start = f"{self.token}-"  # job ids must differ from those of this name's last run
        self._inherit &= not apart

    def all_jobs(self, workload: str) -> JobId:
        return JobId(workload, self._name, f"{self._start}*")

    def make(self, args: CallArgs, status: Status | None, pooled: bool = False) -> Call:
        name, encoding = args.workload, args.encoding
        if pooled and status:
            _check_pool_serves(status, name, encoding)
            encoding = encoding or "tensors"
        served = status.workloads.get(name) if status else None
        if not served:
            check_name(name)
        elif served.ready and served.streams != args.streams:
            does, use = ("streams", "stream") if served.streams else ("does not stream", "infer")
            raise bad_input(f"{name} {does}: call {use}()")
        job = JobId(name, self._name, f"{self._start}{next(self._numbers)}")
        inputs, seed = args.inputs, args.seed
        tensors = served.inputs if served else {}
        if seed is not None and "seed" in tensors and "seed" not in inputs and encoding != "image":
            inputs, seed = {**inputs, "seed": seed}, None  # the model's own input of that name
        options = Options(
            deadline_ms=None if args.deadline_ms is None else max(float(args.deadline_ms), 0.0),
            sent_ns=args.sent_ns,
            boot_id=boot_id(),
            reset=bool(args.reset),
            continues=name in self._stepped,
            session=self.token,
            inherit=self._inherit,
            seed=None if seed is None else _as_seed(seed),
        )
        if encoding == "hold":
            return Call(job, encoding, msgspec.json.encode(options))
        if encoding == "image":
            return Call(
                job, f"image?{urlencode(options_as_text(options))}", values.content_of(args.file)
            )

        params = {}
        if args.streams:
            own = {*tensors, *["sample_rate"] * values.takes_sample_rate(served)}
            params = {key: _as_param(key, value) for key, value in inputs.items() if key not in own}
            inputs = {key: value for key, value in inputs.items() if key in own}
        try:
            given = values.prepared(inputs, served)
        except BadInput as error:
            raise bad_input(str(error)) from None
        # A step that was sent again could fall behind the next, so it is checked beforehand.
        check = args.checks_segments or args.streams or not served or served.stateful
        handles = self.shared.handles_of(given, check) if encoding in (None, "shm") else {}
        if handles or encoding == "shm":
            scratch, outputs = self.shared.stage(given, handles, check)
            payload = shm_encoding.encode_request(handles, outputs, options, params)
            if scratch.proof:
                proof = shm_encoding.proof_of(job_topic(self._node, job, "shm"), payload)
                os.pwrite(scratch.proof.descriptor, proof, 0)
            return Call(job, "shm", payload, scratch, given, check)
        if encoding == "json" or not (encoding or given):
            return Call(job, "json", json_encoding.encode_request(given, options, params))
        return Call(job, "tensors", tensors_encoding.encode_request(given, options, params))

    def read(self, call: Call, encoding: str, payload: Bytes) -> Answer:
        """Raises any outcome other than ok."""
        if encoding == "hold":
            self._end(call, "ok")
            return msgspec.json.decode(payload, type=Grant)
        if encoding == "shm":
            assert call.scratch is not None
            success = shm_encoding.decode_reply(payload, call.scratch.segment.descriptor)
        elif encoding == "tensors":
            success = tensors_encoding.decode_reply(payload)
        elif json_encoding.is_part(payload):
            return msgspec.json.decode(payload, type=json_encoding.Part)
        elif _KIND.decode(payload).status == "ok":
            success = json_encoding.decode_reply(payload)
        else:
            failure = msgspec.json.decode(payload, type=Failure)
            if failure.reason == Reason.STATE_LOST:
                self._stepped.discard(call.job.workload)
            if call.scratch and call.scratch.proof:  # not used up, if the job was refused unread
                os.pwrite(call.scratch.proof.descriptor, b"\0", 0)
            resend = failure.reason == Reason.BAD_INPUT and self._lacks_segment(call)
            self._end(call, "error")
            raise SegmentRemoved if resend else error_for(failure)
        if success.timing.step is not None:
            self._stepped.add(call.job.workload)
        self._end(call, "ok")
        return success

    def note_claim(self, call: Call) -> None:
        self._end(call, "ok")

    def _lacks_segment(self, call: Call) -> bool:
        if call.checked or not call.scratch:
            return False
        return not (call.scratch.exists and self.shared.all_exist(call.inputs or {}))

    def _end(self, call: Call, outcome: Literal["ok", "error"]) -> None:
        call.outcome = outcome
        if call.scratch and call.job.job.startswith(self._start):  # not a forked parent's
            self.shared.recycle(call.scratch)
            call.scratch = None


def bad_input(detail: str) -> JobRefused:
    return JobRefused("refused", Reason.BAD_INPUT, detail)


def _check_pool_serves(pool: Status, workload: str, encoding: str | None) -> None:
    """No member hears a job for a workload that none serves, so none would refuse it."""
    served = pool.workloads.get(workload)
    if served is None:
        detail = f"expected a workload ({', '.join(pool.workloads)}); got {workload!r}"
        raise JobRefused("refused", Reason.UNKNOWN_WORKLOAD, detail)
    if why := pools.why_not_pooled(
        encoding or "", stateful=served.stateful, streams=served.streams
    ):
        raise bad_input(why)
    if served.inactive:
        raise JobRefused("refused", Reason.INACTIVE, f"{workload} is in no member's mode")
    if not served.ready:
        reason = Reason.DRAINING if pool.state == "draining" else Reason.NOT_READY
        raise JobRefused("refused", reason, f"no member of the pool serves {workload} now")


def _as_seed(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise bad_input(f"expected a whole number as the seed; got {value!r}")
    return int(value)


def _as_param(name: str, value: object) -> object:
    try:
        plain = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        return msgspec.Raw(msgspec.json.encode(plain))
    except (TypeError, ValueError) as error:
        raise bad_input(f"parameter {name!r} cannot be sent as JSON: {error}") from None
