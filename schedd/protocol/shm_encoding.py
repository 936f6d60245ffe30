"""`shm`: the message only says where in shared memory the tensors lie."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
import numpy as np

from schedd.addresses import NAME, NAME_RULE
from schedd.protocol import segments
from schedd.protocol.messages import (
    BadInput,
    Options,
    Place,
    Request,
    Success,
    Timing,
    check_specs,
    parse_json,
)
from schedd.tensors import Array, Specs, TensorSpec


class Position(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    segment: str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class Handle(Position):
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(array: Array, segment: str, offset: int) -> "Handle":
        spec = TensorSpec.of(array)
        return Handle(spec.dtype, spec.shape, segment=segment, offset=offset)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape)


class _Request(Options, forbid_unknown_fields=True):
    inputs: dict[str, Handle]
    outputs: Position


class _Reply(msgspec.Struct, tag_field="status", tag="ok"):
    outputs: dict[str, Handle]
    timing: Timing


def encode_request(inputs: Mapping[str, Handle], outputs: Position, options: Options) -> bytes:
    return msgspec.json.encode(_Request(dict(inputs), outputs, **msgspec.structs.asdict(options)))


def decode_request(payload: bytes, expected: Specs, node: str, client: str) -> Request:
    request = parse_json(payload, _Request, "JSON with a handle for each input and the outputs")
    check_specs({name: handle.spec for name, handle in request.inputs.items()}, expected)

    def locate(position: Position, nbytes: int, *, writable: bool) -> Place:
        for name in (client, position.segment):
            if not NAME.fullmatch(name):
                raise BadInput(f"with shm, client and segment names are {NAME_RULE}; got {name!r}")
        path = segments.prefix(node, client) + position.segment
        try:
            size = segments.size(path, writable=writable)
        except OSError as error:
            raise BadInput(f"expected a segment at {path}; got: {error.strerror}") from None
        if size < position.offset + nbytes:
            raise BadInput(f"expected {position.offset + nbytes} bytes in {path}; got {size}")
        return Place(path, position.offset)

    inputs = {
        name: locate(request.inputs[name], spec.nbytes, writable=False)
        for name, spec in expected.items()
    }
    return Request(request, {}, inputs, locate(request.outputs, 0, writable=True))


def encode_reply(success: Success, start: Place) -> bytes:
    """Writes the outputs to the client's segment, and says where each went."""
    places, _ = segments.write_all(success.outputs, start)
    segment = start.path.rpartition(".")[2]
    handles = {n: Handle.of(success.outputs[n], segment, p.offset) for n, p in places.items()}
    return msgspec.json.encode(_Reply(handles, success.timing))


def decode_reply(payload: bytes, node: str, client: str) -> Success:
    reply = msgspec.json.decode(payload, type=_Reply)
    outputs = {}
    for name, handle in reply.outputs.items():
        outputs[name] = np.empty(handle.shape, handle.dtype)
        place = Place(segments.prefix(node, client) + handle.segment, handle.offset)
        segments.read_into(outputs[name], place)
    return Success(outputs, reply.timing)
