"""Turns a payload into a request: at once if that is quick, and else through the helper."""

from urllib.parse import parse_qsl

from schedd.daemon.frontend.codec.messages import (
    Answer,
    Decoded,
    DecodeImage,
    DecodeJson,
    Done,
    Task,
)
from schedd.daemon.frontend.context import RequestContext
from schedd.protocol import hold_encoding, json_encoding, shm_encoding, tensors_encoding, topics
from schedd.protocol.messages import BadInput, BufferRef, Options, Request, options_from_text
from schedd.scheduler.workload import Workload
from schedd.transport.frames import Payload
from schedd.transport.spool import Spool

# The most that is kept in the daemon's own memory, for background and for critical workloads.
_INLINE_BYTES = {"json": (4 * 1024, 16 * 1024), "tensors": (256 * 1024, 1024 * 1024)}


def needs_spool(encoding: str, size: int, *, critical: bool) -> bool:
    inline = _INLINE_BYTES.get(encoding)
    return size > inline[critical] if inline else encoding == "image"


def decode(exchange: RequestContext, workload: Workload, payload: Payload) -> Request:
    signature, streams = workload.model.signature, workload.model.streams
    if exchange.encoding == "tensors":
        return tensors_encoding.decode_request(payload, signature, streams=streams)
    assert not isinstance(payload, Spool)
    if exchange.encoding == "shm":
        node, job, caller = exchange.node, exchange.id, exchange.caller
        topic = topics.job_topic(node, job, "shm") if caller.anonymous else None
        return shm_encoding.decode_request(
            payload,
            signature,
            node,
            job.client,
            streams=streams,
            owner=caller.uid,
            unproven_topic=topic,
        )
    if exchange.encoding == "json":
        return json_encoding.decode_request(payload, signature, streams=streams)
    return hold_encoding.decode_request(payload)


def task_for(exchange: RequestContext, workload: Workload) -> Task:
    assert exchange.spool is not None
    if exchange.encoding == "json":
        return DecodeJson(exchange.spool.path, workload.model.signature, workload.model.streams)
    image = workload.reservation.config.image
    table = image.model_dump_json(exclude_unset=True, by_alias=True) if image else None
    return DecodeImage(exchange.spool.path, workload.model.signature, table)


def request_from(exchange: RequestContext, answer: Answer) -> Request:
    assert exchange.spool is not None and not isinstance(answer, Done)
    if not isinstance(answer, Decoded):
        raise BadInput(answer.detail)
    options = exchange.options or answer.options
    places = {name: BufferRef(exchange.spool.path, at) for name, at in answer.offsets.items()}
    return Request(options, {}, places, None, answer.variant, answer.params, exchange.spool)


def image_options(query: str) -> Options:
    pairs = dict(parse_qsl(query, keep_blank_values=True))
    if unknown := pairs.keys() - set(Options.__struct_fields__):
        raise BadInput(f"expected options such as deadline_ms after 'image?'; got {min(unknown)!r}")
    return options_from_text(pairs)
