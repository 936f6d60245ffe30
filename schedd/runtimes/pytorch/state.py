"""What a run changes in a PyTorch module or a callable, kept for each client apart.

Trial runs show which attributes are state. One that every run writes is, unless it is a tensor
whose old values no run reads, such as a scratch buffer. One that only the first run writes is a
cache, unless the results depend on it.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from schedd.errors import ScheddError
from schedd.runtimes.base import InnerState
from schedd.runtimes.pytorch.attributes import UNREADABLE, Attribute, Owners, is_library
from schedd.runtimes.pytorch.results import is_number
from schedd.runtimes.pytorch.snapshot import Saved, Snapshot, is_broadcast, version_of

Trial = Callable[[int], object]  # runs the module on the sample with this seed, for its results
_Values = dict[str, Saved]
_ROOM_BYTES = 256 << 20  # for copies of large buffers, which may be a quantised model's weights
_NO_COPIES = -1
_ABSENT = Saved()
_LITTLE_BYTES, _LITTLE_PARTS = 4096, 64  # what is cheap to keep at every step
_OF_EVERY_MODULE = vars(nn.Module()).keys()
_OVERWRITES = ("copy_", "zero_", "fill_")


class ModuleState(InnerState):
    def __init__(self, root: Any, trial: Trial) -> None:
        """`root` is a module, or any other callable, which is then never captured."""
        self._owners = Owners(root)
        if any(isinstance(each, LazyModuleMixin) for each in self._owners.modules):
            trial(0)  # it has no weights until then
        self._is_module = isinstance(root, nn.Module)
        self._attributes: dict[str, Attribute] = {}
        self._kept: dict[int, _Values] = {}
        self._held: list[_Values] = []
        self._captured = False
        self._just_saved: int | None = None
        self._inner_modules_change = False
        initial = self._save_all(_ROOM_BYTES)
        self.opaque = _opaque(initial | {"itself": Snapshot(self._owners.ids).save(root)})
        try:
            changed, state = self._find(trial, initial)
        except Exception:
            self._put_back(initial, self._changed(initial, self._save_all(_NO_COPIES)))
            raise
        self.names = tuple(state)
        if state and not self._is_module:
            state = [*state, *self._beside(state, initial)]
        self._as_saved = {name: initial.get(name, _ABSENT) for name in changed}
        self._initial = {name: initial.get(name, _ABSENT) for name in state}
        self.restore(None)
        tensors = [each.data for saved in self._initial.values() for each in saved.tensors]
        addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self._fixed = len(addresses) == len(tensors) and not any(map(is_broadcast, tensors))
        self._fixed &= self._is_module
        self._devices = {tensor.device.type for tensor in tensors}

    def restore(self, index: int | None) -> None:
        # A client that steps alone finds the model as its last step left it.
        if index is None or index != self._just_saved:
            self._restore(self._initial if index is None else self._kept[index])
        self._just_saved = None

    def save(self, index: int) -> None:
        snapshot = Snapshot(self._owners.ids, opens_modules=self._inner_modules_change)
        self._kept[index] = {n: snapshot.save(self._attributes[n].get()) for n in self._initial}
        self._just_saved = index

    def generators(self) -> list[Any]:
        """The generators of random numbers that the module holds."""
        return [each for saved in self._save_all(_NO_COPIES).values() for each in saved.generators]

    def undo_trials(self) -> None:
        """Its caches too."""
        self._restore(self._as_saved)

    def note_trial(self) -> None:
        self._fixed &= not self._reshaped(self._save(self.names, _NO_COPIES))

    def after_run(self) -> None:
        """A graph knows only the tensors that were there at first, so new values go into those."""
        if not (self.names and self._fixed):
            return
        now = self._save(self.names, _NO_COPIES)
        if changed := self._reshaped(now):
            if self._captured:
                raise ScheddError(f"{changed[0]} is no longer as it was when it was captured")
            return
        moves = [
            (first, latest.data.clone())  # it may be another of the first ones
            for name, saved in self._initial.items()
            for first, latest in zip(saved.tensors, now[name].tensors, strict=True)
            if not first.same_memory(latest)
        ]
        for first, values in moves:
            first._replace(copy=values).restore()
        for name, saved in self._initial.items():
            self._attributes[name].set(saved.restore_objects())

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        if self.names and not (self._fixed and self._devices == {"cuda"}):
            raise ScheddError(
                f"its state in {', '.join(self.names)} is more than GPU tensors of fixed shapes"
            )
        yield
        self._captured = True
        # The graph reads the module's caches, which a run at another shape would free.
        self._held.append(self._save_all(_NO_COPIES))

    def _find(self, trial: Trial, initial: _Values) -> tuple[list[str], list[str]]:
        """The attributes that runs change, and those of them that are state."""
        with self._watching_modules(initial):
            trial(0)
        changed = self._changed(initial, self._save_all(_NO_COPIES))
        after_one = self._save(changed)
        reads = _Reads(each.data for saved in after_one.values() for each in saved.tensors)
        with self._watching_modules(after_one), reads if changed else contextlib.nullcontext():
            trial(1)
        changed += self._changed(initial, self._save_all(_NO_COPIES))
        changed = list(dict.fromkeys(changed))

        def matters(name: str, now: Saved) -> bool:
            was = after_one.get(name, _ABSENT)
            may_be_read = self._attributes[name].is_scripted or reads.has_read(was)
            return not was.untouched(now) and (may_be_read or not was.same_form(now))

        state = [n for n, now in self._save(changed, _NO_COPIES).items() if matters(n, now)]
        if state and not self._is_module:  # a chunk of actions is written only now and then
            state = changed
        if len(state) < len(changed):
            left, fresh = (self._outcome(trial, initial, put, state) for put in (state, changed))
            from_inputs = (
                reads.has_read(was) and not was.same_values(now)
                for name, now in self._save(after_one, _NO_COPIES).items()
                if name not in state and (was := after_one[name]).same_form(now)
            )
            differing = _differing(left, fresh)
            if any(from_inputs):
                state = changed
            elif differing:  # a number that never repeats, as a time does not, proves nothing
                varying = _differing(self._outcome(trial, initial, changed, state), fresh)
                if differing - {n for n in varying if is_number(fresh.get(n, _ABSENT).value)}:
                    state = changed
        unreadable = [n for n, each in self._attributes.items() if each.get() is UNREADABLE]
        if unreadable and (set(unreadable) & set(state) or self._owners.script_classes_written()):
            raise ScheddError(
                f"a run changes an object of a TorchScript class, in {' or '.join(unreadable)}, "
                "which cannot be kept for each client: import that class and load the file in a "
                "python:module:factory"
            )
        for name in state:
            for each in initial.get(name, _ABSENT).tensors:
                if each.copy is None and each.version != version_of(each.tensor):
                    raise ScheddError(
                        f"a run changes {name}, which is too large to keep for each client: make "
                        "it an input and an output, and name them in state"
                    )
        return changed, state

    @contextlib.contextmanager
    def _watching_modules(self, values: _Values) -> Iterator[None]:
        """A state may hold a whole network, as Ultralytics' predictor does. It is slow to save."""
        inner = [module for saved in values.values() for module in saved.modules]
        before = Snapshot(self._owners.ids, _ROOM_BYTES).save(inner)
        yield
        now = Snapshot(self._owners.ids, _NO_COPIES).save(inner)
        self._inner_modules_change |= not before.untouched(now)

    def _outcome(self, trial: Trial, initial: _Values, put: list[str], state: list[str]) -> _Values:
        """A run's results and state, with `put` as they were saved and the same random numbers."""
        self._put_back(initial, put)
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            results = trial(1)
        named = results if isinstance(results, dict) else {"results": results}
        named = named | {"": tuple(self._attributes[name].get() for name in state)}
        return {name: Snapshot(self._owners.ids).save(value) for name, value in named.items()}

    def _beside(self, state: list[str], initial: _Values) -> Iterator[str]:
        """Small values in the objects that hold a state, which a later step may well change."""
        for name, saved in initial.items():
            holder, dot, key = name.rpartition(".")
            small = saved.nbytes <= _LITTLE_BYTES and len(saved.rest) <= _LITTLE_PARTS
            constant = key in _OF_EVERY_MODULE or isinstance(saved.value, nn.Parameter)
            near = any(each.startswith(holder + dot) for each in state)
            if small and near and not constant and name not in state:
                yield name

    def _reshaped(self, now: _Values) -> list[str]:
        return [name for name in self.names if not self._initial[name].same_form(now[name])]

    def _put_back(self, initial: _Values, names: Iterable[str]) -> None:
        self._restore({name: initial.get(name, _ABSENT) for name in names})

    def _changed(self, before: _Values, after: _Values) -> list[str]:
        return [name for name in after if not before.get(name, _ABSENT).untouched(after[name])]

    def _save_all(self, room_bytes: float) -> _Values:
        self._attributes |= self._owners.attributes()
        return self._save(self._attributes, room_bytes)

    def _save(self, names: Iterable[str], room_bytes: float = float("inf")) -> _Values:
        snapshot = Snapshot(self._owners.ids, room_bytes)
        return {name: snapshot.save(self._attributes[name].get()) for name in names}

    def _restore(self, values: _Values) -> None:
        if not values:
            return
        with torch.inference_mode():
            for name, saved in values.items():
                self._attributes[name].set(saved.restore())


