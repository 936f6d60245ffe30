"""Inputs for trial runs: a workload's examples where it has any, and else made-up values."""

import functools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from schedd import toml_lines
from schedd.errors import DeviceError, ScheddError, one_line
from schedd.example import Example
from schedd.protocol.messages import BadInput
from schedd.signature import Signature, Size
from schedd.tensors import JPEG, Array, Arrays, Frame, Specs, TensorSpec, describe, encode_text

_T = TypeVar("_T")
_EXPLAINED = (ScheddError, BadInput, OSError)  # these say what is wrong themselves
_WORDS = "put the red cup on a table near my left hand and open this door".split()  # noqa: SIM905
_FIRST_VARIED = 2  # of seeds
_SPELLED_OUT = 8  # the most values that a message lists
_SEARCH_S = 10  # for values that a message can offer


def sample(specs: Specs, seed: int) -> dict[str, Array]:
    """Zeros would hide faults and run faster than real data."""
    rng = np.random.default_rng(seed)

    def values(spec: TensorSpec) -> Array:
        if spec.frame and spec.frame.format == JPEG:
            return _filmed(spec.frame, None, seed)
        if spec.is_text:
            count = math.prod(spec.shape)
            texts = [" ".join(rng.choice(_WORDS, 6))[: spec.max_bytes] for _ in range(count)]
            return encode_text(np.array(texts, object).reshape(spec.shape), spec.max_bytes)
        if np.dtype(spec.dtype).kind == "f":
            return rng.random(spec.shape)
        # Bytes are pixels. Wider integers index tables, and only 0 and 1 are sure to be in range.
        if spec.frame:
            return rng.integers(0, 256 ** np.dtype(spec.dtype).itemsize, spec.shape, spec.dtype)
        return rng.integers(0, 256 if spec.dtype == "uint8" else 2, spec.shape)

    return {name: np.asarray(values(spec)).astype(spec.stored) for name, spec in specs.items()}


@functools.lru_cache(maxsize=8)
def _filmed(frame: Frame, file: bytes | None, seed: int) -> Array:
    from schedd.protocol import image_frames  # only now, as it loads Pillow

    return image_frames.filmed(frame, file, seed)


