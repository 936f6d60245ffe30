"""Pictures, and the files that cameras and editors make of them."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def scene(width, height, seed=0):
    """Smooth enough for JPEG to keep, and different under every flip and turn."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def photograph(width, height):
    """The public-domain portrait that comes with Matplotlib."""
    from matplotlib.cbook import get_sample_data

    return Image.open(get_sample_data("grace_hopper.jpg")).resize((width, height))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(payload):
    return Image.open(io.BytesIO(payload))


def claiming(kind, width, height):
    """A small file whose header gives another size."""
    file = bytearray(saved(scene(16, 16), kind))
    if kind == "PNG":
        struct.pack_into(">II", file, 16, width, height)
        struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    else:
        struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, height, width)
    return bytes(file)


def deep_png(pixels):
    """16 bits, with 1 to 4 samples a pixel. Pillow writes only the first."""
    height, width, samples = pixels.shape
    header = struct.pack(">IIBBxxx", width, height, 16, (0, 4, 2, 6)[samples - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
