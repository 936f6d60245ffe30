"""A workload's `image` table: how a JPEG, a PNG or a raw frame becomes an input tensor."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from schedd.config.fields import Amount, Count, Section
from schedd.tensors import JPEG, PIXEL_BYTES, Frame

MAX_PIXELS = 2**25  # 8K is just under
MAX_SIDE = 2**14
_YUV = ("nv12", "yuyv", "uyvy")
_LEAST_JPEG_BYTES = 64 * 1024  # by default, which leaves a small picture room for its metadata


def _divided(value: object) -> object:
    """TOML has no division, and 1/255 has no short decimal."""
    if not isinstance(value, str):
        return value
    if not (ratio := re.fullmatch(r"1 ?/ ?([1-9][0-9]*(\.[0-9]+)?)", value)):
        raise ValueError(f'{value!r} is not a scale: write a number, or a ratio such as "1/255"')
    return 1 / float(ratio[1])


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


_Mean = Annotated[float, Field(ge=-1e9, le=1e9, allow_inf_nan=False)]
Scale = Annotated[Amount, BeforeValidator(_divided, json_schema_input_type=float | str)]
_PER_CHANNEL = BeforeValidator(_listed, json_schema_input_type=float | list[float])
Means = Annotated[list[_Mean], _PER_CHANNEL]
Stds = Annotated[list[Amount], _PER_CHANNEL]
_ONLY_WITH = {"crop_fraction": "crop", "fill": "letterbox"}


class FrameConfig(Section):
    format: Literal[
        "rgb", "bgr", "rgba", "bgra", "grey", "nv12", "yuyv", "uyvy", "depth16", "jpeg"
    ]  # fmt: skip
    width: Annotated[Count, Field(le=MAX_SIDE)]
    height: Annotated[Count, Field(le=MAX_SIDE)]
    stride: Annotated[Count, Field(le=8 * MAX_SIDE)] | None = None
    matrix: Literal["bt601", "bt709"] = "bt601"
    full_range: bool = False
    max_bytes: Annotated[Count, Field(le=2**26)] | None = None

    @property
    def frame(self) -> Frame:
        size = self.width, self.height
        if self.format == JPEG:
            usual = max(self.width * self.height // 2, _LEAST_JPEG_BYTES)
            return Frame(JPEG, *size, max_bytes=self.max_bytes or usual)
        stride = self.stride or self.width * PIXEL_BYTES[self.format]
        matrix = self.matrix if self.format in _YUV else None
        return Frame(self.format, *size, stride, matrix, self.full_range)

    @model_validator(mode="after")
    def _is_a_frame(self) -> Self:
        suits = {"stride": PIXEL_BYTES, "matrix": _YUV, "full_range": _YUV, "max_bytes": [JPEG]}
        for key in sorted(self.model_fields_set & suits.keys()):
            if self.format not in suits[key]:
                raise ValueError(f"{key} is not for {self.format}: remove it")
        if self.width * self.height > MAX_PIXELS:
            raise ValueError(f"a frame has at most {MAX_PIXELS} pixels: lower width or height")
        for side in ("width", "height")[: (self.format in _YUV) + (self.format == "nv12")]:
            if getattr(self, side) % 2:
                raise ValueError(f"the {side} of {self.format} is always even: correct it")
        row = self.width * PIXEL_BYTES.get(self.format, 0)
        if self.stride and (self.stride < row or (self.format == "depth16" and self.stride % 2)):
            raise ValueError(
                f"stride is in bytes, and a row of {self.width} {self.format} pixels takes {row}: "
                f"give {'an even number of ' * (self.format == 'depth16')}at least that"
            )
        if self.max_bytes and self.max_bytes < (least := self.width * self.height // 25 + 1024):
            raise ValueError(f"max_bytes is too few for such a JPEG: give at least {least}")
        return self


class ImageConfig(Section):
    resize: Literal["stretch", "crop", "letterbox"] | None = None
    filter: Literal["nearest", "box", "bilinear", "bicubic", "lanczos"] | None = None
    crop_fraction: Annotated[float, Field(ge=0.01, le=1)] = 1
    fill: Annotated[float, Field(ge=0, le=255, multiple_of=1)] = 0
    draft: bool = False

    scale: Scale | None = None
    mean: Means | None = None
    std: Stds | None = None

    channels: Literal["rgb", "bgr"] = "rgb"
    layout: Literal["nchw", "nhwc"] | None = None
    bits: Literal[8, 16] | None = None
    placement: Annotated[str, Field(min_length=1)] | None = None
    frames: Annotated[
        list[FrameConfig],
        BeforeValidator(_listed, json_schema_input_type=FrameConfig | list[FrameConfig]),
    ] = []

    inputs: dict[str, "ImageConfig"] = {}  # for those that differ

    def for_input(self, name: str) -> "ImageConfig":
        return self.inputs.get(name, self)

    @property
    def is_in_worker(self) -> bool:
        """Whether the worker has a part in it, and not only the codec process."""
        return any(each.frames or each.placement for each in (self, *self.inputs.values()))

    @property
    def normalises(self) -> bool:
        return (self.scale, self.mean, self.std) != (None, None, None)

    @model_validator(mode="before")
    @classmethod
    def _hands_keys_down(cls, table: object) -> object:
        if not (isinstance(table, dict) and isinstance(table.get("inputs"), dict)):
            return table
        common = {k: v for k, v in table.items() if k in cls.model_fields and k != "inputs"}

        def joined(own: object) -> object:
            if not isinstance(own, dict):
                return own
            if "inputs" in own:
                raise ValueError("an input's own table has no inputs: remove that key")
            resize = own.get("resize", common.get("resize"))
            return {k: v for k, v in common.items() if _ONLY_WITH.get(k, resize) == resize} | own

        return table | {"inputs": {name: joined(own) for name, own in table["inputs"].items()}}

    @model_validator(mode="after")
    def _means_one_thing(self) -> Self:
        for key, resize in _ONLY_WITH.items():
            if key in self.model_fields_set and self.resize != resize:
                raise ValueError(f'{key} goes with resize = "{resize}": add that, or remove it')
        if self.scale is None and max([0, *(self.mean or []), *(self.std or [])]) > 1:
            raise ValueError(
                "a mean or std above 1 does not suit pixels from 0 to 1: "
                "add scale = 1 if it is for pixels from 0 to 255"
            )
        seen: dict[object, FrameConfig] = {}
        for each in self.frames:
            spec = each.frame.spec
            looks = (each.width, each.height) if each.format == JPEG else str(spec)
            if (other := seen.setdefault(looks, each)) is not each:
                raise ValueError(
                    f"frames: {other.format} and {each.format} of {each.width} x {each.height} "
                    "would come in the same shape, and so cannot be told apart: keep one"
                )
        return self
