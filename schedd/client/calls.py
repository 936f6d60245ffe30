"""Makes a call's message and reads its reply, whichever way they travel. Any thread may use it."""

import itertools
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias
from urllib.parse import urlencode

import msgspec
import numpy as np
import numpy.typing as npt

from schedd.client.pool import check_served
from schedd.client.results import JobRefused, Result, error_for
from schedd.client.shared import Scratch, SharedTensors
from schedd.protocol import json_encoding, shm_encoding, tensors_encoding
from schedd.protocol.messages import (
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
from schedd.tensors import DTYPES, Array, TensorSpec
from schedd.transport.addresses import check_name

Encoding: TypeAlias = Literal["tensors", "shm", "json"]


class _Kind(msgspec.Struct):
    status: str


_KIND = msgspec.json.Decoder(_Kind)


@dataclass(slots=True)
class CallArgs:
    """What the caller asked for, with the time at which it did."""

    workload: str
    inputs: Mapping[str, Any]
    deadline_ms: float | None
    reset: bool = False
    encoding: Encoding | Literal["image", "hold"] | None = None
    streams: bool = False
    file: Bytes | memoryview = b""
    sent_ns: int = 0
    began: float = 0

    def __post_init__(self) -> None:
        self.sent_ns = time.monotonic_ns()
        self.began = self.sent_ns / 1e9


@dataclass(slots=True)
class Call:
    """Use it in `with`, and leave that before the caller may touch its inputs again."""

    job: JobId
    encoding: str
    payload: Bytes
    scratch: Scratch | None = None  # until the job has an outcome
    inputs: object = None  # shared arrays must outlive the job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A job that runs after this has nowhere to put its result, so it moves no state.
        if self.scratch:
            self.scratch.remove()


class RequestCodec:
    def __init__(self, node: str, name: str, shared: SharedTensors) -> None:
        self._node, self._name, self._shared = node, name, shared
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

    def make(self, wish: CallArgs, status: Status | None, pooled: bool = False) -> Call:
        name, encoding = wish.workload, wish.encoding
        if pooled and status:
            check_served(status, name, encoding)
            encoding = encoding or "tensors"
        served = status and status.workloads.get(name)
        if not served:
            check_name(name)
        elif served.ready and served.streams != wish.streams:
            does, use = ("streams", "stream") if served.streams else ("does not stream", "infer")
            raise _bad_input(f"{name} {does}: call {use}()")
        job = JobId(name, self._name, f"{self._start}{next(self._numbers)}")
        options = Options(
            deadline_ms=None if wish.deadline_ms is None else max(float(wish.deadline_ms), 0.0),
            sent_ns=wish.sent_ns,
            boot_id=boot_id(),
            reset=bool(wish.reset),
            continues=name in self._stepped,
            session=self.token,
            inherit=self._inherit,
        )
        if encoding == "hold":
            return Call(job, encoding, msgspec.json.encode(options))
        if encoding == "image":
            return Call(job, f"image?{urlencode(options_as_text(options))}", bytes(wish.file))

        params = {}
        if wish.streams:
            tensors = served.inputs if served else {}
            params = {
                key: _as_param(key, v) for key, v in wish.inputs.items() if key not in tensors
            }
        arrays = {key: _as_array(key, v) for key, v in wish.inputs.items() if key not in params}
        handles = self._shared.handles_of(arrays) if encoding in (None, "shm") else {}
        if handles or encoding == "shm":
            scratch, outputs = self._shared.stage(arrays, handles)
            payload = shm_encoding.encode_request(handles, outputs, options, params)
            if scratch.proof:
                proof = shm_encoding.proof_of(job_topic(self._node, job, "shm"), payload)
                os.pwrite(scratch.proof.descriptor, proof, 0)
            return Call(job, "shm", payload, scratch, arrays)
        if encoding == "json" or not (encoding or arrays):
            return Call(job, "json", json_encoding.encode_request(arrays, options, params))
        return Call(job, "tensors", tensors_encoding.encode_request(arrays, options, params))

    def read(self, call: Call, encoding: str, payload: Bytes) -> Success | json_encoding.Part:
        """Raises any outcome other than ok."""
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
            self._end(call)
            raise error_for(failure)
        if success.timing.step is not None:
            self._stepped.add(call.job.workload)
        self._end(call)
        return success

    def read_whole(self, call: Call, encoding: str, payload: Bytes) -> Result:
        if isinstance(success := self.read(call, encoding, payload), Success):
            return Result(success)
        raise _bad_input(f"{call.job.workload} streams: call stream()")

    def _end(self, call: Call) -> None:
        if call.scratch and call.job.job.startswith(self._start):  # not a forked parent's
            self._shared.give_back(call.scratch)
            call.scratch = None


def _bad_input(detail: str) -> JobRefused:
    return JobRefused("refused", Reason.BAD_INPUT, detail)


def _as_array(name: str, value: npt.ArrayLike) -> Array:
    array = np.asarray(value)
    if (spec := TensorSpec.of(array)).dtype not in DTYPES:
        raise _bad_input(f"input {name!r}: expected one of {', '.join(DTYPES)}; got {spec}")
    return array


def _as_param(name: str, value: object) -> object:
    try:
        plain = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        return msgspec.Raw(msgspec.json.encode(plain))
    except (TypeError, ValueError) as error:
        raise _bad_input(f"parameter {name!r} cannot be sent as JSON: {error}") from None
