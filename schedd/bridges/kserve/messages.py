"""An inference request and its response: JSON, and after it any tensors that are binary. Pure."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from schedd.bridges.kserve.metadata import DATATYPES, VERSION
from schedd.client import JobFailed, Result
from schedd.errors import suggest
from schedd.protocol.inputs import about_input, check_names
from schedd.protocol.json_encoding import read_input
from schedd.protocol.messages import BadInput, Reason, Seed, describe_inputs, mismatch
from schedd.protocol.status import WorkloadStatus
from schedd.signature import Signature
from schedd.tensors import Array, TensorSpec, total_values

JSON_LENGTH = "Inference-Header-Content-Length"
_Count = Annotated[int, msgspec.Meta(ge=0)]
_LENGTH = struct.Struct("<I")  # before each element of BYTES
_LONGEST_TIMEOUT_US = 10**12
_SPARE_ITEMS = 1_000_000


class _TensorParameters(msgspec.Struct, frozen=True):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    classification: _Count = 0
    shared_memory_region: str | None = None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=32)]
    data: Any = None
    parameters: _TensorParameters = _TensorParameters()


class _Output(msgspec.Struct):
    name: str
    parameters: _TensorParameters = _TensorParameters()


class Parameters(msgspec.Struct, frozen=True):
    sequence_id: _Count | Annotated[str, msgspec.Meta(max_length=128)] = 0
    sequence_start: bool = False
    sequence_end: bool = False
    timeout: _Count = 0  # in microseconds
    binary_data_output: bool = False
    seed: Seed | None = None

    @property
    def deadline_ms(self) -> float | None:
        return min(self.timeout, _LONGEST_TIMEOUT_US) / 1e3 or None


class Request(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: Parameters = Parameters()


_REQUEST = msgspec.json.Decoder(Request)


def split(chunks: Sequence[bytes], json_length: str | None) -> tuple[bytes, list[Array]]:
    """A body's JSON, and the pieces of what follows it. Raises BadInput."""
    if json_length is None:
        return b"".join(chunks), []
    left, text, binary = _checked_length(json_length, sum(map(len, chunks))), [], []
    for chunk in chunks:
        if left:
            text.append(chunk[:left])
        binary.append(np.frombuffer(chunk, np.uint8)[left:])
        left = max(0, left - len(chunk))
    return b"".join(text), binary


def decode_request(
    text: bytes, binary: Array, served: WorkloadStatus
) -> tuple[Request, dict[str, Any]]:
    """The request, and its inputs as the client takes them, within `binary`. Raises BadInput."""
    signature, inputs = served.signature, {}
    request = _parse(text, signature)
    _check_tensors(request, served)
    for given in request.inputs:
        size = given.parameters.binary_data_size
        with about_input(given.name):
            if (size is None) == (given.data is None):
                raise BadInput("expected either data or a binary_data_size")
            if size is not None and size > len(binary):
                raise BadInput(f"its binary_data_size is {size}, but {len(binary)} bytes are left")
            inputs[given.name] = _read(given, None if size is None else binary[:size], signature)
        given.data, binary = None, binary[size or 0 :]  # lists are many times their array's size
    if binary.size:
        raise BadInput(f"{len(binary)} bytes after the JSON belong to no input")
    return request, inputs


def encode_response(name: str, request: Request, result: Result) -> tuple[bytes, list[bytes]]:
    """The JSON, and the tensors that follow it."""
    outputs, tails = [], []
    for wanted in request.outputs or map(_Output, result):
        if wanted.name not in result:
            raise JobFailed("failed", Reason.MODEL_ERROR, f"this job made no {wanted.name!r}")
        value, asked = result[wanted.name], wanted.parameters
        array = np.array(value, object) if isinstance(value, str) else value
        if asked.classification:
            array = _top_classes(array, asked.classification)
        datatype = "BYTES" if array.dtype.hasobject else DATATYPES[TensorSpec.of(array).dtype]
        entry = {"name": wanted.name, "datatype": datatype, "shape": array.shape}
        by_default = request.parameters.binary_data_output
        if by_default if asked.binary_data is None else asked.binary_data:
            tails.append(_as_binary(array))
            entry["parameters"] = {"binary_data_size": len(tails[-1])}
        else:
            entry["data"] = _as_list(array)
        outputs.append(entry)
    response = {"model_name": name, "model_version": VERSION, "outputs": outputs}
    if request.id is not None:
        response["id"] = request.id
    return msgspec.json.encode(response), tails


