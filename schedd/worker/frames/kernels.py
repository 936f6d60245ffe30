"""The source and the tables of the two kernels that convert one kind of frame. Needs no GPU."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from schedd.protocol import image_frames
from schedd.protocol.image_conversion import Conversion
from schedd.tensors import Array, Frame

_WEIGHT_ONE = 1 << 22  # as in Pillow
_IMPULSES = 256  # that are resized at once
_UNSIGNED = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


class Kernels(NamedTuple):
    source: str
    across: Array  # the taps
    down: Array
    values: Array  # of each level, by channel
    planes_bytes: int  # between the two kernels
    threads: tuple[int, int]


def kernels_for(frame: Frame, conversion: Conversion) -> Kernels:
    canvas, fit, _, config = conversion
    left, top, right, bottom = fit.window
    across = _taps(frame.width, left, right, fit.size.width, conversion)
    down = _taps(frame.height, top, bottom, fit.size.height, conversion)
    first_row = int(down[0].min())
    rows = int(down[0].max()) + len(down) - 1 - first_row

    level_bytes = np.dtype(frame.spec.dtype).itemsize
    levels = np.arange(256**level_bytes)
    values = conversion.values(np.tile(levels, (canvas.channels, 1, 1))).astype(canvas.spec.dtype)
    samples, to_rgb = image_frames.channels_of(frame), image_frames.to_rgb(frame)
    planes = min(len(samples), canvas.channels)
    constants = {
        "Level": _UNSIGNED[level_bytes],
        "Sum": "int" if level_bytes == 1 else "long long",
        "Value": _UNSIGNED[values.itemsize],  # it is only copied
        "BRIGHTEST": levels[-1],
        "STRIDE": frame.stride,
        "COLOURS": len(samples),
        "SAMPLES": _braced(np.array(samples)),
        "IS_YUV": int(to_rgb is not None),
        "TO_RGB": "{}" if to_rgb is None else _braced(to_rgb),
        "COLOUR_ONE": image_frames.COLOUR_ONE,
        "WEIGHT_ONE": _WEIGHT_ONE,
        "PLANES": planes,
        "FIRST_ROW": first_row,
        "ROWS": rows,
        "TAPS_ACROSS": len(across) - 1,
        "TAPS_DOWN": len(down) - 1,
        "WIDTH": fit.size.width,
        "HEIGHT": fit.size.height,
        "LEFT": fit.corner[0],
        "TOP": fit.corner[1],
        "TENSOR_WIDTH": canvas.size.width,
        "TENSOR_HEIGHT": canvas.size.height,
        "CHANNELS": canvas.channels,
        "FILL": int(config.fill),
        "IS_BGR": int(config.channels == "bgr"),
        "IS_PLANAR": int(canvas.planar),
    }
    source = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    source += Path(__file__).with_name("convert.cu").read_text(encoding="utf-8")
    threads = rows * fit.size.width, canvas.size.width * canvas.size.height
    return Kernels(source, across, down, values, threads[0] * planes * level_bytes, threads)


def _taps(side: int, start: float, end: float, count: int, conversion: Conversion) -> Array:
    """Pillow's own weights along one side, which show in what it makes of single bright pixels."""
    if conversion.filter == Image.Resampling.NEAREST:  # its rounding goes by the mode
        ramp = np.arange(side, dtype=np.uint16 if conversion.mode == "I;16" else np.int32)
        picked = _resized(ramp[None], start, end, count, conversion)[0]
        return np.array([picked, np.full(count, _WEIGHT_ONE)], np.int32)
    impulses = (
        np.eye(min(_IMPULSES, side - at), side, at, np.int32) * _WEIGHT_ONE
        for at in range(0, side, _IMPULSES)
    )
    weights = np.concatenate([_resized(each, start, end, count, conversion) for each in impulses])
    first, beyond = (weights != 0).argmax(0), side - (weights[::-1] != 0).argmax(0)
    taps = (beyond - first).max()
    first = np.minimum(first, side - taps)
    used = np.take_along_axis(weights, first + np.arange(taps)[:, None], 0)
    return np.vstack([first, used]).astype(np.int32, order="C")


def _resized(rows: Array, start: float, end: float, count: int, conversion: Conversion) -> Array:
    size, box = (count, len(rows)), (start, 0, end, len(rows))
    return np.asarray(Image.fromarray(rows).resize(size, conversion.filter, box))


def _braced(table: Array) -> str:
    return str(table.tolist()).replace("[", "{").replace("]", "}")
