"""CUDA kernels. They state no sizes, so the launch is guessed as one thread for each element."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from schedd.cli.inspection.draft import Draft
from schedd.config.kernel import KernelConfig
from schedd.devices import DeviceRecord
from schedd.errors import ScheddError
from schedd.runtimes.base import Source
from schedd.runtimes.kernels.build import build
from schedd.runtimes.kernels.cubin import Entry
from schedd.tensors import TensorSpec

_ELEMENTS, _THREADS = 4096, 256
_POINTER_BYTES = 8
_C_TYPES = {
    "float": "float32", "double": "float64", "half": "float16", "__half": "float16",
    "bool": "bool", "char": "int8", "short": "int16", "long": "int64", "size_t": "uint64",
    "int": "int32", "unsigned": "int32",
    **{f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip


class _Parameter(NamedTuple):
    name: str
    dtype: str
    role: str  # "input", "output" or "scalar"


def inspect(source: Source, gpu: DeviceRecord | None) -> Draft:
    assert gpu is not None
    path = Path(source.folder, source.model)
    chosen = {key: v for key, v in (source.kernel or {}).items() if key in ("entry", "arch")}
    launch = KernelConfig.model_construct(grid=(1, 1, 1), block=(1, 1, 1), outputs={}, **chosen)
    _, entry = build(path, launch, gpu.capability)
    parameters = _declared(path, entry) or _by_size(entry, list(source.inputs))
    count = next((math.prod(spec.shape) for spec in source.inputs.values()), _ELEMENTS)
    block = entry.required_block or (min(_THREADS, entry.max_threads or _THREADS),)

    draft = Draft(dict(source.inputs))
    draft.settings["kernel", "grid"] = math.ceil(count / math.prod(block))
    draft.settings["kernel", "block"] = list(block)
    draft.guesses["kernel", "grid"] = (
        f"one thread for each of {count} elements. Check every size and argument against the "
        "kernel before it runs"
    )
    arguments: list[Any] = []
    for name, dtype, role in parameters:
        if role == "input":
            draft.inputs.setdefault(name, TensorSpec(dtype, (count,)))
        elif role == "output":
            draft.settings["kernel", "outputs", name] = {"dtype": dtype, "shape": [count]}
        arguments.append({dtype: _scalar(dtype, count)} if role == "scalar" else name)
    draft.settings["kernel", "args"] = arguments
    return draft


def _declared(path: Path, entry: Entry) -> list[_Parameter] | None:
    """From the source, where it has the kernel's parameters in plain C types."""
    if path.suffix.lower() != ".cu":
        return None
    text = re.sub(r"//[^\n]*|/\*.*?\*/", " ", path.read_text(errors="replace"), flags=re.DOTALL)
    for name, listed in re.findall(r"(\w+)\s*\(([^(){};]*)\)\s*\{", text):
        if entry.name == name or entry.name.startswith(f"_Z{len(name)}{name}"):
            found = [p for each in listed.split(",") if (p := _parameter(each))]
            whole = len(found) == len(entry.parameter_bytes)
            return found if whole and any(p.role == "output" for p in found) else None
    return None


def _parameter(declaration: str) -> _Parameter | None:
    *words, name = re.findall(r"\w+", declaration) or [""]
    if not (dtype := next((_C_TYPES[word] for word in _C_TYPES if word in words), None)):
        return None
    pointee, pointer, _ = declaration.partition("*")
    role = "scalar" if not pointer else "input" if "const" in pointee.split() else "output"
    return _Parameter(name, f"u{dtype}" if "unsigned" in words else dtype, role)


def _by_size(entry: Entry, declared: list[str]) -> list[_Parameter]:
    """Takes whatever has a pointer's size for one, and the last of those for the output."""
    sizes = entry.parameter_bytes
    pointers = [index for index, size in enumerate(sizes) if size == _POINTER_BYTES]
    if not pointers or set(sizes) - {1, 2, 4, _POINTER_BYTES}:
        raise ScheddError(f"{entry.name} should take pointers and scalars, but takes {sizes} bytes")
    names = dict(zip(pointers[:-1], declared, strict=False))
    return [
        _Parameter("output", "float32", "output")
        if index == pointers[-1]
        else _Parameter(names.get(index, f"input_{index}"), "float32", "input")
        if index in pointers
        else _Parameter("", f"int{8 * size}", "scalar")
        for index, size in enumerate(sizes)
    ]


def _scalar(dtype: str, count: int) -> bool | int | float:
    """A wide integer is most often the count."""
    if dtype == "bool":
        return False
    return 1.0 if dtype.startswith("float") else count if dtype.endswith(("32", "64")) else 1
