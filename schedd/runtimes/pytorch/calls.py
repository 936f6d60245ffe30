"""Finds how to call what a factory made. Python code does not say, so trial runs have to show."""

import asyncio
import inspect
import logging
import re
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from schedd.errors import ScheddError, suggest
from schedd.runtimes.pytorch.arguments import Layout, layouts, signature_of, spellings
from schedd.tensors import Specs

log = logging.getLogger(__name__)
Served = TypeVar("Served")
Kind = Literal["tensors", "CPU tensors", "NumPy arrays"]
_POLICY_METHODS = ("infer", "select_action")  # openpi's and LeRobot's
_WANTS_AUTOGRAD = re.compile("inference (tensor|mode)|require grad|InferenceMode", re.I)


class Entry(NamedTuple):
    """Something to call."""

    name: str
    function: Any  # a module stands for its `forward`, since calling it also runs its hooks

    @property
    def is_module(self) -> bool:
        return isinstance(self.function, nn.Module)

    @property
    def code(self) -> Any:
        return self.function.forward if self.is_module else self.function


def entries(made: Any) -> list[Entry]:
    """Likeliest first. A policy's `forward` often computes its loss."""
    found = [(name, getattr(made, name, None)) for name in _POLICY_METHODS]
    methods = [Entry(name, each) for name, each in found if callable(each)]
    if isinstance(made, torch.jit.ScriptModule):
        return [Entry("forward", made), *methods] if made._c._has_method("forward") else methods
    if isinstance(made, nn.Module):
        if getattr(made.forward, "__func__", None) is not nn.Module.forward:
            return [Entry("forward", made), *methods]
        has_call = type(made).__call__ is not nn.Module.__call__  # as Ultralytics' YOLO has
        return [*methods, Entry("__call__", made.__call__)] if has_call else methods
    name = getattr(made, "__name__", type(made).__name__)
    return [*methods, Entry(name, made)] if callable(made) else methods


class Call:
    """One way of calling an entry with a job's inputs."""

    def __init__(self, entry: Entry, layout: Layout, kind: Kind, *, autograd: bool = False) -> None:
        self.entry, self.layout, self.kind, self.autograd = entry, layout, kind, autograd
        self.keys: set[str] = set()  # which the code must not look for in vain in a first trial
        self.error: Exception | None = None
        self.has_worked = self.entered_script = False
        self._runner = asyncio.Runner()  # it makes its loop when first used

    def run(self, inputs: dict[str, Any]) -> Any:
        if self.has_worked:
            return self._call(inputs, dict)
        try:
            with warnings.catch_warnings(action="ignore"):  # they may be of a wrong guess
                result = self._call(inputs, lambda items: _Watched(items, self.keys))
        except Exception as error:
            self.error = self.error or error
            raise
        self.has_worked, self.keys = True, set()
        return result

    def __str__(self) -> str:
        return f"{self.entry.name}({self.layout}) with {self.kind}"

    def _call(self, inputs: dict[str, Any], table: Callable[[Any], Any]) -> Any:
        if not self.autograd:
            return self._pass(inputs, table)
        with torch.inference_mode(False):
            return self._pass(inputs, table)

    def _pass(self, inputs: dict[str, Any], table: Callable[[Any], Any]) -> Any:
        if self.autograd or not self.entry.is_module:
            inputs = {name: self._own_copy(value) for name, value in inputs.items()}
        args, kwargs = self.layout.filled(inputs, table)
        try:
            result = self.entry.function(*args, **kwargs)
            return self._runner.run(result) if inspect.iscoroutine(result) else result
        except (RuntimeError, torch.jit.Error) as error:
            if "TorchScript interpreter" not in str(error):
                raise
            self.entered_script = True
            # Its text is two tracebacks, and then the cause.
            cause = re.split(r"^[\w.]+(?:Error|Exception): ", str(error), flags=re.M)[-1]
            raise RuntimeError(cause.strip()) from None

    def _own_copy(self, value: Any) -> Any:
        """The code may keep it where schedd does not look, and the next job fills this memory."""
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.clone() if self.kind == "tensors" else value.to("cpu", copy=True)
        return copy.numpy() if self.kind == "NumPy arrays" else copy


