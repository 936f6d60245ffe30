"""Takes apart what PyTorch code returns, however it is nested, into outputs with dotted names."""

import contextlib
import dataclasses
import enum
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch

from schedd import toml_lines
from schedd.errors import ScheddError
from schedd.runtimes.declared import check_dtype
from schedd.runtimes.pytorch.attributes import MISSING, attribute_names
from schedd.runtimes.pytorch.device import dtype_of, to_host
from schedd.tensors import STRING, Array, Arrays, TensorSpec, encode_text, is_within

Result: TypeAlias = torch.Tensor | Array  # an array was made on the host
Results: TypeAlias = dict[str, Result]
_SCALARS = (int, float, str, np.generic)
_SEQUENCES = (list, tuple, deque)
_MOST_SUGGESTED = 12


def leaves_of(result: Any, picked: Sequence[str] = ()) -> dict[str, Any]:
    """All that it holds. A sequence at the top gives `output_0`, and a lone value `output`.

    An object of any other class gives only those of its attributes that are `picked`.
    """
    if isinstance(result, torch.Tensor):
        return {"output": result}
    parts = _fields(result)
    several = isinstance(result, list | deque) and _as_one_array(result) is None
    if parts is None and (several or isinstance(result, tuple)):
        parts = ((f"output_{index}", part) for index, part in enumerate(result))
    leaves: dict[str, Any] = {}
    for name, leaf in _flatten([("output", result)] if parts is None else parts, "", picked):
        if name in leaves:
            raise ScheddError(f"two of its results would be called {name!r}: rename one")
        leaves[name] = leaf
    return leaves


def name_results(result: Any, picked: Sequence[str] = ()) -> Results:
    """Those that are not None, and with `picked` only those in it or under a name in it."""
    leaves = leaves_of(result, picked)
    if picked:
        leaves = {n: v for p in picked for n, v in leaves.items() if is_within(n, p)}
    results = {n: _as_result(n, leaf) for n, leaf in leaves.items() if leaf is not None}
    sendable = {name: each for name, each in results.items() if each is not None}
    for name in (name for name in results if name not in sendable):
        where = "" if name == "output" else f" as {name!r}"
        way_out = "return tensors, arrays, numbers or text, in any dicts, lists or dataclasses"
        if names := list(sendable) or list(_tensors_in(name, leaves[name]))[:_MOST_SUGGESTED]:
            line = toml_lines.line(["outputs"], names)
            way_out = f"name the outputs that you need, for example {line}"
        raise ScheddError(f"it returns a {type(leaves[name]).__name__}{where}: {way_out}")
    return sendable


def specs_of(results: Results) -> dict[str, TensorSpec]:
    specs = {}
    for name, result in results.items():
        if isinstance(result, torch.Tensor):
            if result.layout is not torch.strided or result.is_nested:
                raise ScheddError(f"output {name!r} is sparse or nested: return a dense tensor")
            # NumPy has no bfloat16, and float32 holds every such value exactly.
            dtype = "float32" if result.dtype is torch.bfloat16 else dtype_of(result)
        else:
            dtype = TensorSpec.of(result).dtype
        if dtype != STRING:
            check_dtype(f"output {name!r}", dtype)
        specs[name] = TensorSpec(dtype, tuple(result.shape))
    return specs


def on_host(results: Results) -> Arrays:
    return {
        name: to_host(result, spec.dtype) if isinstance(result, torch.Tensor) else result
        for (name, result), spec in zip(results.items(), specs_of(results).values(), strict=True)
    }


def is_number(result: object) -> bool:
    """One that was made on the host, as a time is."""
    return isinstance(result, np.ndarray) and not result.shape and result.dtype.kind in "fi"


def _flatten(
    parts: Iterable[tuple[Any, Any]], prefix: str, picked: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    for key, value in parts:
        name = f"{prefix}{key.value if isinstance(key, enum.Enum) else key}"
        if isinstance(value, torch.Tensor | np.ndarray):
            yield name, value
        elif (fields := _fields(value)) is not None:
            yield from _flatten(fields, f"{name}.", picked)
        elif picked and (attributes := _picked_attributes(value, f"{name}.", picked)):
            yield from _flatten(attributes.items(), f"{name}.", picked)
        elif not isinstance(value, _SEQUENCES):
            yield name, value.value if isinstance(value, enum.Enum) else value
        elif (array := _as_one_array(value)) is not None:
            yield name, array
        else:
            yield from _flatten(enumerate(value), f"{name}.", picked)


def _picked_attributes(value: Any, prefix: str, picked: Sequence[str]) -> dict[str, Any]:
    keys = (
        name.removeprefix(prefix).partition(".")[0] for name in picked if name.startswith(prefix)
    )
    found = {key: getattr(value, key, MISSING) for key in dict.fromkeys(keys)}
    return {key: each for key, each in found.items() if each is not MISSING}


def _tensors_in(name: str, value: Any, depth: int = 2) -> Iterator[str]:
    """The public attributes that `outputs` could pick, and theirs."""
    for key in (key for key in attribute_names(value) if not key.startswith("_")):
        if isinstance(each := getattr(value, key, None), (torch.Tensor, np.ndarray, *_SCALARS)):
            yield f"{name}.{key}"
        elif depth > 1:
            yield from _tensors_in(f"{name}.{key}", each, depth - 1)


def _fields(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return vars(value).items() if isinstance(value, SimpleNamespace) else None


def _as_one_array(values: Any) -> Array | None:
    """If it is numbers or texts in even rows, as `tolist` gives. An empty tuple is nothing."""
    flat = [values]
    while flat and all(isinstance(each, _SEQUENCES) for each in flat):
        flat = [value for each in flat for value in each]
    kinds = set(map(type, flat))
    texts = {issubclass(kind, str) for kind in kinds}
    if len(texts) > 1 or not all(issubclass(kind, _SCALARS) for kind in kinds):
        return None
    with contextlib.suppress(ValueError):  # uneven rows
        array = np.array(values)
        if flat or isinstance(values, list):
            return np.array(values, object) if True in texts else array
    return None


def _as_result(name: str, leaf: Any) -> Result | None:
    """None if it cannot be sent. An array is copied, since the model may write to it again."""
    if isinstance(leaf, torch.Tensor):
        return leaf.detach() if leaf.requires_grad else leaf
    if type(leaf) in (bytes, bytearray):
        return np.frombuffer(leaf, np.uint8).copy()
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")  # as Pillow has
    if not (isinstance(leaf, _SCALARS) or is_array):
        return None
    array = np.asarray(leaf, object if isinstance(leaf, str) else None)
    if array.dtype.kind not in "OUTS":
        return array.astype(_sent_as(array.dtype), order="C")
    try:
        return encode_text(np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array)
    except ValueError as error:
        raise ScheddError(f"output {name!r}: {error}") from None


@functools.cache  # NumPy works out a dtype's name anew each time, which costs more than the copy
def _sent_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.name == "bfloat16":
        return np.dtype(np.float32)
    # Its name leaves out its byte order, and which of C's types it was.
    return np.dtype(dtype.name) if dtype.kind in "iuf" else dtype
