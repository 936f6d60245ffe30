"""The types and shapes of a model's inputs and outputs, and where they lie in a flat buffer."""

import itertools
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
Arrays: TypeAlias = Mapping[str, Array]


class Size(msgspec.Struct, frozen=True):
    """A dimension that varies from job to job."""

    values: tuple[int, ...]  # largest first
    axes: tuple[tuple[str, int], ...]  # each input and axis that has this size


class Signature(msgspec.Struct, frozen=True):
    """The tensors that a job gives. Each combination of sizes is a variant; 0 is the largest."""

    inputs: dict[str, TensorSpec] = {}  # at their largest
    sizes: dict[str, Size] = {}

    def variants(self) -> list[dict[str, TensorSpec]]:
        choices = itertools.product(*(size.values for size in self.sizes.values()))
        return [self._with_sizes(values) for values in choices]

    def variant_of(self, given: Specs) -> int | None:
        if not self.sizes:
            return 0 if given == self.inputs else None
        variant, values = 0, []
        for size in self.sizes.values():
            name, axis = size.axes[0]
            try:
                values.append(given[name].shape[axis])
                variant = variant * len(size.values) + size.values.index(values[-1])
            except (LookupError, ValueError):
                return None
        return variant if given == self._with_sizes(values) else None

    def only(self, name: str) -> "Signature":
        """As if the model had this one input."""
        sizes = {
            label: Size(size.values, axes)
            for label, size in self.sizes.items()
            if (axes := tuple(axis for axis in size.axes if axis[0] == name))
        }
        return Signature({name: self.inputs[name]}, sizes)

    def describe(self, name: str) -> str:
        """One input, such as `int64[1, tokens] with tokens in 12, 25`."""
        shape, rules = list(map(str, self.inputs[name].shape)), []
        for label, size in self.sizes.items():
            axes = [axis for owner, axis in size.axes if owner == name]
            for axis in axes:
                shape[axis] = label
            most, least = size.values[0], size.values[-1]
            unbroken = most - least + 1 == len(size.values)
            listed = ", ".join(map(str, reversed(size.values)))
            if axes:
                rules.append(
                    f"{label} from {least} to {most}" if unbroken else f"{label} in {listed}"
                )
        where = f" with {' and '.join(rules)}" if rules else ""
        return f"{self.inputs[name].dtype}[{', '.join(shape)}]{where}"

    def _with_sizes(self, values: Iterable[int]) -> dict[str, TensorSpec]:
        shapes = {name: list(spec.shape) for name, spec in self.inputs.items()}
        for size, value in zip(self.sizes.values(), values, strict=True):
            for name, axis in size.axes:
                shapes[name][axis] = value
        return {n: TensorSpec(self.inputs[n].dtype, tuple(shape)) for n, shape in shapes.items()}


def describe(specs: Specs) -> str:
    return ", ".join(f"{name}: {spec}" for name, spec in specs.items()) or "none"


def total_bytes(specs: Specs) -> int:
    return sum(spec.nbytes for spec in specs.values())


def total_values(specs: Specs) -> int:
    return sum(math.prod(spec.shape) for spec in specs.values())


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
