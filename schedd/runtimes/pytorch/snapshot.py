"""Saves the values that a PyTorch model holds, tells which have changed, and puts them back."""

import functools
import math
import random
from collections import deque
from collections.abc import Callable, Container, Iterable
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from schedd.runtimes.pytorch.attributes import MISSING, is_open

_SMALL_BYTES = 256 << 10
_BY_VALUE = (int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, range)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class SavedTensor(NamedTuple):
    tensor: torch.Tensor
    data: torch.Tensor  # its memory, since `tensor.data = other` gives it another
    version: int
    copy: torch.Tensor | None

    def same_memory(self, other: "SavedTensor") -> bool:
        return self.data.data_ptr() == other.data.data_ptr()

    def restore(self) -> None:
        if self.tensor.data_ptr() != self.data.data_ptr():
            self.tensor.data = self.data
        if self.copy is not None:
            self.data.copy_(self.copy)


class Saved:
    """One value, with all that it holds."""

    def __init__(self, value: Any = MISSING) -> None:
        self.value = value
        self.nbytes = 0  # of its tensors and arrays
        self.tensors: list[SavedTensor] = []
        self.rest: list[Any] = []  # all but the tensors' values, in a form that can be compared
        self.undo: list[Callable[[], object]] = []
        self.generators: list[Any] = []  # of random numbers, whose states are not saved
        self.modules: list[nn.Module] = []  # that were looked into
        self.opaque: list[type] = []  # of the objects that could not be

    def restore_objects(self) -> Any:
        """In place, so that whatever else refers to them sees it too."""
        for undo in self.undo:
            undo()
        return self.value

    def restore(self) -> Any:
        for tensor in self.tensors:
            tensor.restore()
        return self.restore_objects()

    def same_form(self, other: "Saved") -> bool:
        return self.rest == other.rest

    def same_values(self, other: "Saved") -> bool:
        return self.same_form(other) and all(map(_same_values, self.tensors, other.tensors))

    def untouched(self, later: "Saved") -> bool:
        """False also for a tensor that was written or replaced with the values that it had."""
        return self.same_values(later) and all(
            was.same_memory(now) and was.version == now.version
            for was, now in zip(self.tensors, later.tensors, strict=True)
        )


class Snapshot:
    """Saves values. An object that two of them hold is saved with the first.

    Large parameters are never copied, and other large tensors only within `room_bytes`.
    """

    def __init__(
        self, apart: Container[int], room_bytes: float = math.inf, *, opens_modules: bool = True
    ) -> None:
        """`apart` has the ids of objects not to look into. A room below 0 means no copies."""
        self._apart, self._room_bytes, self._opens_modules = apart, room_bytes, opens_modules
        self._seen: set[int] = set()
        self._wholes: dict[tuple[int, torch.dtype], torch.Tensor | None] = {}

    def save(self, value: Any) -> Saved:
        saved, pending = Saved(value), [value]
        while pending:
            pending += self._save_one(pending.pop(), saved)
        return saved

    def _save_one(self, value: Any, saved: Saved) -> Iterable[Any]:
        """Returns what the value holds."""
        if isinstance(value, torch.Tensor) and _is_plain(value):
            saved.tensors.append(self._save_tensor(value))
            saved.rest.append((value.dtype, value.shape, value.device))
            saved.nbytes += value.nbytes
        elif value is None or isinstance(value, _BY_VALUE):
            saved.rest.append(repr(value) if isinstance(value, float | np.generic) else value)
        elif isinstance(value, tuple):
            saved.rest.append(len(value))
            return value
        elif id(value) in self._apart:
            saved.rest.append(id(value))
        elif isinstance(value, torch.ScriptObject):  # each read makes another wrapper for it
            saved.rest.append(hash(value))
        elif id(value) in self._seen:
            saved.rest.append(type(value))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            saved.rest.append((value.shape, value.dtype, data := value.tobytes()))
            saved.nbytes += value.nbytes
            if not value.dtype.hasobject:
                copy = np.frombuffer(data, value.dtype).reshape(value.shape)
                saved.undo.append(functools.partial(np.copyto, value, copy))
        elif isinstance(value, dict | list | set | deque) and not _is_frozen(value):
            self._seen.add(id(value))
            items = list(value.items() if isinstance(value, dict) else value)
            saved.rest.append((type(value), len(items)))
            saved.undo.append(functools.partial(_refill, value, items))
            return items
        elif is_open(value) and (self._opens_modules or not isinstance(value, nn.Module)):
            self._seen.add(id(value))
            saved.modules += [value] if isinstance(value, nn.Module) else []
            saved.rest.append(type(value))
            return [vars(value)]
        else:
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                saved.generators.append(value)
            elif kind := _opaque_type(value):
                saved.opaque.append(kind)
            saved.rest.append(id(value))
            saved.undo.append(lambda: value)  # keeps it, and so its id, alive
        return ()

    def _save_tensor(self, tensor: torch.Tensor) -> SavedTensor:
        data, version = tensor.detach(), version_of(tensor)
        if is_broadcast(data):  # it cannot be written to
            return SavedTensor(tensor, data, version, None)
        copied = self._room_bytes >= 0 and data.nbytes <= _SMALL_BYTES
        if not (copied or isinstance(tensor, nn.Parameter)) and data.nbytes <= self._room_bytes:
            self._room_bytes -= data.nbytes
            copied = True
        return SavedTensor(tensor, data, version, self._copy(data) if copied else None)

    def _copy(self, data: torch.Tensor) -> torch.Tensor:
        """A queue of actions is the rows of one tensor, which is then copied only once."""
        storage = data.untyped_storage()
        if not data.nbytes < storage.nbytes() <= _SMALL_BYTES or data.is_conj() or data.is_neg():
            return data.clone()
        if (key := (storage.data_ptr(), data.dtype)) not in self._wholes:
            self._wholes[key] = None  # it may be the only part that is kept
            return data.clone()
        if (whole := self._wholes[key]) is None:
            count = storage.nbytes() // data.element_size()
            whole = self._wholes[key] = data.as_strided((count,), (1,), 0).clone()
        return whole.as_strided(data.shape, data.stride(), data.storage_offset())


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written to, where PyTorch counts that."""
    return 0 if tensor.is_inference() else tensor._version


def is_broadcast(tensor: torch.Tensor) -> bool:
    steps = tensor.stride()
    return 0 in steps and any(n > 1 and not s for n, s in zip(tensor.shape, steps, strict=True))


def _is_plain(value: torch.Tensor) -> bool:
    return (
        type(value) in (torch.Tensor, nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def _opaque_type(value: object) -> type | None:
    """None for code, and for PyTorch's own objects."""
    held = value.__self__ if isinstance(value, BuiltinMethodType) else value
    is_code = isinstance(held, type | ModuleType | FunctionType | MethodType)
    is_known = held is None or held is MISSING or type(held).__module__.split(".")[0] == "torch"
    return None if is_code or is_known else type(held)


def _is_frozen(container: object) -> bool:
    return type(container).__module__.startswith("torch.fx")


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _same_values(one: SavedTensor, other: SavedTensor) -> bool:
    if one.copy is None and other.copy is None and one.same_memory(other):
        return one.version == other.version
    a, b = (each.data if each.copy is None else each.copy for each in (one, other))
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
