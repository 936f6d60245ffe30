"""Joins what a model says of its tensors with what the config declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from schedd import toml_lines
from schedd.errors import ScheddError, suggest
from schedd.runtimes.base import Source
from schedd.signature import Signature
from schedd.tensors import DEFAULT_MAX_BYTES, DTYPES, STRING, Specs, TensorSpec, is_within

Axis: TypeAlias = tuple[str, int]  # of an input
_LONGEST_LINE = 1500  # a worker's message is cut at 2,000


class Promised(NamedTuple):
    """What a model file says of an input. None is a dimension that may vary."""

    dtype: str
    shape: Sequence[int | None]
    any_rank: bool = False  # the config may declare any shape in its place
    optional: bool = False  # it is an input only if the config declares it

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"

    def spec(self, shape: Sequence[int]) -> TensorSpec:
        return TensorSpec(self.dtype, tuple(shape), DEFAULT_MAX_BYTES * (self.dtype == STRING))


class ShapesMissing(ScheddError):
    """Its message ends with a line that declares the `guessed` inputs, or as many as one can."""

    def __init__(self, promised: Mapping[str, Promised], source: Source, guessed: Specs) -> None:
        tables = {name: {"dtype": s.dtype, "shape": s.shape} for name, s in guessed.items()}
        first, *others = tables
        line = toml_lines.line(["inputs"], tables)
        # Such a table cannot stand beside other lines of `inputs`.
        if not others or source.inputs or len(line) > _LONGEST_LINE:
            line = toml_lines.line(["inputs", first], tables[first])
        stated = "of no stated shape" if promised[first].any_rank else promised[first]
        more = f" and those of {len(others)} more" if others else ""
        super().__init__(
            f"input {first!r} is {stated}, so give its shape{more}, for example {line}"
        )


def settle_inputs(promised: Mapping[str, Promised], source: Source) -> dict[str, TensorSpec]:
    """Fixes every input from what the model says and what the config adds."""
    declared = source.inputs
    for name in declared.keys() - promised.keys():
        key = toml_lines.key("inputs", name)
        raise ScheddError(f"{key}: the model has no such input; {suggest(name, promised)}")
    taken = {name: each for name, each in promised.items() if name in declared or not each.optional}
    batch_axes = {(name, 0): "batch" for name in taken if source.batched}
    for (name, axis), key in (source.varying_axes | batch_axes).items():
        if not taken[name].any_rank and list(taken[name].shape[axis : axis + 1]) != [None]:
            raise ScheddError(
                f"{key} varies axis {axis} of input {name!r}, but the model takes only "
                f"{taken[name]}: export it with that axis dynamic, or remove {key}"
            )
    settled = {}
    for name, promise in taken.items():
        check_dtype(f"input {name!r}", promise.dtype)
        guess = promise.spec([1 if size is None else size for size in promise.shape])
        spec = settled[name] = declared.get(name, guess)
        fits = promise.any_rank or (
            len(spec.shape) == len(promise.shape)
            and all(size in (None, n) for size, n in zip(promise.shape, spec.shape, strict=True))
        )
        if spec.dtype != promise.dtype or not fits:
            key = toml_lines.key("inputs", name)
            raise ScheddError(f"{key} says {spec}, but the model takes {promise}")
    if missing := _unsized(promised, source):
        guessed = {name: settled[name] for name in missing}
        raise ShapesMissing(promised, source, as_in_example(guessed, source))
    return settled


def guess_shapes(
    promised: Mapping[str, Promised],
    source: Source,
    labels: Mapping[Axis, str],
    known: Mapping[str, int],
    side: int,
    length: int,
) -> dict[str, TensorSpec]:
    """For the inputs that the config has yet to give a shape.

    Axes with one label get one size: a declared one, else the `known` one, else a picture's `side`
    or a sequence's `length`.
    """
    free = {
        (name, axis): labels.get((name, axis)) or f"{name}[{axis}]"
        for name, promise in promised.items()
        for axis, size in enumerate(promise.shape)
        if size is None
    }
    sizes = dict(known)
    for (name, axis), label in sorted(free.items(), key=lambda item: item[0][1]):
        if name in source.inputs and axis < len(source.inputs[name].shape):
            sizes[label] = source.inputs[name].shape[axis]
        sizes.setdefault(label, _usual_size(promised[name].shape, axis, label, side, length))
    return {
        name: promised[name].spec(
            [sizes[free[name, i]] if n is None else n for i, n in enumerate(promised[name].shape)]
        )
        for name in _unsized(promised, source)
    }


def as_in_example(guessed: Specs, source: Source) -> Specs:
    """A guess must not contradict the config's example."""
    try:
        given = source.samples.example.tensors(Signature(dict(guessed)))
    except ScheddError:  # as it will again, once the shapes are settled
        return guessed
    return {**guessed, **{n: guessed[n].with_shape(a.shape) for n, a in given.items() if a.ndim}}


def with_inputs(source: Source, more: Specs) -> Source:
    return replace(source, inputs={**source.inputs, **more})


def _unsized(promised: Mapping[str, Promised], source: Source) -> list[str]:
    return [
        name
        for name, each in promised.items()
        if None in each.shape and not each.optional and name not in source.inputs
    ]


def _usual_size(shape: Sequence[int | None], axis: int, label: str, side: int, length: int) -> int:
    if "batch" in label.lower() or (axis == 0 and len(shape) > 1):
        return 1
    if len(shape) == 4:
        channels = 3 if shape[3] in (1, 3) or (shape[1] or 0) > 4 else 1
        return 3 if axis == channels else side
    return length


def pick_outputs(available: Collection[str], source: Source) -> list[str]:
    """The outputs that are copied out. The name of a nested result picks all that is in it."""
    picked = []
    for wanted in source.outputs:
        found = [name for name in available if is_within(name, wanted)]
        if not found:
            raise ScheddError(f"outputs: the model has no {wanted!r}; {suggest(wanted, available)}")
        picked += [wanted] if wanted in found else found
    return list(dict.fromkeys(picked or available))


def can_send(dtype: str) -> bool:
    return dtype in DTYPES or dtype == STRING


def check_dtype(what: str, dtype: str) -> None:
    if not can_send(dtype):
        raise ScheddError(
            f"{what} is {dtype}: convert it in the model to one of {', '.join(DTYPES)}"
        )
