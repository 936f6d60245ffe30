"""Turns a payload into a request: at once if that is quick, and else by the codec process."""

from schedd.daemon.frontend.codec.messages import Decoded, DecodeImage, DecodeJson, Task
from schedd.daemon.frontend.context import RequestContext
from schedd.protocol import hold_encoding, json_encoding, shm_encoding, tensors_encoding
from schedd.protocol.messages import BufferRef, Request
from schedd.transport.frames import Payload
from schedd.transport.spool import Spool

# The most that is kept in the daemon's own memory, for background and for critical workloads.
_INLINE_BYTES = {"json": (4 * 1024, 16 * 1024), "tensors": (256 * 1024, 1024 * 1024)}


def needs_spool(encoding: str, size: int, *, critical: bool) -> bool:
    inline = _INLINE_BYTES.get(encoding)
    return size > inline[critical] if inline else encoding == "image"


def decode(context: RequestContext, payload: Payload) -> Request:
    assert context.workload is not None
    header, origin, model = context.header, context.origin, context.workload.model
    if header.encoding == "tensors":
        return tensors_encoding.decode_request(payload, model.signature, streams=model.streams)
    assert not isinstance(payload, Spool)
    if header.encoding == "shm":
        return shm_encoding.decode_request(
            payload,
            model.signature,
            header.node,
            header.id.client,
            streams=model.streams,
            owner=origin.uid,
            unproven_topic=header.address if origin.anonymous else None,
        )
    if header.encoding == "json":
        return json_encoding.decode_request(payload, model.signature, streams=model.streams)
    return hold_encoding.decode_request(payload)


def task_for(context: RequestContext) -> Task:
    assert context.spool is not None and context.workload is not None
    model, image = context.workload.model, context.workload.reservation.config.image
    if context.header.encoding == "json":
        return DecodeJson(context.spool.path, model.signature, model.streams)
    table = image.model_dump_json(exclude_unset=True, by_alias=True) if image else None
    return DecodeImage(context.spool.path, model.signature, table)


def request_from(context: RequestContext, decoded: Decoded) -> Request:
    assert context.spool is not None
    options = context.header.options or decoded.options
    places = {name: BufferRef(context.spool.path, at) for name, at in decoded.offsets.items()}
    return Request(options, {}, places, None, decoded.variant, decoded.params, context.spool)
