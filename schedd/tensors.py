"""The types and shapes of a model's inputs and outputs, and where they lie in a flat buffer."""

import math
from collections.abc import Iterable, Mapping, Sequence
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
DTYPES: tuple[str, ...] = get_args(DType)  # of numbers
STRING = "string"
DEFAULT_MAX_BYTES = 16 * 1024
ALIGNMENT = 256  # what cudaMalloc gives, and so what vectorised kernels assume
TOLERANCE = 1e-2  # libraries may pick other half-precision kernels for the same sums
# Ends each stored string, since NumPy drops trailing NULs. No UTF-8 has this byte.
_END = b"\xff"
JPEG = "jpeg"
LENGTH_BYTES = 8  # that come before a stored JPEG
PIXEL_BYTES = {  # in a raw frame's row
    "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "grey": 1,
    "nv12": 1, "yuyv": 2, "uyvy": 2, "depth16": 2,
}  # fmt: skip


class Frame(msgspec.Struct, frozen=True, omit_defaults=True):
    """A picture as a camera gives it."""

    format: str
    width: int
    height: int
    stride: int = 0  # from one row to the next, in bytes
    matrix: str | None = None  # if it is YUV
    full_range: bool = False
    max_bytes: int = 0  # of a JPEG

    @property
    def spec(self) -> "TensorSpec":
        """The tensor that holds it. Rows with padding are not split into pixels."""
        if self.format == JPEG:
            return TensorSpec("uint8", (LENGTH_BYTES + self.max_bytes,), frame=self)
        dtype, item_bytes = ("uint16", 2) if self.format == "depth16" else ("uint8", 1)
        rows = self.height * 3 // 2 if self.format == "nv12" else self.height
        values, channels = self.stride // item_bytes, PIXEL_BYTES[self.format] // item_bytes
        by_pixel = channels > 1 and values == self.width * channels
        shape = (rows, self.width, channels) if by_pixel else (rows, values)
        return TensorSpec(dtype, shape, frame=self)


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    dtype: str
    shape: tuple[int, ...]
    max_bytes: int = 0  # of UTF-8, in each string
    sample_rate: int = 0  # in Hz, if it is audio
    frame: Frame | None = None  # if it is to become a model's input on the device

    @staticmethod
    def of(array: Array) -> "TensorSpec":
        # `dtype.name` is computed in Python on each call, and hides a foreign byte order.
        if name := _DTYPE_NAMES.get(array.dtype):
            return TensorSpec(name, array.shape)
        if array.dtype.kind == "S":
            return TensorSpec(STRING, array.shape, array.itemsize - len(_END))
        return TensorSpec(str(array.dtype), array.shape)

    @property
    def is_text(self) -> bool:
        return self.dtype == STRING

    @property
    def stored(self) -> str:
        """NumPy's name for its elements as they lie in memory."""
        return f"S{self.max_bytes + len(_END)}" if self.dtype == STRING else self.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (
            _ITEM_BYTES.get(self.dtype) or np.dtype(self.stored).itemsize
        )

    def with_shape(self, shape: Iterable[int]) -> "TensorSpec":
        return TensorSpec(self.dtype, tuple(shape), self.max_bytes, self.sample_rate)

    def view(self, buffer: mmap | memoryview | Array, offset: int) -> Array:
        return np.ndarray(self.shape, self.stored, buffer, offset)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


PLACEMENT = TensorSpec("float32", (1, 6))  # a picture's scale and offset in x and y, and its size
_DTYPE_NAMES = {np.dtype(name): name for name in DTYPES}
_ITEM_BYTES = {name: np.dtype(name).itemsize for name in DTYPES}
Specs: TypeAlias = Mapping[str, TensorSpec]
Arrays: TypeAlias = Mapping[str, Array]


def encode_text(texts: object, max_bytes: int | None = None) -> Array:
    """A `str`, or nested lists or an array of them, as a string tensor is stored.

    Each has room for `max_bytes`, or else for the longest. Raises ValueError, and cuts nothing.
    """
    given = np.array(texts, object)
    try:
        encoded = [str.encode(text) for text in given.ravel()]
    except TypeError:
        odd = next(each for each in given.ravel() if not isinstance(each, str))
        got = "lists of unequal length or depth" if isinstance(odd, list) else f"{odd!r:.80}"
        raise ValueError(f"expected text; got {got}") from None
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise ValueError(f"expected Unicode text; got the lone surrogate {half!r}") from None
    return store_text(encoded, given.shape, max_bytes)


def store_text(
    utf8: Sequence[bytes], shape: tuple[int, ...], max_bytes: int | None = None
) -> Array:
    longest = max(map(len, utf8), default=0)
    if max_bytes is not None and longest > max_bytes:
        raise ValueError(
            f"expected at most {max_bytes} bytes of UTF-8; got {longest}: send less, or raise "
            "this input's max_bytes in the config"
        )
    spec = TensorSpec(STRING, shape, longest if max_bytes is None else max_bytes)
    return np.array([each + _END for each in utf8], spec.stored).reshape(shape)


def utf8_of(stored: Array) -> list[bytes]:
    return [each.removesuffix(_END) for each in stored.ravel().tolist()]


def decode_text(stored: Array) -> Array:
    """An array of `str` objects. Its `tolist()` is a plain `str` if it has no dimensions."""
    return np.array([each.decode() for each in utf8_of(stored)], object).reshape(stored.shape)


def cast_exactly(numbers: Array, dtype: str) -> Array:
    """Floats are rounded to a type of floats. Raises ValueError if any other value would change."""
    if numbers.dtype == dtype:
        return numbers
    with np.errstate(all="ignore"):
        converted = numbers.astype(dtype)
        if converted.dtype.kind == numbers.dtype.kind == "f":
            kept = np.isfinite(converted) == np.isfinite(numbers)
        else:  # the comparison itself rounds a long integer, and the way back does not
            kept = (converted == numbers) & (converted.astype(numbers.dtype) == numbers)
    if not kept.all():
        raise ValueError(f"{dtype} cannot hold {numbers[~kept].flat[0]}")
    return converted


def is_alike(got: Array, expected: Array, tolerance: float = TOLERANCE) -> bool:
    if got.shape != expected.shape:
        return False
    if np.array_equal(got, expected):  # as is usual, and it takes no copies
        return True
    if expected.dtype.kind == "S":
        return False
    values = expected.astype(float)
    margin = tolerance * np.abs(values[np.isfinite(values)]).max(initial=0)
    return np.allclose(got, values, 0, margin, True)


def at_rank(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    """Adds or drops leading dimensions of 1, as far as that gives the rank."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return (*[1] * (rank - len(shape)), *shape)


def is_within(name: str, outer: str) -> bool:
    """Whether a tensor has that name, or is nested in what has: `a.b` is within `a`."""
    return f"{name}.".startswith(f"{outer}.")


def describe(specs: Specs) -> str:
    return ", ".join(f"{name}: {spec}" for name, spec in specs.items()) or "none"


def total_bytes(specs: Specs) -> int:
    return sum(spec.nbytes for spec in specs.values())


def total_values(specs: Specs) -> int:
    """Each byte of text counts as one."""
    return sum(spec.nbytes if spec.is_text else math.prod(spec.shape) for spec in specs.values())


def pack(specs: Iterable[TensorSpec], start: int = 0) -> tuple[list[int], int]:
    """Aligned offsets for tensors laid end to end from `start`, and where the last one ends."""
    offsets, end = [], start
    for spec in specs:
        offsets.append(-(-end // ALIGNMENT) * ALIGNMENT)
        end = offsets[-1] + spec.nbytes
    return offsets, end
