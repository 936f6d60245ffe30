"""How a picture becomes one input's tensor, as the `image` table says. With Pillow, on the CPU."""

import itertools
import math
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from schedd.config.image import ImageConfig
from schedd.protocol.image_files import ImageFile
from schedd.protocol.image_frames import RawFrame
from schedd.protocol.image_geometry import Fit, Size, fit
from schedd.protocol.messages import BadInput
from schedd.signature import Signature
from schedd.tensors import Array, TensorSpec

Source: TypeAlias = ImageFile | RawFrame
# With `draft`, a JPEG is decoded at a fraction of its size. The declared filter still gets this
# many pixels for each that it makes, along each side, so that it is what shapes the result.
_FILTER_MARGIN = 2
_FEW_SIZES = 16  # more than this in a row are a range, and are not each tried


class Canvas(NamedTuple):
    """A shape of the workload's input that is one image."""

    spec: TensorSpec
    size: Size
    channels: int
    planar: bool

    @property
    def rows(self) -> int:
        """The axis of its height."""
        return max(0, len(self.spec.shape) - (2 if self.planar else 3))


class Conversion(NamedTuple):
    """Of any picture of one size and depth."""

    canvas: Canvas
    fit: Fit
    mode: str  # Pillow's
    config: ImageConfig

    @property
    def filter(self) -> Image.Resampling:
        # A blend of two depths, or of a depth and the 0 that means none, is a depth that is not
        # there.
        usual = "nearest" if self.mode == "I;16" else "bilinear"
        return Image.Resampling[(self.config.filter or usual).upper()]

    @property
    def placement(self) -> Array:
        return np.array([self.fit.placement], np.float32)

    def tensor(self, file: Source) -> Array:
        canvas, image = self.canvas, np.asarray(self._fitted(file))
        pixels = np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], canvas.channels))
        planes = pixels.transpose(2, 0, 1)[:: -1 if self.config.channels == "bgr" else 1]
        planes = self.values(planes)
        laid_out = planes if canvas.planar else planes.transpose(1, 2, 0)
        return np.ascontiguousarray(laid_out, canvas.spec.dtype).reshape(canvas.spec.shape)

    def values(self, planes: Array) -> Array:
        """What these pixels become. Their channels come first, in the model's order."""
        if not self.config.normalises:
            return planes
        return _normalised(planes, bits_of(self.canvas, self.config), self.config)

    def _fitted(self, file: Source) -> Image.Image:
        _, (left, top, right, bottom), size, target = self.fit
        spare = min((right - left) / size.width, (bottom - top) / size.height) / _FILTER_MARGIN
        smooths = self.filter.name not in ("NEAREST", "BOX")  # those pick whole pixels
        image = file.decode(self.mode, shrink_up_to=spare if smooths and self.config.draft else 1)
        shrunk = file.size.width // image.width
        box = (left / shrunk, top / shrunk, right / shrunk, bottom / shrunk)
        if isinstance(file, RawFrame):  # across first, as the GPU goes and Pillow need not
            across = (left, 0, right, image.height)
            image = image.resize((size.width, image.height), self.filter, across)
            box = (0, top, size.width, bottom)
        if size != image.size or box != (0, 0, *size):
            image = image.resize(size, self.filter, box)
        if size == target:
            return image
        bars = Image.new(self.mode, target, (int(self.config.fill),) * len(image.getbands()))
        bars.paste(image, self.fit.corner)
        return bars


def conversion_of(name: str, file: Source, signature: Signature, config: ImageConfig) -> Conversion:
    """`config` is that input's own table. Raises BadInput."""
    choices = canvases(name, signature, config, file.size)
    canvas = min(choices, key=lambda canvas: _unlikeness(canvas.size, file.size))
    if config.resize is None and canvas.size != file.size:
        raise BadInput(
            f"input {name!r} is {signature.describe(name)}; got an image {file.size.width} wide "
            f"and {file.size.height} high: send that size, or add image.resize to the workload"
        )
    mode = _mode(file, canvas, config)
    return Conversion(canvas, fit(file.size, canvas.size, config), mode, config)


def canvases(
    name: str, signature: Signature, config: ImageConfig, size: Size | None
) -> list[Canvas]:
    """The shapes that a picture of that size might be given."""
    signature, largest = signature.only(name), signature.inputs[name]
    layouts = [config.layout == "nchw"] if config.layout else [True, False]
    readings = [
        found
        for planar in layouts
        if (found := _read_as(_shapes(signature, size, planar=planar), planar=planar))
    ]
    subject = f"input {name!r} is {signature.describe(name)}"
    if not readings:
        layout = config.layout or "nchw or nhwc"
        raise BadInput(f"{subject}, which is not one image of 1 or 3 channels in {layout}")
    if len(readings) > 1 and len(largest.shape) > 2:
        raise BadInput(f'{subject}, which reads two ways: add image.layout = "nchw" or "nhwc"')
    for canvas in {canvas.channels: canvas for canvas in readings[0]}.values():
        if problem := _unsuited(canvas, config):
            raise BadInput(f"{subject}, {problem}")
    return readings[0]


