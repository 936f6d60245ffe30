"""`json`: tensors as nested lists. Slow for large ones, but any language can write it."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from schedd.protocol.messages import (
    Options,
    Request,
    Success,
    Timing,
    check_names,
    mismatch,
    parse_json,
)
from schedd.tensors import Array, Specs, TensorSpec

# JSON has no such numbers, so they travel as strings.
_NON_FINITE: dict[str, Any] = {"NaN": np.isnan, "Infinity": np.isposinf, "-Infinity": np.isneginf}


class _Request(Options, forbid_unknown_fields=True):
    inputs: dict[str, Any]


class _Reply(msgspec.Struct, tag_field="status", tag="ok"):
    outputs: dict[str, Any]
    dtypes: dict[str, str]  # the status may already describe a newer model
    timing: Timing


def encode_request(inputs: Mapping[str, Array], options: Options) -> bytes:
    return msgspec.json.encode(_Request(_to_lists(inputs), **msgspec.structs.asdict(options)))


def decode_request(payload: bytes, expected: Specs) -> Request:
    request = parse_json(payload, _Request, 'JSON such as {"inputs": {"x": [[1, 2]]}}')
    check_names(request.inputs, expected)
    inputs = {name: _to_array(name, request.inputs[name], spec) for name, spec in expected.items()}
    request.inputs = {}  # the lists are many times the arrays' size
    return Request(request, inputs)


def encode_reply(success: Success) -> bytes:
    dtypes = {name: TensorSpec.of(array).dtype for name, array in success.outputs.items()}
    return msgspec.json.encode(_Reply(_to_lists(success.outputs), dtypes, success.timing))


def decode_reply(payload: bytes) -> Success:
    reply = msgspec.json.decode(payload, type=_Reply)
    outputs = {name: np.array(value, reply.dtypes[name]) for name, value in reply.outputs.items()}
    return Success(outputs, reply.timing)


def _to_lists(arrays: Mapping[str, Array]) -> dict[str, Any]:
    def spell(array: Array) -> Any:
        if array.dtype.kind != "f" or np.isfinite(array).all():
            return array.tolist()
        cells = array.astype(object)
        for word, matches in _NON_FINITE.items():
            cells[matches(array)] = word
        return cells.tolist()

    return {name: spell(array) for name, array in arrays.items()}


def _to_array(name: str, value: Any, spec: TensorSpec) -> Array:
    """Converts only what converts without loss: NumPy alone would turn 300 or 1.5 into a byte."""
    cells = np.array(value, dtype=object)
    flat = cells.reshape(-1).tolist()
    kinds = set(map(type, flat))
    if list in kinds:
        raise mismatch(name, spec, "lists of unequal length or depth")
    if cells.shape != spec.shape:
        raise mismatch(name, spec, f"shape {list(cells.shape)}")
    is_float = np.dtype(spec.dtype).kind == "f"
    for odd in kinds - {int, float} - ({bool} if spec.dtype == "bool" else set()):
        for cell in flat:
            if type(cell) is odd and not (is_float and odd is str and cell in _NON_FINITE):
                raise mismatch(name, spec, f"the value {msgspec.json.encode(cell).decode()}")
    try:
        with np.errstate(over="raise"):
            array = np.array(flat, spec.dtype)
    except (OverflowError, FloatingPointError):
        raise mismatch(name, spec, "a value outside that type's range") from None
    if not is_float and (kept := array.tolist()) != flat:
        lost = next(cell for cell, stored in zip(flat, kept, strict=True) if cell != stored)
        raise mismatch(name, spec, f"the value {lost}")
    return array.reshape(spec.shape)
