"""Tells from its header whether a JPEG is a declared frame, and so is decoded within its job.

This runs on the daemon's loop, so it reads only a bounded number of markers.
"""

import re
import struct
from typing import NamedTuple

import numpy as np

from schedd.protocol.messages import Bytes
from schedd.signature import Picture
from schedd.tensors import JPEG, LENGTH_BYTES, Array, TensorSpec

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _HUFFMAN, _SCAN, _METADATA, _ADOBE = 0xC0, 0xC4, 0xDA, 0xE1, 0xEE
_PLAIN = {0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)} - {_ADOBE}  # that one may change the colours
_MOST_MARKERS = 32
# Those of its components, and their names. Grey has none.
SAMPLINGS = {
    b"\x11\x11\x11": "4:4:4",
    b"\x21\x11\x11": "4:2:2",
    b"\x11": None,
    b"\x22\x11\x11": "4:2:0",
}
# An orientation other than 1: in EXIF of either byte order, or in XMP.
_TURNED = re.compile(
    rb"\x01\x12\0[^\0]\0\0\0\x01(?!\0\x01\0\0)|\x12\x01[^\0]\0\x01\0\0\0(?!\x01\0)"
    rb'|tiff:Orientation(="|>)[^1]'
)
_MOST_METADATA_BYTES = 8 * 1024  # that are searched for it; EXIF has it before any thumbnail


class Header(NamedTuple):
    width: int
    height: int
    sampling: bytes
    scan: int  # where its marker starts
    tables: list[bytes]  # Huffman's, which a UVC camera leaves out


def read_header(file: Bytes | memoryview) -> Header | None:
    """None unless it is an upright baseline JPEG of one scan, in grey or in YCbCr."""
    at, frame, components, tables = len(_START), None, 0, []
    for _ in range(_MOST_MARKERS if file[:2] == _START else 0):
        if at + 4 > len(file) or file[at] != 0xFF:
            return None
        kind, length = struct.unpack_from(">BH", file, at + 1)
        body = bytes(file[at + 4 : at + 2 + min(length, _MOST_METADATA_BYTES)])
        if kind == _SCAN:
            return Header(*frame, at, tables) if frame and body[:1] == bytes([components]) else None
        if kind == _HUFFMAN:
            tables.append(bytes(file[at : at + 2 + length]))
        elif kind == _BASELINE and not frame and body[7::3] in SAMPLINGS:
            bits, height, width, components = struct.unpack_from(">BHHB", body)
            if bits != 8 or body[6::3] == b"RGB":
                return None
            frame = width, height, body[7::3]
        elif kind not in _PLAIN or (kind == _METADATA and _TURNED.search(body)):
            return None
        at += 2 + length
    return None


def frame_of(file: Bytes, picture: Picture) -> TensorSpec | None:
    """The declared frame that this file is, if it has its end."""
    for spec in picture.frames:
        frame = spec.frame
        if (
            frame
            and frame.format == JPEG
            and len(file) <= frame.max_bytes
            and (header := read_header(file))
            and header[:2] == (frame.width, frame.height)
            and file.rfind(_END) > header.scan
        ):
            return spec
    return None


def store(file: Bytes, room: int = 0) -> Array:
    """Its length and then its bytes, with zeros after them up to `room`."""
    nbytes = LENGTH_BYTES + len(file)
    array = np.zeros(room, np.uint8) if room else np.empty(nbytes, np.uint8)
    store_in(array, file)
    return array


def store_in(room: Array, file: Bytes) -> None:
    room.data[:LENGTH_BYTES] = len(file).to_bytes(LENGTH_BYTES, "little")
    room.data[LENGTH_BYTES : LENGTH_BYTES + len(file)] = file


def stored_in(array: Array) -> Array:
    length = int.from_bytes(array[:LENGTH_BYTES].tobytes(), "little")
    return array[LENGTH_BYTES : LENGTH_BYTES + length]
