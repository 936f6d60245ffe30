"""`tensors`: a safetensors file, with options and timing in its metadata.

The library copies each tensor two or three times, and cannot check a file by its header alone.
The format has only numbers, so text and files are tensors of bytes that the metadata names.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from schedd.protocol.inputs import (
    INLINE_TEXT_BYTES,
    Inputs,
    NeedsCodec,
    ReadFiles,
    about_input,
    complete,
)
from schedd.protocol.messages import (
    BadInput,
    BufferRef,
    Bytes,
    Options,
    Request,
    Success,
    Timing,
    encode_params,
    options_as_text,
    options_from_text,
    parse_json,
)
from schedd.signature import Signature
from schedd.tensors import DTYPES, Array, TensorSpec, store_text, utf8_of
from schedd.transport.spool import Spool

MAX_HEADER_BYTES = 64 * 1024
_METADATA = "__metadata__"
_MOST_HELD = 16  # times an output's own size
_BETWEEN_TEXTS = b"\xff"  # no UTF-8 has this byte
_CODES = {
    np.dtype(name): "BOOL" if name == "bool" else f"{name[0].upper()}{np.dtype(name).itemsize * 8}"
    for name in DTYPES
}
_DTYPES = {code: dtype.name for dtype, code in _CODES.items()}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_HEADER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(_Entry)
_STRINGS = msgspec.json.Decoder(dict[str, str] | None)
_PARAMS = msgspec.json.Decoder(dict[str, Any])
_TEXTS = msgspec.json.Decoder(dict[str, tuple[Annotated[int, msgspec.Meta(ge=0)], ...]])
_FILES = msgspec.json.Decoder(list[str])
_TIMING = msgspec.json.Decoder(Timing)


def encode_request(inputs: Inputs, options: Options, params: Mapping[str, Any] = {}) -> bytes:
    metadata = options_as_text(options)
    if params:
        metadata["params"] = msgspec.json.encode(params).decode()
    return b"".join(_pieces(inputs, metadata))


def decode_request(
    payload: Bytes | Spool,
    signature: Signature,
    *,
    streams: bool = False,
    read_files: ReadFiles | None = None,
) -> Request:
    """The tensors stay where they are, in memory or in the spool."""
    size = len(payload)
    head = payload.read(8 + MAX_HEADER_BYTES) if isinstance(payload, Spool) else payload
    entries, metadata, start = _read_header(head, size)
    specs = {name: _spec(entry) for name, entry in entries.items()}
    texts: dict[str, Array] = {}
    files: dict[str, Bytes] = {}
    if "texts" in metadata or "files" in metadata:
        texts, files = _texts_and_files(payload, start, entries, metadata, bool(read_files))
    tensors = specs
    if texts or files:
        tensors = {n: spec for n, spec in specs.items() if n not in texts and n not in files}
    variant, made = complete(signature, tensors, texts, files, read_files)
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets != (end, end := end + specs[name].nbytes):
            raise BadInput(f"expected a safetensors file; got wrong data_offsets for {name!r}")
    if start + end != size:
        raise BadInput(f"expected a safetensors file of {start + end} bytes; got {size}")

    given = metadata.get("params")
    params = parse_json(given.encode(), _PARAMS, "params as a JSON object") if given else {}
    options, encoded = options_from_text(metadata), encode_params(params, streams=streams)
    offsets = {name: start + entries[name].data_offsets[0] for name in tensors}
    if isinstance(payload, Spool):
        refs = {name: BufferRef(payload.path, offset) for name, offset in offsets.items()}
        return Request(options, made, refs, None, variant, encoded, payload)
    for name, offset in offsets.items():
        made[name] = specs[name].view(memoryview(payload), offset)
    return Request(options, made, {}, None, variant, encoded)


def _texts_and_files(
    payload: Bytes | Spool,
    start: int,
    entries: Mapping[str, _Entry],
    metadata: Mapping[str, str],
    unhurried: bool,
) -> tuple[dict[str, Array], dict[str, Bytes]]:
    shapes = parse_json(
        metadata.get("texts", "{}").encode(), _TEXTS, 'texts such as {"prompt": []}'
    )
    files = parse_json(metadata.get("files", "[]").encode(), _FILES, 'files such as ["wrist"]')
    spans = {}
    for name in (*shapes, *files):
        entry = entries.get(name)
        if not entry or name in spans or entry.dtype != "U8" or len(entry.shape) != 1:
            raise BadInput(f"expected {name!r} once in texts or files, and as U8 of one dimension")
        first, last = (start + offset for offset in entry.data_offsets)
        if not start <= first <= last <= len(payload):
            raise BadInput(f"expected a safetensors file; got wrong data_offsets for {name!r}")
        spans[name] = range(first, last)
    work = sum(len(spans[name]) + 64 * math.prod(shape) for name, shape in shapes.items())
    if not unhurried and ((files and isinstance(payload, Spool)) or work > INLINE_TEXT_BYTES):
        raise NeedsCodec

    def read(name: str) -> Bytes:
        span = spans[name]
        if isinstance(payload, Spool):
            return payload.read(len(span), span.start)
        return payload[span.start : span.stop]

    texts = {}
    for name, shape in shapes.items():
        with about_input(name):
            decoded = [each.decode() for each in _split(bytes(read(name)), shape)]
            texts[name] = np.array(decoded, object).reshape(shape)
    return texts, {name: read(name) for name in files}


def _split(data: bytes, shape: tuple[int, ...]) -> list[bytes]:
    count, expected = data.count(_BETWEEN_TEXTS) + 1, math.prod(shape)
    if (count != expected) if expected else data:
        raise BadInput(f"expected {expected} texts in UTF-8, with 0xFF between; got {count}")
    return data.split(_BETWEEN_TEXTS)[:expected]


def encode_reply(success: Success) -> bytes:
    return b"".join(_reply_pieces(success))


def spool_reply(success: Success) -> Spool:
    spool = Spool()
    for piece in _reply_pieces(success):
        spool.append(piece)
    return spool


def _reply_pieces(success: Success) -> list[bytes | memoryview]:
    metadata = {
        "status": "ok",
        "outputs": msgspec.json.encode(list(success.outputs)).decode(),  # the format has no order
        "timing": msgspec.json.encode(success.timing).decode(),
    }
    return _pieces(success.outputs, metadata)


def decode_reply(payload: Bytes) -> Success:
    """Takes over a `bytearray`: copying a large output costs more than receiving it did."""
    entries, metadata, start = _read_header(payload, len(payload))
    outputs = {}
    for name in msgspec.json.decode(metadata["outputs"]):
        array = _spec(entries[name]).view(
            memoryview(payload), start + entries[name].data_offsets[0]
        )
        # A small output that the caller keeps must not keep all the rest.
        stays = isinstance(payload, bytearray) and array.nbytes * _MOST_HELD >= len(payload)
        outputs[name] = array if stays else array.copy()
    if "texts" in metadata:
        for name, shape in _TEXTS.decode(metadata["texts"]).items():
            outputs[name] = store_text(_split(outputs[name].tobytes(), shape), shape)
    return Success(outputs, _TIMING.decode(metadata["timing"]))


def _spec(entry: _Entry) -> TensorSpec:
    return TensorSpec(_DTYPES.get(entry.dtype) or entry.dtype.upper(), entry.shape)


def _pieces(inputs: Inputs, metadata: dict[str, str]) -> list[bytes | memoryview]:
    arrays, texts, files = {}, {}, []
    for name, value in inputs.items():
        if isinstance(value, bytes):
            files.append(name)
        elif value.dtype.kind == "S":
            texts[name] = value.shape
            value = _BETWEEN_TEXTS.join(utf8_of(value))
        arrays[name] = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    if texts:
        metadata["texts"] = msgspec.json.encode(texts).decode()
    if files:
        metadata["files"] = msgspec.json.encode(files).decode()
    header: dict[str, object] = {_METADATA: metadata}
    data, end = [], 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):  # to align them
        span = (end, end := end + array.nbytes)
        header[name] = _Entry(_CODES[array.dtype], array.shape, span)
        data.append(np.asarray(array, order="C").data)
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *data]


def _read_header(head: Bytes, size: int) -> tuple[dict[str, _Entry], dict[str, str], int]:
    """The tensors, the metadata, and where the data starts in a file of that size."""
    length = int.from_bytes(head[:8], "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise BadInput(
            f"expected a safetensors file with a header of at most {MAX_HEADER_BYTES} bytes; "
            f"got {size} bytes that start {bytes(head[:16])!r}"
        )
    expected = "a safetensors header"
    raw = parse_json(head[8 : 8 + length], _HEADER, expected)
    try:
        metadata = _STRINGS.decode(raw.pop(_METADATA, b"null")) or {}
        return {name: _ENTRY.decode(entry) for name, entry in raw.items()}, metadata, 8 + length
    except (ValueError, msgspec.DecodeError) as error:
        raise BadInput(f"expected {expected}; got: {error}") from None
