"""The types and shapes of a model's inputs and outputs, and where they lie in a flat buffer."""

import math
from collections.abc import Iterable, Mapping
from mmap import mmap
from typing import Any, Literal, TypeAlias, get_args

import msgspec
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = Literal[
    "bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64",
    "float16", "float32", "float64",
]  # fmt: skip
DTYPES: tuple[str, ...] = get_args(DType)
ALIGNMENT = 256  # what cudaMalloc gives, and so what vectorised kernels assume


class TensorSpec(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(array: Array) -> "TensorSpec":
        # `dtype.name` is computed in Python on each call, and hides a foreign byte order.
        return TensorSpec(_DTYPE_NAMES.get(array.dtype) or str(array.dtype), array.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def view(self, buffer: mmap | memoryview, offset: int) -> Array:
        return np.ndarray(self.shape, self.dtype, buffer, offset)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_DTYPE_NAMES = {np.dtype(name): name for name in DTYPES}
Specs: TypeAlias = Mapping[str, TensorSpec]


def describe(specs: Specs) -> str:
    return ", ".join(f"{name}: {spec}" for name, spec in specs.items()) or "none"


def pack(specs: Iterable[TensorSpec], start: int = 0) -> tuple[list[int], int]:
    """Aligned offsets for tensors laid end to end from `start`, and where the last one ends."""
    offsets, end = [], start
    for spec in specs:
        offsets.append(-(-end // ALIGNMENT) * ALIGNMENT)
        end = offsets[-1] + spec.nbytes
    return offsets, end


def sample(specs: Specs, seed: int) -> dict[str, Array]:
    """Inputs for trial runs. Zeros would hide faults and run faster than real data."""
    rng = np.random.default_rng(seed)

    def values(spec: TensorSpec) -> Array:
        if np.dtype(spec.dtype).kind == "f":
            return rng.random(spec.shape)
        # Bytes are pixels. Wider integers index tables, and only 0 and 1 are sure to be in range.
        return rng.integers(0, 256 if spec.dtype == "uint8" else 2, spec.shape)

    return {name: np.asarray(values(spec)).astype(spec.dtype) for name, spec in specs.items()}
