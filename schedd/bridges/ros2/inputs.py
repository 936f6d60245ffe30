"""Turns a message into the value of one input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schedd.bridges.ros2 import images
from schedd.bridges.ros2.config import ARRAY_DTYPES, Input
from schedd.bridges.ros2.values import Misfit, cast, fitted
from schedd.signature import Signature
from schedd.tensors import Array, TensorSpec


def read(
    content: Any,
    source: Input,
    name: str,
    signature: Signature,
    allocate: images.Allocate,
    frames: Sequence[TensorSpec] = (),
) -> Array | memoryview | str:
    """`content` is what `Inbox` keeps of the message. `signature` has only this input, which
    may also come as one of `frames`.
    """
    spec = signature.inputs[name]
    if spec.is_text != (source.type == "String"):
        raise Misfit(f"expected {signature.describe(name)}; got the type {source.type}")
    if source.type == "String":
        return str(content)
    if source.type == "CompressedImage":
        return images.read_compressed(content)
    if source.type == "Image":
        if (frame := images.read_frame(content, frames, allocate)) is not None:
            return frame
        return images.read_image(content, source.channels, name, signature, allocate)
    values = np.array(content) if source.type == "JointState" else _array(content, source.type)
    if spec.sample_rate:  # the client knows the range of each type of sample
        return values
    shape = fitted(values.shape, name, signature)
    if shape is None and values.ndim == 1 and values.size == math.prod(spec.shape):
        shape = spec.shape
    if shape is None:
        raise Misfit(f"expected {signature.describe(name)}; got the shape {list(values.shape)}")
    values = cast(values, spec.dtype).reshape(shape)
    tensor = allocate(TensorSpec(spec.dtype, shape))
    tensor[...] = values
    return tensor


def _array(message: Any, kind: str) -> Array:
    dims = message.layout.dim
    data: Array = np.asarray(message.data, ARRAY_DTYPES[kind])[message.layout.data_offset :]
    if not dims:
        return data
    shape = [dim.size for dim in dims]
    try:
        if data.size == math.prod(shape):  # publishers often leave the strides out
            return data.reshape(shape)
        strides = [*(dim.stride for dim in dims[1:]), 1]
        spans = [size * stride for size, stride in zip(shape, strides, strict=True)]
        if dims[0].stride == data.size and all(
            dim.stride >= span > 0 for dim, span in zip(dims, spans, strict=True)
        ):
            return np.ndarray(shape, data.dtype, data, 0, [s * data.itemsize for s in strides])
    except ValueError:  # more dimensions than NumPy has
        pass
    raise Misfit(f"its layout of {shape!s:.80} does not describe its {data.size} values")
