"""Raw frames as cameras lay them out, read on the CPU. This is the reference for the GPU."""

import functools
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from schedd.protocol import image_jpeg
from schedd.protocol.image_files import ImageFile
from schedd.protocol.image_geometry import Size
from schedd.tensors import JPEG, Array, Frame

# Weights are multiples of its inverse, so that Pillow's floats and a kernel's integers agree.
COLOUR_ONE = 4096
_RED_AND_BLUE = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}  # their shares of the luma
_NOISE = 16  # levels


class Samples(NamedTuple):
    """One channel's. That of pixel x, y is `start + y // down * stride + x // across * step`."""

    start: int
    step: int
    across: int = 1
    down: int = 1


def channels_of(frame: Frame) -> list[Samples]:
    """Red, green and blue; or Y, U and V; or the only one. In bytes."""
    match frame.format:
        case "nv12":
            chroma = frame.height * frame.stride
            return [Samples(0, 1), Samples(chroma, 2, 2, 2), Samples(chroma + 1, 2, 2, 2)]
        case "yuyv" | "uyvy":
            y, u, v = map(frame.format.index, "yuv")
            return [Samples(y, 2), Samples(u, 4, 2), Samples(v, 4, 2)]
        case "grey":
            return [Samples(0, 1)]
        case "depth16":
            return [Samples(0, 2)]
    order = "rgb" if frame.format == JPEG else frame.format
    return [Samples(order.index(colour), len(order)) for colour in "rgb"]


def to_rgb(frame: Frame) -> Array | None:
    """For YUV: each colour's weights of Y, U and V and its offset, times `COLOUR_ONE`."""
    if frame.matrix is None:
        return None
    red, blue = _RED_AND_BLUE[frame.matrix]
    luma = np.array([red, 1 - red - blue, blue])
    chroma = (np.eye(3)[[2, 0]] - luma) / (2 - 2 * np.array([[blue], [red]]))
    black, spans = (0, 255) if frame.full_range else (16, np.array([219, 224, 224]))
    weights = np.round(np.linalg.inv([luma, *chroma]) * 255 / spans * COLOUR_ONE).astype(int)
    return np.column_stack([weights, -weights @ [black, 128, 128]])


class RawFrame:
    """It is read as an `ImageFile` is."""

    def __init__(self, frame: Frame, data: Array) -> None:
        self._frame, self._data = frame, np.ascontiguousarray(data)
        self.size = Size(frame.width, frame.height)
        self.is_grey_16 = frame.format == "depth16"
        self.bits = 16 if self.is_grey_16 else 8

    def decode(self, mode: str, *, shrink_up_to: float = 1) -> Image.Image:
        """Pixels that share their colour each get the same."""
        bands = [
            Image.fromarray(_view(self._frame, self._data, each)).resize(
                self.size, Image.Resampling.NEAREST
            )
            for each in channels_of(self._frame)
        ]
        image = Image.merge("RGB", bands) if len(bands) == 3 else bands[0]
        if (weights := to_rgb(self._frame)) is not None:
            image = image.convert("RGB", tuple((weights / COLOUR_ONE).ravel()))
        return image if image.mode == mode else image.convert(mode)


def filmed(frame: Frame, file: bytes | None = None, seed: int = 0) -> Array:
    """The frame that a camera would give of that JPEG or PNG, or of a made-up scene."""
    spec, size = frame.spec, (frame.width, frame.height)
    channels, data = channels_of(frame), np.zeros(spec.shape, spec.dtype)
    mode = "I;16" if frame.format == "depth16" else "RGB" if len(channels) == 3 else "L"
    rng = np.random.default_rng(seed)
    made_up = Image.fromarray(rng.integers(0, 256, (9, 16, 3), np.uint8))
    image = (ImageFile(file).decode(mode) if file else made_up.convert(mode)).resize(size)
    if frame.format == JPEG:
        return image_jpeg.store(_longest_jpeg(image, frame.max_bytes, rng), spec.nbytes)
    if (weights := to_rgb(frame)) is not None:
        inverse = np.linalg.inv([*weights / COLOUR_ONE, [0, 0, 0, 1]])
        image = image.convert("RGB", tuple(inverse[:3].ravel()))
    pixels = np.atleast_3d(np.asarray(image))
    for index, each in enumerate(channels):
        _view(frame, data, each)[...] = pixels[:: each.down, :: each.across, index]
    return data


def _longest_jpeg(picture: Image.Image, max_bytes: int, rng: np.random.Generator) -> bytes:
    """Decoding takes time by length, so a trial's file is nearly as long as any job's."""
    pixels = np.asarray(picture)
    noise = rng.integers(0, _NOISE, pixels.shape, np.uint8)
    noisy = Image.fromarray(np.minimum(pixels, 255 - _NOISE) + noise)

    @functools.cache
    def saved(quality: int) -> bytes:
        noisy.save(file := io.BytesIO(), "JPEG", quality=quality)
        return file.getvalue()

    least, most = 1, 100
    while least < most:
        middle = (least + most + 1) // 2
        fits = len(saved(middle)) <= max_bytes
        least, most = (middle, most) if fits else (least, middle - 1)
    return saved(least)


def _view(frame: Frame, data: Array, samples: Samples) -> Array:
    shape = frame.height // samples.down, frame.width // samples.across
    return np.ndarray(shape, data.dtype, data, samples.start, (frame.stride, samples.step))