def _shapes(signature: Signature, size: Size | None, *, planar: bool) -> list[TensorSpec]:
    """Of its one input. From a range come the picture's own size, and the nearest that fit."""
    (largest,) = signature.inputs.values()
    rank = len(largest.shape)
    if rank < 2 or largest.is_text:
        return []
    channels, rows = (rank - 3, rank - 2) if planar or rank == 2 else (rank - 1, rank - 3)
    most = largest.shape[rows : rows + 2]
    own = size[::-1] if size else most
    zoom = min(limit / max(side, 1) for limit, side in zip(most, own, strict=True))
    wanted = {rows + axis: {side, round(side * zoom)} for axis, side in enumerate(own)}
    choices = []
    for varying in signature.sizes.values():
        axes = [axis for _, axis in varying.axes]
        if not _FEW_SIZES < len(varying.choices) == varying.most - varying.least + 1:
            choices.append(varying.values)
        elif channels in axes:  # or any picture would read both ways
            return []
        else:
            near = {n for axis in axes for n in wanted.get(axis, {3 if axis == channels else 1})}
            choices.append(tuple({max(min(n, varying.most), varying.least, 1) for n in near}))
    every = map(signature.with_sizes, itertools.product(*choices))
    return [spec for inputs in every for spec in inputs.values()]


def _read_as(shapes: list[TensorSpec], *, planar: bool) -> list[Canvas]:
    found = []
    for spec in shapes:
        match spec.shape:
            case (height, width) if min(height, width) > 1:
                found.append(Canvas(spec, Size(width, height), 1, planar))
            case (*batch, a, b, c) if math.prod(batch) == 1:
                channels, height, width = (a, b, c) if planar else (c, a, b)
                if channels in (1, 3) and height and width:
                    found.append(Canvas(spec, Size(width, height), channels, planar))
    return found


def bits_of(canvas: Canvas, config: ImageConfig) -> int:
    return config.bits or (16 if canvas.spec.dtype == "uint16" else 8)


def _mode(file: Source, canvas: Canvas, config: ImageConfig) -> str:
    """Pillow's. Unless `bits` says so, a 16-bit file never gets values that mean something else."""
    narrow = "RGB" if canvas.channels == 3 else "L"
    if bits_of(canvas, config) == 16:
        return "I;16"
    if file.bits == 8 or config.bits == 8:
        return narrow
    if config.normalises and math.isclose(config.scale or 1 / 255, 1 / 255):
        return "F" if file.is_grey_16 else narrow  # from 0 to 1 is the same at any depth
    holds = file.is_grey_16 and np.can_cast("uint16", canvas.spec.dtype)
    if holds and not config.normalises:
        return "I;16"
    scalable = config.normalises and file.is_grey_16 and canvas.channels == 1
    raise BadInput(
        f"got a 16-bit PNG, and this {canvas.spec.dtype} input is read at 8 bits: send 8 bits, or "
        "add image.bits = 8 to the workload to keep the high 8"
        + (", or image.bits = 16 to scale its whole values" if scalable else "")
    )


def _unsuited(canvas: Canvas, config: ImageConfig) -> str | None:
    dtype, bits = np.dtype(canvas.spec.dtype), bits_of(canvas, config)
    if bits == 16 and canvas.channels != 1:
        return "and only greyscale is read at 16 bits: set image.bits = 8"
    if dtype.kind != "f":
        if config.normalises:
            return "which cannot hold fractions: remove image.scale, mean and std"
        return None if np.can_cast(f"uint{bits}", dtype) else f"which cannot hold {bits}-bit pixels"
    if not config.normalises:
        return (
            'and the range of its values is not declared: add image.scale = "1/255" (0 to 1) or '
            "1 (0 to 255) to the workload, with image.mean and image.std if the model needs them"
        )
    for key, values in (("mean", config.mean), ("std", config.std)):
        if values is not None and len(values) not in (1, canvas.channels):
            return f"so image.{key} cannot have {len(values)} values: give one, or one a channel"
    with np.errstate(all="ignore"):
        extremes = _normalised(np.array([[[0, 2**bits - 1]]]), bits, config).astype(dtype)
    return None if np.isfinite(extremes).all() else "too narrow for this image.scale, mean and std"


def _unlikeness(one: Size, other: Size) -> tuple[float, float]:
    """In proportions first, and then in area."""
    wider, higher = math.log(one.width / other.width), math.log(one.height / other.height)
    return round(abs(wider - higher), 2), abs(wider) + abs(higher)


def _normalised(planes: Array, bits: int, config: ImageConfig) -> Array:
    values = planes.astype(np.float32, order="C") * np.float32(config.scale or 1 / (2**bits - 1))
    mean, std = (
        np.array(v, np.float32)[:, None, None] for v in (config.mean or [0], config.std or [1])
    )
    return np.asarray((values - mean) / std)
