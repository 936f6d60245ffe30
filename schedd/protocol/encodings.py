"""Picks the decoder for a request's encoding."""

import msgspec

from schedd.protocol import (
    hold_encoding,
    image_encoding,
    json_encoding,
    shm_encoding,
    tensors_encoding,
)
from schedd.protocol.inputs import NeedsCodec, ReadFiles
from schedd.protocol.messages import Bytes, Request
from schedd.signature import Signature
from schedd.transport.spool import Spool

_INLINE_OTHERS = 16 * 1024


class Envelope(msgspec.Struct):
    """What a decoder must know besides the payload."""

    encoding: str
    signature: Signature
    streams: bool
    node: str
    client: str
    owner: int | None  # the sender's user, if known
    unproven_topic: str | None  # given if anyone might have sent it
    other_inputs: str  # those in an image's topic, as JSON
    quick_file_bytes: int  # of JPEG frames in shared memory, that may be read without the codec


def decode_request(to: Envelope, payload: Bytes | Spool, read_files: ReadFiles | None) -> Request:
    """With no `read_files` it does only what is quick, and raises NeedsCodec for the rest."""
    signature, streams = to.signature, to.streams
    if to.encoding == "tensors":
        return tensors_encoding.decode_request(
            payload, signature, streams=streams, read_files=read_files
        )
    if isinstance(payload, Spool):
        raise NeedsCodec
    if to.encoding == "image":
        if not signature.pictures or len(to.other_inputs) > _INLINE_OTHERS:
            raise NeedsCodec
        return image_encoding.decode_request(
            bytes(payload), signature, None, to.other_inputs, streams=streams, quickly=True
        )
    if to.encoding == "shm":
        return shm_encoding.decode_request(
            payload,
            signature,
            to.node,
            to.client,
            streams=streams,
            owner=to.owner,
            unproven_topic=to.unproven_topic,
            quick_file_bytes=to.quick_file_bytes,
            read_files=read_files,
        )
    if to.encoding == "json":
        return json_encoding.decode_request(
            payload, signature, streams=streams, read_files=read_files
        )
    return hold_encoding.decode_request(payload)
