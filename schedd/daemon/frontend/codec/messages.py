"""What the daemon asks of its helper. Each payload is in a spool, and its result replaces it."""

from collections.abc import Callable
from typing import TypeAlias

import msgspec

from schedd.protocol.messages import Options
from schedd.tensors import Signature

MAX_BYTES = 128 * 1024


class Wake(msgspec.Struct, tag=True):
    """Only starts the helper."""


class DecodeJson(msgspec.Struct, tag=True):
    path: str
    signature: Signature
    streams: bool


class DecodeImage(msgspec.Struct, tag=True):
    path: str
    signature: Signature
    config: str | None  # the workload's image table, as JSON


class EncodeJson(msgspec.Struct, tag=True):
    path: str  # of a reply in the tensors encoding


class Done(msgspec.Struct, tag=True):
    pass


class Decoded(msgspec.Struct, tag=True):
    options: Options
    offsets: dict[str, int]
    variant: int
    params: bytes


class Rejected(msgspec.Struct, tag=True):
    """The payload is at fault."""

    detail: str


class Broken(msgspec.Struct, tag=True):
    detail: str


Task: TypeAlias = Wake | DecodeJson | DecodeImage | EncodeJson
Answer: TypeAlias = Done | Decoded | Rejected | Broken
decode_task: Callable[[bytes], Task] = msgspec.msgpack.Decoder(Task).decode
decode_answer: Callable[[bytes], Answer] = msgspec.msgpack.Decoder(Answer).decode
