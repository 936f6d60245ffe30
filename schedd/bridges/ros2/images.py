"""The pixels of `sensor_msgs/Image` and `CompressedImage`, in both directions."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from schedd.bridges.ros2.config import Channels
from schedd.bridges.ros2.values import Misfit, cast, fitted
from schedd.signature import Signature
from schedd.tensors import PIXEL_BYTES, Array, TensorSpec, at_rank

Allocate: TypeAlias = Callable[[TensorSpec], Array]
_DEPTHS = {
    **{"8U": "uint8", "8S": "int8", "16U": "uint16", "16S": "int16"},
    **{"32S": "int32", "32F": "float32", "64F": "float64"},
}
_CODES = {dtype: code for code, dtype in _DEPTHS.items()}
_NAMED = re.compile(r"(mono|rgba?|bgra?)(8|16)")
_NUMBERED = re.compile(rf"({'|'.join(_DEPTHS)})C([1-9][0-9]{{0,2}})?")
_DEPTH_HEADER_BYTES = 12  # compressed_depth_image_transport puts them before the PNG
_FORMATS = {  # of a workload's frames, by their encodings
    **{"rgb8": "rgb", "bgr8": "bgr", "rgba8": "rgba", "bgra8": "bgra", "nv12": "nv12"},
    **{"mono8": "grey", "8UC1": "grey", "mono16": "depth16", "16UC1": "depth16"},
    **{"yuyv": "yuyv", "yuv422_yuy2": "yuyv", "uyvy": "uyvy", "yuv422": "uyvy"},
}


def read_frame(message: Any, frames: Sequence[TensorSpec], allocate: Allocate) -> Array | None:
    """The pixels as they came, if the workload declares such a frame and so converts it itself."""
    kind = _FORMATS.get(message.encoding), message.width, message.height
    declared = (
        s for s in frames if s.frame and (s.frame.format, s.frame.width, s.frame.height) == kind
    )
    if (spec := next(declared, None)) is None:
        return None
    rows, row_bytes = spec.shape[0], message.width * PIXEL_BYTES[_FORMATS[message.encoding]]
    _check_size(message, rows, row_bytes)
    frame = allocate(spec)
    if frame.nbytes == len(message.data):
        _copy(message, frame)
    else:  # its rows are padded otherwise
        given = np.frombuffer(message.data, np.uint8).reshape(rows, -1)
        frame.reshape(rows, -1).view(np.uint8)[:, :row_bytes] = given[:, :row_bytes]
    return frame.byteswap(inplace=True) if message.is_bigendian and frame.itemsize > 1 else frame


def read_image(
    message: Any, order: Channels, name: str, signature: Signature, allocate: Allocate
) -> Array:
    """Strides, byte order, colour order and layout are all dealt with in the one copy."""
    pixels, colours = _pixels(message)
    height, width, count = pixels.shape
    spec = signature.inputs[name]
    readings = (
        (shape, planar, picks)
        for picks in _channel_choices(colours, count, order)
        for planar, layout in _layouts(height, width, len(picks))
        if (shape := fitted(layout, name, signature))
    )
    if not (reading := next(readings, None)) or pixels.dtype.newbyteorder("=") != spec.dtype:
        raise Misfit(
            f"expected {signature.describe(name)}; got a {message.encoding} frame {width} wide and "
            f"{height} high: {_advice(message)}"
        )
    shape, planar, picks = reading
    tensor = allocate(TensorSpec(spec.dtype, shape))
    if planar:
        target = tensor.reshape(len(picks), height, width).transpose(1, 2, 0)
    else:
        target = tensor.reshape(height, width, len(picks))
    if planar or picks != list(range(count)):
        for channel, pick in enumerate(picks):  # NumPy is slow over a short last axis
            target[..., channel] = pixels[..., pick]
    elif pixels.flags.c_contiguous and pixels.dtype == tensor.dtype:
        _copy(message, tensor)
    else:
        target[...] = pixels
    return tensor


def read_compressed(message: Any) -> memoryview:
    """The JPEG or PNG file, which the daemon decodes."""
    content = memoryview(message.data)
    if "compressedDepth" not in message.format:
        return content
    if not message.format.startswith(("16UC1", "mono16")) or "rvl" in message.format:
        raise Misfit(f"expected compressed depth as a 16UC1 PNG; got {message.format!r:.80}")
    return content[_DEPTH_HEADER_BYTES:]


def to_pixels(values: Array, order: Channels) -> tuple[Array, str]:
    """Rows, columns and channels, with their encoding. A vector is one row."""
    if values.dtype.name not in _CODES:
        nearest = {"b": "uint8", "f": "float32"}.get(values.dtype.kind, "int32")
        values = cast(values, nearest)
    shape = at_rank(values.shape, 2)
    if len(shape) > 3:
        raise Misfit(f"expected one image; got {TensorSpec.of(values)}: use a multi-array")
    pixels = np.atleast_3d(values.reshape(shape))
    if len(shape) == 3 and shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    count = pixels.shape[2]
    named = {1: "mono8", 3: f"{order}8", 4: f"{order}a8"} if values.dtype == np.uint8 else {}
    return pixels, named.get(count) or f"{_CODES[values.dtype.name]}C{count}"


def _copy(message: Any, tensor: Array) -> None:
    """NumPy would let go of the GIL, and then wait for the executor to give it back."""
    tensor.data.cast("B")[:] = message.data


def _check_size(message: Any, rows: int, row_bytes: int) -> None:
    step, size = message.step, len(message.data)
    if step < row_bytes or size != rows * step or not rows * row_bytes:
        raise Misfit(
            f"the frame contradicts itself: it is {message.encoding}, {message.width} wide and "
            f"{message.height} high, with a step of {step} and {size} bytes of data"
        )


def _advice(message: Any) -> str:
    if not (kind := _FORMATS.get(message.encoding)):
        return "have the camera's driver or image_proc convert it"
    frame = f'{{ format = "{kind}", width = {message.width}, height = {message.height} }}'
    return f"to have it resized and scaled, add {frame} to the workload's image.frames"


def _pixels(message: Any) -> tuple[Array, str]:
    """A view of the message's data, and the letters of its channels if they have any."""
    if named := _NAMED.fullmatch(message.encoding):
        colours, kind = named[1].replace("mono", "y"), f"uint{named[2]}"
        count = len(colours)
    elif numbered := _NUMBERED.fullmatch(message.encoding):
        colours, kind, count = "", _DEPTHS[numbered[1]], int(numbered[2] or 1)
    else:
        raise Misfit(
            f"expected a mono, RGB or BGR encoding, or one such as 16UC1; got "
            f"{message.encoding!r:.80}: {_advice(message)}"
        )
    dtype = np.dtype(kind).newbyteorder(">" if message.is_bigendian else "<")
    height, width, pixel = message.height, message.width, count * dtype.itemsize
    _check_size(message, height, width * pixel)
    strides = (message.step, pixel, dtype.itemsize)
    return np.ndarray((height, width, count), dtype, message.data, 0, strides), colours


def _channel_choices(colours: str, count: int, order: Channels) -> list[list[int]]:
    """Which of the frame's channels an input might take, the most faithful choice first."""
    if colours == "y":
        return [[0], [0, 0, 0]]
    if not colours:
        return [list(range(count))]
    picks = [colours.index(letter) for letter in order]
    return [[*picks, 3], picks] if count == 4 else [picks]


def _layouts(height: int, width: int, count: int) -> list[tuple[bool, tuple[int, ...]]]:
    """Each shape that holds such a frame, with whether its channels come first."""
    return [(False, (height, width, count)), (True, (count, height, width))]
