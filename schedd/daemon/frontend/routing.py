"""The one place where a topic becomes a typed request, and where its replies get their topics."""

from collections.abc import Callable
from urllib.parse import parse_qsl

from schedd.daemon.frontend.context import Header, Origin, RequestContext
from schedd.daemon.frontend.handler import RequestHandler
from schedd.protocol import topics
from schedd.protocol.doorbell import RING, Ring
from schedd.protocol.messages import BadInput, Failure, Options, Reason, options_from_text
from schedd.transport.frames import Payload


def route(
    handler: RequestHandler,
    origin: Origin,
    topic: str,
    size: int,
    publish: Callable[[str, Payload], None],
    refusal: Failure | None = None,
) -> RequestContext | None:
    """None if the payload is not wanted."""
    if (parsed := topics.parse(topic)) is None:
        handler.ignore("bad_topic")
        return None
    node, (job, encoding) = topics.node_of(topic), parsed
    if encoding in ("cancel", "release"):
        handler.cancel_named(job, origin, holds_only=encoding == "release")
        return None

    def reply(encoding: str, payload: Payload) -> None:
        publish(topics.result_topic(node, job, encoding), payload)

    header = Header(node, job, encoding, size, reply, topic)
    try:
        if encoding.startswith("image?"):
            header.encoding, query = encoding.split("?", 1)
            header.options, header.other_inputs = _image_query(query)
        elif RING in encoding:
            header.encoding, ring = encoding.split(RING, 1)
            header.ring = Ring.parse(ring)
    except BadInput as error:
        refusal = Failure("refused", Reason.BAD_INPUT, str(error))
    return handler.begin(header, origin, refusal)


def _image_query(query: str) -> tuple[Options, str]:
    try:
        pairs = dict(parse_qsl(query, keep_blank_values=True, errors="strict"))
    except UnicodeDecodeError as error:
        raise BadInput(f"expected percent-encoded UTF-8 after 'image?'; got: {error}") from None
    inputs = pairs.pop("inputs", "{}")
    if unknown := pairs.keys() - set(Options.__struct_fields__):
        raise BadInput(f"expected options such as deadline_ms after 'image?'; got {min(unknown)!r}")
    return options_from_text(pairs), inputs
