"""What each worker would import first, and so which workers can be forked from one server."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from schedd.config.models import BUILTIN, runtime_for
from schedd.daemon.workers.specs import WorkerSpec
from schedd.runtimes.base import Source

_CUDA = "schedd.worker.cuda.runner"
_TORCH, _DYNAMO = "schedd.runtimes.pytorch.runtime", "torch._dynamo"
# What using each library comes to import. Workers share as much as their lists begin with.
_LIBRARIES = {
    "transformers": (
        _DYNAMO,
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
    ),
    "torchvision": (_DYNAMO, "torchvision"),
}


class Imports(NamedTuple):
    """The cores and the environment count, since libraries read them as they are imported."""

    cores: tuple[int, ...]
    environment: tuple[tuple[str, str], ...]
    modules: tuple[str, ...]

    @classmethod
    def of(cls, spec: WorkerSpec, modules: tuple[str, ...]) -> "Imports":
        return cls(spec.cores, tuple(sorted(spec.environment.items())), modules)

    def first(self, count: int) -> "Imports":
        return self._replace(modules=self.modules[:count])


def imports_of(spec: WorkerSpec) -> Imports:
    """Blocks. Only the first model or step counts, since its code runs before the others load."""
    source = next(iter(spec.loads.values())).source.parts[0]
    modules = dict.fromkeys([*([] if spec.cores else [_CUDA]), *_modules_of(source)])
    return Imports.of(spec, tuple(modules))


def share(workers: Sequence[Imports]) -> dict[Imports, Imports]:
    """The server of each worker that can share one. None imports what a worker would not."""
    servers: dict[Imports, Imports] = {}
    for count in range(max((len(each.modules) for each in workers), default=0), -1, -1):
        rest = [each for each in workers if each not in servers and len(each.modules) >= count]
        users = Counter(each.first(count) for each in rest)
        servers |= {each: each.first(count) for each in rest if users[each.first(count)] > 1}
    return servers


def _modules_of(source: Source) -> list[str]:
    runtime = runtime_for(source.model)
    assert runtime is not None  # the config was checked
    if source.model.startswith("python:"):
        used = set(_leading_imports(source))
        return [_TORCH, *(m for name in _LIBRARIES if name in used for m in _LIBRARIES[name])]
    if source.model.startswith(BUILTIN):
        return [_TORCH]
    if source.model.startswith("hf:"):
        return [_TORCH, *_LIBRARIES["transformers"], runtime.module]
    return [_TORCH, _DYNAMO] if runtime.module == _TORCH else [runtime.module]


def _leading_imports(source: Source) -> Iterator[str]:
    """The packages that a factory's module imports before any code of its own runs.

    That code may prepare a later import, as by setting HF_HOME.
    """
    parts = source.model.removeprefix("python:").partition(":")[0].split(".")
    for node in _statements(parts, [*sys.path, source.folder]):
        match node:
            case ast.Expr(ast.Constant()):  # a docstring
                names = []
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(str(module), level=0):
                names = [module]
            case _:
                return
        for package in (name.partition(".")[0] for name in names):
            beside = Path(source.folder, package)
            if package == parts[0] or beside.is_dir() or beside.with_suffix(".py").is_file():
                return
            yield package


def _statements(parts: Sequence[str], roots: Sequence[str]) -> list[ast.stmt]:
    """Those of a module's packages, and then its own."""
    for root in roots:
        packages = [Path(root, *parts[: n + 1], "__init__.py") for n in range(len(parts))]
        module = Path(root, f"{'/'.join(parts)}.py")
        try:
            if packages[-1].is_file() or module.is_file():
                files = filter(Path.is_file, [*packages, module])
                return [node for file in files for node in ast.parse(file.read_bytes()).body]
        except (OSError, SyntaxError, ValueError, RecursionError):  # its worker says what is wrong
            break
    return []
