"""`shm`: the message only says where in shared memory the tensors lie, and holds any text."""

import functools
import math
import os
import stat
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from schedd.protocol import messages, segments
from schedd.protocol.inputs import (
    MAX_FILE_BYTES,
    ReadFiles,
    about_input,
    check_names,
    check_quick,
    complete,
)
from schedd.protocol.messages import BadInput, BufferRef, Bytes, Options, Request, Success, Timing
from schedd.signature import Signature
from schedd.tensors import STRING, Array, TensorSpec, decode_text, encode_text, pack
from schedd.transport.addresses import NAME, NAME_RULE

FILE = "file"  # the dtype of a handle to the bytes of one


class ShmOffset(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    segment: str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0
    stable: bool | msgspec.UnsetType = msgspec.UNSET  # the file is never cut short or replaced


class ShmTensor(ShmOffset):
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(array: Array, segment: str, offset: int, *, stable: bool = False) -> "ShmTensor":
        dtype, said = TensorSpec.of(array).dtype, stable or msgspec.UNSET
        return ShmTensor(dtype, array.shape, segment=segment, offset=offset, stable=said)


Value: TypeAlias = ShmTensor | str | list[Any]


class _Request(Options, forbid_unknown_fields=True):
    inputs: dict[str, Value]
    outputs: ShmOffset | None = None  # a stream needs none
    params: dict[str, Any] = {}


class _Reply(msgspec.Struct, tag_field="status", tag="ok", omit_defaults=True):
    outputs: Mapping[str, Value]
    timing: Timing
    shapes: dict[str, tuple[int, ...]] = {}  # of empty text outputs, whose lists do not tell


_REQUEST = msgspec.json.Decoder(_Request)
_REPLY = msgspec.json.Decoder(_Reply)
# A client sends the same few handles again and again, so what follows from them alone is kept.
_remembered = functools.lru_cache(maxsize=1024)


def encode_request(
    inputs: dict[str, Value],
    outputs: ShmOffset,
    options: Options,
    params: Mapping[str, Any] = {},
) -> bytes:
    request = _Request(inputs, outputs, dict(params), **msgspec.structs.asdict(options))
    return msgspec.json.encode(request)


def proof_of(topic: str, payload: Bytes) -> bytes:
    """What a sender writes beside its output segment, to show that it can."""
    return topic.encode() + b"\n" + payload


def decode_request(
    payload: Bytes,
    signature: Signature,
    node: str,
    client: str,
    *,
    streams: bool = False,
    owner: int | None = None,
    unproven_topic: str | None = None,
    read_files: ReadFiles | None = None,
    quick_file_bytes: int = 0,
) -> Request:
    """`owner` is the sender's user, if known. If anyone might have sent it, give its topic."""
    request = messages.parse_json(
        payload, _REQUEST, "JSON with a handle for each input and the outputs"
    )
    handles, specs, texts, files = {}, {}, {}, {}
    for name, value in request.inputs.items():
        if not isinstance(value, ShmTensor):
            if name in signature.inputs and not signature.inputs[name].is_text:
                raise BadInput(f"input {name!r}: expected a handle, as only text is sent in place")
            texts[name] = np.array(value, object)
        elif value.dtype == FILE:
            files[name] = value
        elif value.dtype == STRING:
            raise BadInput(f"input {name!r}: expected the text itself; got a handle")
        else:
            handles[name], specs[name] = value, TensorSpec(value.dtype, value.shape)
    if texts or files:  # before the proof is used up, or a file is read
        check_names(request.inputs, signature, all_given=not files)
        if not read_files:
            is_quick = 0 < sum(abs(math.prod(h.shape)) for h in files.values()) <= quick_file_bytes
            check_quick(texts, files and (unproven_topic or not is_quick), signature)
    if not request.outputs and (unproven_topic or not streams):
        raise BadInput('expected a place for the outputs, such as "outputs": {"segment": "reply"}')
    proof = None
    if unproven_topic and request.outputs:
        path = _path(node, client, request.outputs.segment) + segments.PROOF
        try:
            proof = segments.use_up(path, proof_of(unproven_topic, payload))
        except OSError as error:
            raise _unusable(
                f"the job's topic, a newline and its payload in {path}", error
            ) from None
        owner = proof.st_uid

    def locate(at: ShmOffset, nbytes: int, *, writable: bool) -> BufferRef:
        path = _path(node, client, at.segment)
        try:
            _, info = segments.open_checked(path, writable=writable)
        except OSError as error:
            raise _unusable(f"a segment at {path}", error) from None
        if owner is not None and info.st_uid != owner:
            raise BadInput(f"expected {path} to belong to the sender, user {owner}; it does not")
        if proof and not _proof_covers(proof, info, writable=writable):
            raise BadInput(f"expected {path} to be open to all who can write the proof; it is not")
        if (nbytes or writable) and info.st_size < at.offset + nbytes:
            raise BadInput(f"expected {at.offset + nbytes} bytes in {path}; got {info.st_size}")
        return BufferRef(path, at.offset, info.st_ino if at.stable is True else 0)

    contents = {n: _read_file(n, h, locate) for n, h in files.items()} if files else {}
    variant, made = complete(signature, specs, texts, contents, read_files)
    inputs = {n: locate(h, specs[n].nbytes, writable=False) for n, h in handles.items()}
    outputs = locate(request.outputs, 0, writable=True) if request.outputs else None
    params = messages.encode_params(request.params, streams=streams)
    return Request(request, made, inputs, outputs, variant, params)


def _read_file(name: str, handle: ShmTensor, locate: Callable[..., BufferRef]) -> bytes:
    with about_input(name):
        if len(handle.shape) != 1 or not 0 <= handle.shape[0] <= MAX_FILE_BYTES:
            raise BadInput(
                f"expected a file's length as its shape, and at most {MAX_FILE_BYTES} bytes; "
                f"got {list(handle.shape)}"
            )
        content = np.empty(handle.shape, np.uint8)
        try:
            segments.read_into(content, locate(handle, content.size, writable=False))
        except OSError as error:
            raise BadInput(f"expected a whole file; got: {error}") from None
    return content.tobytes()


def _proof_covers(proof: os.stat_result, segment: os.stat_result, *, writable: bool) -> bool:
    """Whether those besides its owner who can write the proof can open the segment too."""
    writers = proof.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    needed = writers if writable else writers << 1
    return segment.st_mode & needed == needed and (not writers or proof.st_gid == segment.st_gid)


def _unusable(expected: str, error: OSError) -> BadInput:
    hint = "; give it the socket's group" if isinstance(error, PermissionError) else ""
    return BadInput(f"expected {expected}; got: {error.strerror}{hint}")


@_remembered
def _path(node: str, client: str, segment: str) -> str:
    for name in (node, client, segment):
        if not NAME.fullmatch(name):
            raise BadInput(f"with shm, client and segment names are {NAME_RULE}; got {name!r}")
    return segments.prefix(node, client) + segment


@_remembered
def _lay_out(
    start: BufferRef, *outputs: tuple[str, "np.dtype[Any]", tuple[int, ...]]
) -> dict[str, ShmTensor]:
    segment = start.path.rpartition(".")[2]
    specs = {name: TensorSpec(dtype.name, shape) for name, dtype, shape in outputs}
    placed = zip(specs.items(), pack(specs.values(), start.offset)[0], strict=True)
    return {n: ShmTensor(s.dtype, s.shape, segment=segment, offset=at) for (n, s), at in placed}


def encode_reply(success: Success, start: BufferRef) -> bytes:
    """Writes the outputs to the client's segment, and says where each went."""
    outputs = success.outputs
    numbers = [(name, a.dtype, a.shape) for name, a in outputs.items() if a.dtype.kind != "S"]
    handles = _lay_out(start, *numbers)
    file, _ = segments.open_checked(start.path, writable=True)
    for name, handle in handles.items():
        segments.write_at(file.descriptor, outputs[name], handle.offset)
    if len(handles) == len(outputs):
        return msgspec.json.encode(_Reply(handles, success.timing))
    values = {name: handles.get(name) or decode_text(a).tolist() for name, a in outputs.items()}
    shapes = {name: a.shape for name, a in outputs.items() if not (name in handles or a.size)}
    return msgspec.json.encode(_Reply(values, success.timing, shapes))


def decode_reply(payload: Bytes, descriptor: int) -> Success:
    """`descriptor` is of the segment that the request named for its outputs."""
    reply = _REPLY.decode(payload)
    outputs = {}
    for name, value in reply.outputs.items():
        if isinstance(value, ShmTensor):
            outputs[name] = np.empty(value.shape, value.dtype)
            segments.read_at(descriptor, outputs[name], value.offset)
        else:
            texts = encode_text(value)
            outputs[name] = texts.reshape(reply.shapes.get(name, texts.shape))
    return Success(outputs, reply.timing)