class _Reads(TorchFunctionMode):
    """Notes which of these tensors an operator uses before one has overwritten them."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._unused = {_memory(tensor) for tensor in tensors}
        self._read: set[int] = set()

    def has_read(self, saved: Saved) -> bool:
        return not self._read.isdisjoint(_memory(each.data) for each in saved.tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            for index, leaf in enumerate(tree_leaves((args, kwargs))):
                if type(leaf) in (torch.Tensor, nn.Parameter) and _memory(leaf) in self._unused:
                    self._unused.remove(_memory(leaf))
                    whole = leaf.nbytes == leaf.untyped_storage().nbytes()
                    if not (index == 0 and whole and func.__name__ in _OVERWRITES):
                        self._read.add(_memory(leaf))
        return func(*args, **(kwargs or {}))


def _opaque(values: _Values) -> tuple[str, ...]:
    """Python's own come last, as those are mostly locks, paths and the like."""
    kinds = {f"{n} ({kind.__name__})": kind for n, each in values.items() for kind in each.opaque}
    return tuple(sorted(kinds, key=lambda name: is_library(kinds[name].__module__)))


def _differing(one: _Values, other: _Values) -> set[str]:
    return {n for n in one | other if not one.get(n, _ABSENT).same_values(other.get(n, _ABSENT))}


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