class Samples:
    """One model's trial inputs, at any shape."""

    def __init__(self, example: Example | None = None, sizes: Mapping[str, Size] = {}) -> None:
        self.example = example or Example({}, "")
        self._sizes = dict(sizes)
        self._own: Specs = {}  # the inputs that frames stand for
        # On a GPU an index that is out of range may cost the process its context.
        self.may_guess_sizes = True
        self.slowest_texts: Mapping[str, str] = {}  # by input, where the runtime knows them

    @property
    def names(self) -> Collection[str]:
        return self.example.names

    def parameters(self, inputs: Collection[str]) -> dict[str, Any]:
        return self.example.parameters(inputs)

    def settle(self, signature: Signature, *, streams: bool) -> None:
        """Takes the signature of the loaded model. Raises ScheddError if the example is unlike."""
        self._sizes, self._own = signature.sizes, signature.inputs
        self.example.check(signature, streams=streams)

    def get(self, specs: Specs, seed: int = 0) -> dict[str, Array]:
        """The seed changes only the values that are made up."""
        given = self._given(specs)
        for name, spec in specs.items():
            if spec.frame and (file := self.example.picture(name)):
                given[name] = _filmed(spec.frame, file, 0).copy()
            elif name in self.slowest_texts and name not in given:
                texts = np.full(spec.shape, self.slowest_texts[name], object)
                given[name] = encode_text(texts, spec.max_bytes)
        values = given | sample({n: s for n, s in specs.items() if n not in given}, seed)
        return {name: values[name] for name in specs}

    def run(self, call: Callable[[Arrays], _T], specs: Specs, seed: int = 0) -> _T:
        """Calls it on a sample, and explains a failure.

        From seed 2 on, every input differs from that of seed 1, as far as `call` takes it.
        """
        if seed >= _FIRST_VARIED:
            return self._run_varied(call, specs, seed)
        inputs = self.get(specs, seed)
        try:
            return call(inputs)
        except Exception as error:
            if isinstance(error, _EXPLAINED) and not isinstance(error, DeviceError):
                raise
            raise ScheddError(self._explain(error, call, specs)) from error

    def _given(self, specs: Specs) -> dict[str, Array]:
        """The examples, cut or repeated to these shapes."""
        unframed = {name: self._own.get(name, spec) for name, spec in specs.items() if spec.frame}
        own = self.example.tensors(Signature({**specs, **unframed}, self._sizes))
        own = {name: array for name, array in own.items() if name not in unframed}
        given = {name: _fitted(array, specs[name].shape) for name, array in own.items()}
        for size in self._sizes.values():  # an input that tells another's length has to follow it
            owners = {name: axis for name, axis in size.axes if name in own and own[name].ndim}
            for owner, axis in list(owners.items())[:1]:
                was, now = own[owner].shape[axis], specs[owner].shape[axis]
                for name in own.keys() - owners.keys():
                    if was > 1 and _is_length(own[name], was):
                        lengths = np.ceil(given[name] / was * now).clip(max=now)
                        given[name] = np.array(lengths, given[name].dtype)
        return given

    def _run_varied(self, call: Callable[[Arrays], _T], specs: Specs, seed: int) -> _T:
        given, first, varied = self._given(specs), self.get(specs, 1), sample(specs, seed)
        for name, spec in specs.items():
            if name in given and not spec.is_text:
                varied[name] = _varied(given[name], seed)
        same = [name for name in specs if np.array_equal(varied[name], first[name])]
        for name in same:  # an example may be the one value that is safe, so it changes last
            if not specs[name].is_text and (name not in given or len(same) == len(specs)):
                varied[name] = np.asarray(first[name] == 0, specs[name].dtype)
        if found := _attempt(call, varied):
            return found[0]
        taken = first
        for name in specs if len(specs) > 1 else ():
            if found_now := _attempt(call, taken | {name: varied[name]}):
                taken, found = taken | {name: varied[name]}, found_now
        return found[0] if found else self.run(call, specs, 0)

    def _explain(self, error: Exception, call: Callable[[Arrays], object], specs: Specs) -> str:
        cause = one_line(error)[:600]
        if not specs:
            return f"a trial run failed ({cause})"
        given, file = self._given(specs), self.example.file
        made_up = {name: spec for name, spec in specs.items() if name not in given}
        varied = [f"sizes.{label}" for label, size in self._sizes.items() if len(size.values) > 1]
        narrow = f". If it takes no such size, narrow {' or '.join(varied)}" if varied else ""
        if not made_up:
            values = " with the values of its example" if given else ""
            return f"the model does not take {describe(specs)}{values} ({cause}){narrow}"
        if not (fix := self._find_values(call, specs, made_up)):
            where = f"in {file}" if file else f"as in {self._file_line(made_up)}"
            real = f"its example for {', '.join(given)}, and " if given else ""
            return (
                f"the model does not take {describe(specs)} with {real}made-up values for "
                f"{', '.join(made_up)} ({cause}){narrow}. If the rest is right, give real values "
                + where
            )
        if file:
            how = f" in {file}, such as {', '.join(f'{n} = {v}' for n, v in fix.items())}"
        elif len(fix) == 1 or given:
            how = ", as in " + " and ".join(toml_lines.line(["example", n], fix[n]) for n in fix)
        else:
            how = ", as in " + toml_lines.line(["example"], fix)
        return (
            f"a trial run failed on made-up values for {', '.join(fix)} ({cause}). Run times are "
            f"taken from trials, so give those of a real job{how}"
        )

    def _file_line(self, made_up: Specs) -> str:
        key = ["example", next(iter(made_up))] if self.names else ["example"]
        return toml_lines.line(key, "inputs.npz")

    def _find_values(
        self, call: Callable[[Arrays], object], specs: Specs, made_up: Specs
    ) -> dict[str, Any] | None:
        """Examples with which it runs, as a config would give them."""
        give_up = time.monotonic() + _SEARCH_S
        for fix in _guesses(specs, made_up, self._sizes, of_sizes=self.may_guess_sizes):
            if time.monotonic() > give_up:
                break
            arrays = {n: np.full(specs[n].shape, v).astype(specs[n].dtype) for n, v in fix.items()}
            if all(_attempt(call, self.get(specs, seed) | arrays) for seed in range(_FIRST_VARIED)):
                return {
                    n: (v if v.dtype == bool else v.astype(int)).tolist() for n, v in fix.items()
                }
        return None


