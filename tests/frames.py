"""Frames of every format, the tables that take them, and what the CPU makes of them."""

import itertools

import numpy as np

from schedd.config.image import FrameConfig, ImageConfig
from schedd.protocol import image_jpeg
from schedd.protocol.image_conversion import conversion_of
from schedd.protocol.image_frames import RawFrame
from schedd.signature import Signature
from schedd.tensors import TensorSpec

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def declared(kind, width=64, height=36, **keys):
    return {"format": kind, "width": width, "height": height, **keys}


def frame(*arguments, **keys):
    return FrameConfig(**declared(*arguments, **keys)).frame


def noise(of, seed=0):
    """Padding and all, so that a byte read from the wrong place shows."""
    spec = of.spec
    most = np.iinfo(spec.dtype).max
    return np.random.default_rng(seed).integers(0, most, spec.shape, spec.dtype, endpoint=True)


def conversion(of, dtype, shape, table):
    signature = Signature({"x": TensorSpec(dtype, tuple(shape))})
    return conversion_of("x", RawFrame(of, noise(of)), signature, ImageConfig(**table))


def reference(of, data, dtype, shape, table):
    return conversion(of, dtype, shape, table).tensor(RawFrame(of, data))


def _cases():
    """Each format meets several fits, filters, layouts and types."""
    frames = [
        *(frame(kind) for kind in ("rgb", "bgra", "grey", "uyvy")),
        frame("bgr", 37, 53, stride=128),
        frame("rgba", 9, 7),
        frame("nv12", stride=80),
        frame("nv12", 20, 300, matrix="bt709", full_range=True),
        frame("yuyv", 300, 22, stride=640, matrix="bt709"),
    ]
    tensors = [
        ("float32", (1, 3, 16, 24), IMAGENET),
        ("uint8", (20, 14, 3), {"channels": "bgr"}),
        ("float16", (1, 1, 12, 12), {"scale": 1, "mean": 128}),
        ("int64", (3, 70, 70), {}),
    ]
    fits = [
        {"resize": "stretch"},
        {"resize": "crop", "crop_fraction": 0.875, "filter": "bicubic"},
        {"resize": "letterbox", "fill": 114, "filter": "lanczos"},
        {"resize": "crop", "filter": "nearest"},
        {"resize": "letterbox", "filter": "box"},
    ]
    mixed = zip(frames * 3, itertools.cycle(tensors), itertools.cycle(fits))
    yield from ((of, dtype, shape, table | fit) for of, (dtype, shape, table), fit in mixed)
    yield frame("bgr"), "float64", (36, 64, 3), {"scale": "1/255"}
    yield frame("depth16", stride=130), "uint16", (15, 15), {"resize": "letterbox"}
    yield frame("depth16"), "float32", (1, 1, 10, 25), {"resize": "crop", "bits": 16, "scale": 1e-3}
    yield frame("depth16"), "uint16", (20, 20), {"resize": "stretch", "filter": "bilinear"}


CASES = list(_cases())


def assert_as_the_reference(got, of, data, dtype, shape, table):
    """Bit for bit, unless it blends 16-bit values."""
    expected = reference(of, data, dtype, shape, table)
    blends_depths = of.format == "depth16" and "filter" in table
    gap = np.abs(got.astype(float) - expected).max()
    assert gap <= blends_depths, (of, dtype, shape, table)


def without_tables(jpeg):
    """As a UVC camera sends it."""
    for table in image_jpeg.read_header(jpeg).tables:
        jpeg = jpeg.replace(table, b"")
    return jpeg
