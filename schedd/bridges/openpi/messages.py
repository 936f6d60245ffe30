"""Observations and actions: nested MessagePack maps, in which an array is a map of its own. Pure.

Only what a workload takes is decoded, and an array is only ever numbers or text.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, decode, encode

from schedd.client import Result
from schedd.protocol.input_files import cast
from schedd.protocol.inputs import about_input, check_names
from schedd.protocol.messages import BadInput, describe_inputs
from schedd.protocol.status import WorkloadStatus
from schedd.signature import Picture
from schedd.tensors import Array, Specs, TensorSpec

_ARRAY, _SCALAR = b"__ndarray__", b"__npgeneric__"
_DTYPE = re.compile(r"[<>|=]?[biufUS][0-9]{1,7}")  # no objects, which would be raw pointers
_MAP, _LIST = Decoder(dict[Any, msgspec.Raw]), Decoder(list[msgspec.Raw])
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE}, {*range(0x90, 0xA0), 0xDC}  # of up to 65,535 items
_CONTAINERS = {*_MAPS, *_LISTS, 0xDD, 0xDF}
_LISTED_BYTES = 48  # of a NumPy scalar in a list
_SMALL_BYTES = 256
_Shape = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
# NumPy raises SystemError for a code point beyond Unicode.
_MALFORMED = (msgspec.DecodeError, RecursionError, TypeError, KeyError, OverflowError, SystemError)


class Observation(NamedTuple):
    inputs: dict[str, Any]
    left_out: list[str]  # the keys that the workload does not take
    unbatched: bool  # each array lacked the workload's first dimension, of 1


def decode_observation(message: bytes, served: WorkloadStatus) -> Observation:
    """Raises BadInput."""
    specs, inputs, left_out, lacks_batch = served.inputs, {}, [], []
    if not message or message[0] not in _MAPS:
        raise BadInput("expected an observation, which is a MessagePack map")
    try:
        for name, raw in _leaves(msgspec.Raw(message), "", specs):
            if name in inputs:
                raise BadInput(f"expected {name!r} once; got it both nested and flat")
            if name not in specs:
                left_out.append(name)
                continue
            with about_input(name):
                value, spec = _value(raw, specs[name], served.pictures.get(name)), specs[name]
                if _is_frame(value, served.pictures.get(name)):
                    lacks_batch.append(spec.shape[0] == 1)
                elif isinstance(value, np.ndarray) and not spec.is_text:
                    lacks_batch.append(value.ndim == len(spec.shape) - 1)
                    value = value[None] if lacks_batch[-1] else value
                inputs[name] = value
    except (*_MALFORMED, ValueError) as error:
        raise BadInput(f"expected an observation in MessagePack; got: {error!r}") from None
    try:
        check_names(inputs, served.signature)
    except BadInput:
        got = ", ".join([*inputs, *left_out[:32]]) or "none"
        raise BadInput(f"expected keys {describe_inputs(served.signature)}; got {got}") from None
    return Observation(inputs, left_out, bool(lacks_batch) and all(lacks_batch))


def encode_actions(result: Result, unbatched: bool) -> bytes:
    packed = {name: _packed(value, unbatched) for name, value in result.items()}
    return encode({"server_timing": {"infer_ms": result.timing.total_ms}, **_nested(packed)})


def encode_metadata(name: str, served: WorkloadStatus) -> bytes:
    return encode({"workload": name, "inputs": served.inputs, "outputs": served.outputs})


def _leaves(raw: msgspec.Raw, prefix: str, specs: Specs) -> Iterator[tuple[str, msgspec.Raw]]:
    """Each value under its dotted name. A map or a list is entered only if an input lies in it."""
    is_map = memoryview(raw)[0] in _MAPS
    for key, value in _MAP.decode(raw).items() if is_map else enumerate(_LIST.decode(raw)):
        name = f"{prefix}{key}"
        if (
            name not in specs
            and memoryview(value)[0] in _MAPS | _LISTS
            and any(each.startswith(f"{name}.") for each in specs)
        ):
            yield from _leaves(value, f"{name}.", specs)
        else:
            yield name, value


def _is_frame(value: Array | bytes, picture: Picture | None) -> bool:
    """Then the workload converts it."""
    return bool(
        picture and isinstance(value, np.ndarray) and picture.frame_for(TensorSpec.of(value))
    )


def _value(raw: msgspec.Raw, spec: TensorSpec, picture: Picture | None) -> Array | bytes:
    kind, most = memoryview(raw)[0], math.prod(spec.shape)
    if kind in _MAPS:
        fields = _MAP.decode(raw)
        small = {key: decode(each) for key, each in fields.items() if len(each) < _SMALL_BYTES}
        if _ARRAY in fields:  # its data stays where it is in the message
            small[b"data"] = decode(fields[b"data"], type=memoryview)
        if _is_frame(array := _unpacked(small), picture):
            return array
    elif kind in _CONTAINERS and len(raw) > (_LISTED_BYTES + spec.max_bytes) * most + _SMALL_BYTES:
        raise BadInput(f"expected {spec}; got a list of {len(raw)} bytes")
    elif isinstance(plain := decode(raw), bytes) and not spec.is_text:
        return plain  # a picture or a sound, for the daemon to decode
    else:
        array = np.array(_with_arrays(plain), object if spec.is_text else None)
    if array.size > most:
        raise BadInput(f"expected {spec}; got shape {list(array.shape)}")
    if spec.is_text:
        texts = (each.decode() if isinstance(each, bytes) else each for each in array.flat)
        array = np.fromiter(texts, object, array.size).reshape(array.shape)
    elif array.dtype.kind not in "biuf":
        raise BadInput(f"expected {spec}; got {array.ravel()[:8].tolist()!r:.80}")
    elif array.dtype != spec.dtype:
        array = cast(array, spec)
    return array.reshape(()) if array.size == 1 and not spec.shape else array


def _with_arrays(plain: object) -> object:
    """A list may hold NumPy's arrays and scalars, as `list(joints)` does."""
    if isinstance(plain, list):
        return [_with_arrays(each) for each in plain]
    return _unpacked(plain) if isinstance(plain, dict) else plain


