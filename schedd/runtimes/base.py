"""The interface between a worker and a model runtime.

A runtime is a module with one function, `load(source: Source, target: Target) -> Model`. It knows
nothing of graphs, gates or jobs: the worker captures whatever `Model.enqueue` puts on the stream.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import msgspec

from schedd.errors import ScheddError, suggest
from schedd.tensors import DTYPES, Specs, TensorSpec


class Source(msgspec.Struct, frozen=True):
    """A model, as the config gives it."""

    model: str
    folder: str  # relative paths start here
    inputs: dict[str, TensorSpec] = {}
    args: dict[str, Any] = {}
    kernel: dict[str, Any] | None = None  # the config's `kernel` table


class Target(NamedTuple):
    """Where the model runs. A worker sees one GPU, so that is always CUDA device 0."""

    stream: int | None  # a CUstream, or None for the CPU
    threads: int


class Footprint(NamedTuple):
    """What one run asks of the device."""

    accesses: Sequence[tuple[int, int]]  # each buffer read or written, in order: an id, and bytes
    flops: int | None


class Model(Protocol):
    """Loaded, bound and run by one thread."""

    inputs: Specs
    outputs: Specs
    yields: bool  # whether `enqueue` calls `between_ops`

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        """Takes each tensor's address, in the target's memory. Called once."""

    def enqueue(self, between_ops: Callable[[], None] | None = None) -> None:
        """Computes the outputs from the inputs. On a GPU: only on the stream, without waiting.

        `between_ops` may block, which is how work that cannot be captured is paused.
        """

    def capturing(self) -> AbstractContextManager[object]:
        """Surrounds a capture. Memory that `enqueue` uses in it must stay reserved afterwards."""

    def footprint(self) -> Footprint:
        """Called once, after `bind` and before any capture. It may run the model."""

    def gpu_bytes(self) -> int:
        """The GPU memory that the runtime holds for this model, once it is warm."""


class Promised(NamedTuple):
    """What a model file says of an input. None is a dimension that may vary."""

    dtype: str
    shape: Sequence[int | None]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


def settle_inputs(promised: Mapping[str, Promised], declared: Specs) -> dict[str, TensorSpec]:
    """Fixes every input from what the model says and what the config adds."""
    for name in declared.keys() - promised.keys():
        raise ScheddError(f"inputs.{name}: the model has no such input; {suggest(name, promised)}")
    settled = {}
    for name, promise in promised.items():
        check_dtype(f"input {name!r}", promise.dtype)
        guess = [1 if size is None else size for size in promise.shape]
        if name not in declared and None in promise.shape:
            raise ScheddError(
                f"input {name!r} is {promise}, so give its shape, for example "
                f'inputs.{name} = {{ dtype = "{promise.dtype}", shape = {guess} }}'
            )
        spec = settled[name] = declared.get(name) or TensorSpec(promise.dtype, tuple(guess))
        if (spec.dtype, len(spec.shape)) != (promise.dtype, len(guess)) or any(
            size not in (None, given) for size, given in zip(promise.shape, spec.shape, strict=True)
        ):
            raise ScheddError(f"inputs.{name} says {spec}, but the model takes {promise}")
    return settled


def check_dtype(what: str, dtype: str) -> None:
    if dtype not in DTYPES:
        raise ScheddError(
            f"{what} is {dtype}: convert it in the model to one of {', '.join(DTYPES)}"
        )
