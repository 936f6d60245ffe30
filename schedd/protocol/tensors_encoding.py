"""`tensors`: a safetensors file, with options and timing in its metadata."""

from collections.abc import Mapping

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from schedd.protocol.messages import (
    BadInput,
    Options,
    Request,
    Success,
    Timing,
    check_specs,
    parse_json,
)
from schedd.tensors import DTYPES, Array, Specs, TensorSpec

MAX_HEADER_BYTES = 64 * 1024
_DTYPES = {
    "BOOL" if name == "bool" else f"{name[0].upper()}{np.dtype(name).itemsize * 8}": name
    for name in DTYPES
}


def encode_request(inputs: Mapping[str, Array], options: Options) -> bytes:
    return _save(inputs, {key: str(value) for key, value in msgspec.to_builtins(options).items()})


def decode_request(payload: bytes, expected: Specs) -> Request:
    specs, metadata = _read_header(payload)
    check_specs(specs, expected)
    try:
        options = msgspec.convert(metadata, Options, strict=False)
        return Request(options, safetensors.numpy.load(payload))
    except (msgspec.ValidationError, safetensors.SafetensorError) as error:
        raise BadInput(f"expected a safetensors file; got {len(payload)} bytes: {error}") from None


def encode_reply(success: Success) -> bytes:
    metadata = {
        "status": "ok",
        "outputs": msgspec.json.encode(list(success.outputs)).decode(),  # the format has no order
        "timing": msgspec.json.encode(success.timing).decode(),
    }
    return _save(success.outputs, metadata)


def decode_reply(payload: bytes) -> Success:
    _, metadata = _read_header(payload)
    tensors = safetensors.numpy.load(payload)
    outputs = {name: tensors[name] for name in msgspec.json.decode(metadata["outputs"])}
    return Success(outputs, msgspec.json.decode(metadata["timing"], type=Timing))


def _save(arrays: Mapping[str, Array], metadata: dict[str, str]) -> bytes:
    # safetensors reads an array's memory as it lies, which scrambles a transposed or cropped one.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(dense, metadata or None)


def _read_header(payload: bytes) -> tuple[dict[str, TensorSpec], dict[str, str]]:
    """The library gives neither metadata nor shapes from bytes without copying every tensor."""
    size = int.from_bytes(payload[:8], "little")
    if size > min(len(payload) - 8, MAX_HEADER_BYTES):
        raise BadInput(
            f"expected a safetensors file with a header of at most {MAX_HEADER_BYTES} bytes; "
            f"got {len(payload)} bytes that start {payload[:16]!r}"
        )
    expected = "a safetensors header"
    entries = parse_json(payload[8 : 8 + size], dict[str, msgspec.Raw], expected)
    metadata = parse_json(entries.pop("__metadata__", b"{}"), dict[str, str], expected)
    coded = {name: parse_json(entry, TensorSpec, expected) for name, entry in entries.items()}
    specs = {name: TensorSpec(_DTYPES.get(s.dtype, s.dtype), s.shape) for name, s in coded.items()}
    return specs, metadata