def _checked_length(text: str, most: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 0 < int(text) <= most):
        raise BadInput(f"expected an {JSON_LENGTH} from 1 to {most}; got {text!r}")
    return int(text)


def _parse(text: bytes, signature: Signature) -> Request:
    if len(text) > _SPARE_ITEMS:  # parsed, an item takes many times the bytes that it does here
        items = text.count(b",") + text.count(b"[") + text.count(b"{")
        if items > _SPARE_ITEMS + 4 * total_values(signature.room):
            raise BadInput(f"expected inputs {describe_inputs(signature)}; got {items} items")
    try:
        # tritonclient writes these words bare, which JSON does not allow.
        if b"NaN" in text or b"Infinity" in text or text[:1] == b"\xef":
            text = json.dumps(json.loads(text, parse_constant=str)).encode()
        return _REQUEST.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadInput(f"expected an inference request in JSON; got: {error}") from None


def _check_tensors(request: Request, served: WorkloadStatus) -> None:
    """Before the job runs, since a step cannot be taken back."""
    names = [each.name for each in request.inputs]
    check_names(names, served.signature)
    if len(set(names)) < len(names):
        raise BadInput(f"expected each input once; got {', '.join(names)}")
    wanted = request.outputs or []
    for each in wanted:
        if (spec := served.outputs.get(each.name)) is None:
            name = each.name[:80]
            raise BadInput(f"there is no output {name!r}; {suggest(name, served.outputs)}")
        if each.parameters.classification and spec.is_text:
            raise BadInput(f"output {each.name!r} is text, so it has no classes")
    if len({each.name for each in wanted}) < len(wanted):
        raise BadInput("expected each output once")
    tensors: list[_Input | _Output] = [*request.inputs, *wanted]
    if any(each.parameters.shared_memory_region for each in tensors):
        raise BadInput("Triton's shared memory is not served: send the tensors in the request")


def _read(given: _Input, binary: Array | None, signature: Signature) -> Array | bytes:
    name, shape, count = given.name, given.shape, math.prod(given.shape)
    spec = signature.inputs[name]
    if given.datatype == "BYTES" and not spec.is_text and binary is not None and count == 1:
        return _elements(binary.data, 1)[0]  # a picture or a sound, for the daemon to decode
    if frame := signature.frame_for(name, TensorSpec(given.datatype.lower(), shape)):
        spec = TensorSpec(frame.dtype, shape)  # the workload converts it
        signature = Signature({name: spec})
    if given.datatype != DATATYPES[spec.dtype] or count > math.prod(spec.shape):
        raise mismatch(name, signature, f"{given.datatype}{list(shape)}")
    if binary is None:
        array = read_input(name, given.data, signature)
        if isinstance(array, bytes) or array.size != count:
            raise BadInput(f"expected {count} values in data, for shape {list(shape)}")
    elif spec.is_text:
        array = np.array([each.decode() for each in _elements(binary.data, count)], object)
    elif len(binary) != (size := spec.with_shape(shape).nbytes):
        raise BadInput(f"expected {size} bytes for shape {list(shape)}; got {len(binary)}")
    else:
        array = binary.view(spec.dtype)
    # Triton has no scalars, so its clients send them as tensors of one element.
    return array.reshape(() if count == 1 and not spec.shape else shape)


def _elements(binary: memoryview, count: int) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and end + _LENGTH.size <= len(binary):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(binary, end)[0]
        elements.append(bytes(binary[start:end]))
    if (len(elements), end) != (count, len(binary)):
        raise BadInput(f"expected {count} elements of BYTES, each after its length in 4 bytes")
    return elements


def _top_classes(scores: Array, count: int) -> Array:
    """The highest along the last axis, each as "score:index"."""
    scores = np.atleast_1d(scores).astype(np.float64)
    best = np.argsort(-scores, axis=-1, kind="stable")[..., :count]
    pairs = zip(np.take_along_axis(scores, best, -1).flat, best.flat, strict=True)
    return np.array([f"{score:f}:{index}" for score, index in pairs], object).reshape(best.shape)


def _as_binary(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    return b"".join(_LENGTH.pack(len(each)) + each for each in map(str.encode, array.flat))


def _as_list(array: Array) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return values
    return [value if math.isfinite(value) else json.dumps(value) for value in values]
