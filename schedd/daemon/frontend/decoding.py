"""Turns a payload into a request: at once if that is quick, and else by the codec process."""

from schedd.daemon.frontend.codec.messages import Decode, Decoded
from schedd.daemon.frontend.context import RequestContext
from schedd.protocol import encodings
from schedd.protocol.encodings import Envelope
from schedd.protocol.inputs import NeedsCodec
from schedd.protocol.messages import BufferRef, Request
from schedd.transport.frames import Payload
from schedd.transport.spool import Spool

# The most that is kept in the daemon's own memory, for background and for critical workloads.
_INLINE_BYTES = {
    "json": (4 * 1024, 16 * 1024),
    "tensors": (256 * 1024, 1024 * 1024),
    "shm": (72 * 1024, 72 * 1024),
    "image": (0, 1024 * 1024),
}


def needs_spool(encoding: str, size: int, *, critical: bool) -> bool:
    inline = _INLINE_BYTES.get(encoding)
    return size > inline[critical] if inline else False


def decode(context: RequestContext, payload: Payload) -> Request:
    """Raises NeedsCodec, with the payload in the context's spool."""
    try:
        return encodings.decode_request(_envelope(context), payload, None)
    except NeedsCodec:
        if not isinstance(payload, Spool):
            context.spool = Spool()
            context.spool.append(payload)
        raise


def task_for(context: RequestContext) -> Decode:
    assert context.spool is not None and context.workload is not None
    image = context.workload.reservation.config.image
    table = image.model_dump_json(exclude_unset=True, by_alias=True) if image else None
    return Decode(context.spool.path, _envelope(context), table)


def request_from(context: RequestContext, decoded: Decoded) -> Request:
    spool = context.spool
    assert spool is not None
    options = context.header.options or decoded.options
    places = {name: BufferRef(spool.path, at) for name, at in decoded.offsets.items()}
    places |= decoded.shared_inputs
    return Request(
        options, {}, places, decoded.shared_outputs, decoded.variant, decoded.params, spool
    )


def _envelope(context: RequestContext) -> Envelope:
    assert context.workload is not None
    header, origin, model = context.header, context.origin, context.workload.model
    return Envelope(
        header.encoding,
        model.signature,
        model.streams,
        header.node,
        header.id.client,
        origin.uid,
        header.address if origin.anonymous else None,
        header.other_inputs,
        _INLINE_BYTES["tensors"][context.critical] if model.signature.pictures else 0,
    )