def _unpacked(fields: Mapping[Any, Any]) -> Array:
    if _ARRAY not in fields and _SCALAR not in fields:
        raise BadInput(f"expected an array; got a map with the keys {list(fields)!r:.200}")
    dtype, data = fields[b"dtype"], fields[b"data"]
    if not _DTYPE.fullmatch(dtype):
        raise BadInput(f"expected an array of numbers or text; got the dtype {dtype!r:.80}")
    if _ARRAY in fields:
        return np.frombuffer(data, dtype).reshape(msgspec.convert(fields[b"shape"], _Shape))
    item = msgspec.convert(data, bool | int | float | str)
    return np.array(
        item, object if isinstance(item, str) or np.dtype(dtype).kind in "US" else dtype
    )


def _packed(value: Array | str, unbatched: bool) -> object:
    """A scalar must not come as an array, of which openpi's ActionChunkBroker would take a row."""
    if isinstance(value, str):
        return value
    if unbatched and value.shape[:1] == (1,):
        value = value[0, ...]
    if value.dtype.hasobject or (not value.ndim and value.dtype in (bool, np.int64, np.float64)):
        return value.tolist()
    if not value.ndim:
        return {_SCALAR: True, b"data": value.item(), b"dtype": value.dtype.str}
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return {_ARRAY: True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}


def _nested(flat: Mapping[str, object]) -> dict[str, object]:
    """Undoes the dotted names of a nested result. Keys that count from 0 were a list."""
    tree: dict[str, object] = {}
    branches: dict[str, dict[str, object]] = {}
    for name, value in flat.items():
        head, _, rest = name.partition(".")
        if rest and head not in flat:
            branches.setdefault(head, {})[rest] = value
        else:
            tree[name] = value
    for head, branch in branches.items():
        inner = _nested(branch)
        numbers = [str(number) for number in range(len(inner))]
        tree[head] = [inner[each] for each in numbers] if inner.keys() == set(numbers) else inner
    return tree
