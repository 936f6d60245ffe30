"""`hold` and `release`: an outside program asks for a lease of the device, and ends it."""

import msgspec

from schedd.protocol.messages import Bytes, Options, Request, Timing, parse_json


class _Request(Options, forbid_unknown_fields=True):
    pass


class Grant(msgspec.Struct, frozen=True, tag_field="status", tag="ok"):
    """Less urgent work is paused for `hold_ms` from now, or until the release."""

    hold_ms: float
    timing: Timing


_REQUEST = msgspec.json.Decoder(_Request)


def decode_request(payload: Bytes) -> Request:
    return Request(parse_json(payload or b"{}", _REQUEST, 'nothing, or {"deadline_ms": 10}'))