def _attempt(call: Callable[[Arrays], _T], inputs: Arrays) -> tuple[_T] | None:
    try:
        return (call(inputs),)
    except Exception:  # models raise what they like
        return None


def _fitted(array: Array, shape: tuple[int, ...]) -> Array:
    """Always a copy, since a model may write to its inputs."""
    if not array.ndim:
        return np.full(shape, array)
    if not all(shape):
        return np.empty(shape, array.dtype)
    array = array[tuple(map(slice, shape))]
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size) % array.shape[axis], axis)
    return array.copy()


def _is_length(array: Array, size: int) -> bool:
    return array.dtype.kind in "iu" and array.ndim <= 1 and array.size > 0 and array.max() == size


def _varied(array: Array, seed: int) -> Array:
    """Other values, which are as likely as can be to be valid where these are.

    Whole numbers may be sizes, indices or divisors, so they shrink, in order and never to 0.
    """
    rng = np.random.default_rng(seed)
    is_float = array.dtype.kind == "f"
    if is_float and not array.any():
        values = rng.random(array.shape)
    elif (is_float and (array != array.round()).any()) or _is_picture(array):
        values = array * rng.uniform(0.25, 1, array.shape) * rng.uniform(0.5, 1)
    elif (array > 1).any():
        values = np.where(array > 1, np.floor(array * rng.uniform(0.5, 0.9)), array)
    else:  # such as a mask
        values = np.roll(array, seed - 1)
    return np.array(values, array.dtype)


def _is_picture(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim > 1 and array.max(initial=0) > 1


def _guesses(
    specs: Specs, made_up: Specs, sizes: Mapping[str, Size], *, of_sizes: bool
) -> Iterator[dict[str, Any]]:
    """What a size, an index or a divisor might be: for one input, and then for several."""
    numbers = [name for name, spec in made_up.items() if spec.nbytes and not spec.is_text]
    numbers.sort(key=lambda name: math.prod(specs[name].shape))
    varying = {name for size in sizes.values() for name, _ in size.axes}
    small = [n for n in numbers if math.prod(specs[n].shape) <= _SPELLED_OUT and n not in varying]

    def filled(name: str, value: int) -> Any:
        return np.full(specs[name].shape if name in small else (), value, specs[name].dtype)

    for name in numbers:
        yield from ({name: filled(name, value)} for value in (1, 0))
        is_list = name in small and len(specs[name].shape) == 1 and specs[name].dtype != "bool"
        if of_sizes and is_list:
            (count,) = specs[name].shape
            shapes = [s.shape[-count:] for n, s in specs.items() if n != name]
            for shape in (*shapes, range(count), (-1, *[1] * (count - 1))):
                if len(shape) == count and (shape[0] >= 0 or specs[name].dtype[0] != "u"):
                    yield {name: np.array(shape).astype(specs[name].dtype)}
    for names in (small, numbers):
        if len(names) > 1:
            yield from ({name: filled(name, value) for name in names} for value in (1, 0))