class _OtherSpelling(KeyError):
    pass


class _Watched(dict[str, Any]):
    """Code that falls back on `obs.get("images", {})` would run, and never see `images.top`."""

    def __init__(self, items: Any = (), keys: set[str] | None = None) -> None:
        super().__init__(items)
        self._keys = keys or set()

    def __contains__(self, key: object) -> bool:
        if not (found := super().__contains__(key)) and key in self._keys:
            raise _OtherSpelling(key)
        return found

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key) if self.__contains__(key) else default


def first_that_works(
    made: Any, inputs: Specs, device: torch.device, serve: Callable[[Call], Served]
) -> Served:
    """`serve` runs trials, and leaves the model as it was if they fail."""
    pending, failed = deque(_calls(made, inputs, device)), list[tuple[Call, Exception]]()
    if not pending:
        raise _unfit(entries(made)[0], inputs)
    while pending:
        call = pending.popleft()
        try:
            served = serve(call)
        except Exception as error:
            if call.has_worked or call.error is None:
                raise
            for each in (error, call.error):  # or their frames would hold the run's memory
                traceback.clear_frames(each.__traceback__)
            if isinstance(call.error, _OtherSpelling):
                pending.append(Call(call.entry, call.layout, call.kind, autograd=call.autograd))
            elif _WANTS_AUTOGRAD.search(str(call.error)) and not call.autograd:
                pending.appendleft(Call(call.entry, call.layout, call.kind, autograd=True))
                pending[0].keys = call.keys
            else:
                failed.append((call, error))
            continue
        if call.kind == "CPU tensors":
            log.warning("its weights are on the CPU: have its factory move them to the GPU")
        return served
    call, error_of_trial = max(failed, key=lambda each: _progress(each[0]))
    if call is failed[0][0] and call.entry.is_module and not call.layout.nests:
        raise error_of_trial
    raise ScheddError(f"called as {call}, {error_of_trial}") from call.error


def _calls(made: Any, inputs: Specs, device: torch.device) -> Iterator[Call]:
    for entry in entries(made):
        signature = signature_of(entry.code)
        # NumPy goes first: PyTorch refuses an array, but NumPy takes a tensor and may answer amiss.
        kinds: list[Kind] = ["NumPy arrays", "tensors"]
        annotations = " ".join(str(each.annotation) for each in signature.parameters.values())
        if "Tensor" in annotations and "ndarray" not in annotations.lower():
            kinds.reverse()
        if device.type != "cpu":
            kinds.append("CPU tensors")
        for layout in layouts(signature, inputs, observes=entry.name in _POLICY_METHODS):
            for kind in ["tensors"] if entry.is_module else kinds:
                call = Call(entry, layout, kind)  # type: ignore[arg-type]
                call.keys = spellings(inputs)
                yield call


def _progress(call: Call) -> tuple[object, ...]:
    """How far it came before it failed. The one that came furthest has the error that matters."""
    assert call.error is not None
    places, frames = [], call.error.__traceback__
    while frames:
        if frames.tb_frame.f_code.co_filename != __file__:
            places.append(frames.tb_lasti)
        frames = frames.tb_next
    is_policy = call.entry.name in _POLICY_METHODS
    return is_policy, call.entered_script, places, isinstance(call.error, KeyError)


def _unfit(entry: Entry, inputs: Specs) -> ScheddError:
    signature = signature_of(entry.code)
    names = [name for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD]
    stray = next((name for name in inputs if name not in names), None)
    fix = f"it has no {stray!r}; {suggest(stray, names)}" if stray else "declare each of those"
    return ScheddError(f"inputs: {entry.name} takes ({', '.join(names)}), but {fix}")
