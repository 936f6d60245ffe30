"""The places where a PyTorch model can keep something from one run to the next."""

import functools
import inspect
import queue
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributions import Distribution

MISSING = object()
UNREADABLE = object()  # an object of a TorchScript class that only its file defines
_PLAIN_LIBRARY_TYPES = (nn.Module, SimpleNamespace, Distribution, queue.Queue)


class Attribute(NamedTuple):
    owner: Any  # a module, a dict of names, a closure's cell, or an object with slots
    key: str

    def get(self) -> Any:
        if (table := self._table()) is not None:
            return table.get(self.key, MISSING)
        try:
            return getattr(self.owner, self.key, MISSING)
        except ValueError:  # an empty cell
            return MISSING
        except RuntimeError:
            return UNREADABLE

    def set(self, value: Any) -> None:
        table = self._table()
        if table is not None and value is MISSING:
            table.pop(self.key, None)
        elif table is not None:
            table[self.key] = value
        elif self.is_scripted and value is not UNREADABLE:
            setattr(self.owner, self.key, value)
        elif value is UNREADABLE or value is self.get():  # it may be read-only
            return
        elif value is MISSING:
            delattr(self.owner, self.key)
        else:
            setattr(self.owner, self.key, value)

    @property
    def is_scripted(self) -> bool:
        return isinstance(self.owner, torch.jit.ScriptModule)

    def _table(self) -> dict[str, Any] | None:
        if isinstance(self.owner, dict):
            return self.owner
        if self.is_scripted or not isinstance(self.owner, nn.Module):
            return None
        registered = self.owner._buffers, self.owner._parameters
        return next((table for table in registered if self.key in table), vars(self.owner))


class Owners:
    """A module and its submodules. For another callable, all the user's objects that it reaches.

    Those are its attributes, its closure and the globals that it names, and theirs in turn.
    """

    def __init__(self, root: Any) -> None:
        self._by_path: list[tuple[str, Any]] = []
        self.ids: set[int] = set()
        self._homes: set[str] = set()  # the Python modules whose globals count
        pending = deque([("", root)])
        while pending:
            pending += self._visit(*pending.popleft())
        self.ids = {id(owner) for _, owner in self._by_path}

    @property
    def modules(self) -> list[nn.Module]:
        return [owner for _, owner in self._by_path if isinstance(owner, nn.Module)]

    def attributes(self) -> dict[str, Attribute]:
        """As they are now, by dotted name."""
        found: dict[str, Attribute] = {}
        for path, owner in self._by_path:
            for key, attribute in self._attributes_of(owner):
                name = f"{path}.{key}".lstrip(".")
                while name in found:  # a function and the object that it is bound to share a path
                    name += "'"
                found[name] = attribute
        return found

    def script_classes_written(self) -> set[str]:
        """TorchScript's classes, other than modules, whose fields its code assigns to."""
        scripts = [each._c for each in self.modules if isinstance(each, torch.jit.ScriptModule)]
        methods = (each._get_method(name) for each in scripts for name in each._method_names())
        written = {
            str(owner.type())
            for graph in (method.inlined_graph for method in methods)
            for node in graph.findAllNodes("prim::SetAttr")
            if (owner := node.inputsAt(0)).node().kind() != "prim::CreateObject"
        }
        return written - {str(each._type()) for each in scripts}

    def _visit(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Returns what it leads to."""
        if id(value) in self.ids:
            return []
        if isinstance(value, nn.Module):
            inside = [(p, m) for p, m in value.named_modules(prefix=path) if id(m) not in self.ids]
            self._by_path += inside
            self.ids.update(id(module) for _, module in inside)
            return []
        if isinstance(value, MethodType):
            return [(path, value.__self__), (path, value.__func__)]
        if isinstance(value, dict | list | tuple):
            self.ids.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(f"{path}.{k}", v) for k, v in items if not isinstance(v, str | int | float)]
        if is_library(_home(value)):
            wrapped = callable(value) and inspect.getattr_static(value, "__wrapped__", None)
            if not isinstance(value, SimpleNamespace | functools.partial):
                return [(path, wrapped)] if wrapped else []  # as `torch.no_grad()` leaves it
        elif not (isinstance(value, FunctionType) or is_open(value) or _slots(value)):
            return []
        self.ids.add(id(value))
        self._by_path.append((path, value))
        if not path:
            self._homes.add(_home(value))
        found = [(f"{path}.{key}", each.get()) for key, each in self._attributes_of(value)]
        found = [(name.lstrip("."), each) for name, each in found]
        if isinstance(value, functools.partial):
            found.append((path, value.func))
        elif callable(value) and not path:
            found.append((path, type(value).__call__))
        return found

    def _attributes_of(self, owner: Any) -> Iterator[tuple[str, Attribute]]:
        if isinstance(owner, nn.Module):
            keys = [*owner._buffers.keys(), *owner._parameters.keys()]
            if isinstance(owner, torch.jit.ScriptModule):
                kind: Any = torch._C.ConcreteModuleType.from_jit_type(owner._c._type())
                keys += kind.get_attributes()
            else:
                keys += (key for key in vars(owner) if key not in ("_buffers", "_parameters"))
            yield from ((key, Attribute(owner, key)) for key in dict.fromkeys(keys))
            return
        yield from ((key, Attribute(vars(owner), key)) for key in _dict_of(owner) or ())
        yield from ((key, Attribute(owner, key)) for key in _slots(owner))
        if isinstance(owner, functools.partial):
            yield from ((key, Attribute(owner, key)) for key in ("args", "keywords"))
        if isinstance(owner, FunctionType):
            cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
            yield from ((key, Attribute(cell, "cell_contents")) for key, cell in cells)
            if owner.__defaults__:
                yield "__defaults__", Attribute(owner, "__defaults__")
            if _home(owner) in self._homes:
                named = sorted(_names(owner.__code__) & owner.__globals__.keys())
                yield from ((key, Attribute(owner.__globals__, key)) for key in named)


def is_open(value: object) -> bool:
    """Whether to look into it. Python's and PyTorch's own objects lead to the whole process."""
    return _dict_of(value) is not None and (
        not is_library(type(value).__module__) or isinstance(value, _PLAIN_LIBRARY_TYPES)
    )


def attribute_names(value: object) -> list[str]:
    return [*(_dict_of(value) or ()), *_slots(value)]


def _dict_of(value: object) -> dict[str, Any] | None:
    """A proxy's `__getattr__` may answer anything, or load a library, so it is not asked."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) and not isinstance(value, type) else None


def _home(value: object) -> str:
    """The Python module with its code. A decorator's `__module__` is that of what it wraps."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return type(value).__module__


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package == "torch"


def _slots(value: object) -> list[str]:
    slotted = (vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind))
    return [n for table in slotted for n, each in table.items() if inspect.ismemberdescriptor(each)]


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
