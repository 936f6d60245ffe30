"""Turns what a caller gives for an input into what is sent: an array, text or a file."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from schedd.protocol import audio, image_jpeg
from schedd.protocol.inputs import about_input
from schedd.protocol.messages import BadInput
from schedd.protocol.status import WorkloadStatus
from schedd.tensors import DTYPES, Array, TensorSpec, encode_text

File: TypeAlias = bytes | bytearray | memoryview | os.PathLike[str]
Value: TypeAlias = npt.ArrayLike | File
_DTYPES = frozenset(map(np.dtype, DTYPES))


def prepared(given: Mapping[str, Any], served: WorkloadStatus | None) -> dict[str, Array | bytes]:
    """Raises BadInput, and OSError for a file that cannot be read."""
    specs, rate = served.inputs if served else {}, None
    if "sample_rate" in given and takes_sample_rate(served):
        given = dict(given)
        rate = _as_rate(given.pop("sample_rate"))
    inputs: dict[str, Array | bytes] = {}
    for name, value in given.items():
        spec = specs.get(name)
        if type(value) is np.ndarray and value.dtype in _DTYPES and not (spec and spec.sample_rate):
            inputs[name] = value
            continue
        with about_input(name):
            inputs[name] = sent = _prepared(value, spec)
            if served and spec and spec.sample_rate and isinstance(sent, np.ndarray):
                inputs[name] = audio.from_samples(name, sent, rate, served.signature)
            elif served and spec and _is_picture(value) and not _fits(name, sent, served):
                value.save(file := io.BytesIO(), "PNG", compress_level=0)
                inputs[name] = file.getvalue()
    return inputs


def takes_sample_rate(served: WorkloadStatus | None) -> bool:
    """Whether the keyword `sample_rate` is the rate of the samples that are given."""
    specs = served.inputs if served else {}
    return "sample_rate" not in specs and any(spec.sample_rate for spec in specs.values())


def input_declaring(file: bytes, served: WorkloadStatus | None) -> str | None:
    """The workload's only input, if this file is one of its declared JPEGs."""
    if served is None or len(served.pictures) != 1:
        return None
    ((name, picture),) = served.pictures.items()
    is_only = served.inputs.keys() <= {name, picture.placement}
    return name if is_only and image_jpeg.frame_of(file, picture) else None


def content_of(file: File) -> bytes:
    return Path(file).read_bytes() if isinstance(file, os.PathLike) else bytes(file)


def _prepared(value: Any, spec: TensorSpec | None) -> Array | bytes:
    if spec and spec.is_text:
        return encode_text(value)
    if isinstance(value, bytes | bytearray | os.PathLike) or (
        isinstance(value, memoryview) and (value.format, value.ndim) == ("B", 1)
    ):
        takes_bytes = spec and (spec.dtype, len(spec.shape)) == ("uint8", 1)
        content = content_of(value)
        return np.frombuffer(content, np.uint8) if takes_bytes else content
    if spec and isinstance(value, str):
        raise BadInput(f"expected {spec}; got text: give a file as a Path, or as its bytes")
    array = np.asarray(value)
    if array.dtype in _DTYPES:
        return array
    if not spec and array.dtype.kind in "UTO":  # the daemon says what it takes
        return encode_text(value)
    raise BadInput(f"expected one of {', '.join(DTYPES)}; got {array.dtype}{list(array.shape)}")


def _is_picture(value: object) -> bool:
    """Pillow's, without importing it."""
    return hasattr(value, "getbands")


def _fits(name: str, sent: Array | bytes, served: WorkloadStatus) -> bool:
    assert isinstance(sent, np.ndarray)
    return served.signature.takes(name, TensorSpec.of(sent))


def _as_rate(value: object) -> int:
    if isinstance(value, int | float | np.number) and value >= 1 and float(value).is_integer():
        return int(value)
    raise BadInput(f"expected a whole number of Hz as the sample_rate; got {value!r}")
