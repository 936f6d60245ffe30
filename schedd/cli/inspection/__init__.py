"""What can be told of a model without serving it. Each runtime has a namesake here.

Each has `inspect(source: Source, gpu: DeviceRecord | None) -> Draft`, and is imported only when
it is needed, as it loads a framework.
"""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path

from schedd import toml_lines
from schedd.cli.inspection.draft import Draft
from schedd.config.models import BUILTIN, MODEL_FORMS, SCRIPT_SUFFIXES, is_file, runtime_for
from schedd.devices import DeviceRecord
from schedd.errors import ScheddError, one_line, users_line
from schedd.runtimes.base import Source
from schedd.system.terminal import stdout_to_stderr
from schedd.tensors import Specs

STATE_THEIR_INPUTS = (".onnx", ".pt2")
READABLE = (*STATE_THEIR_INPUTS, *SCRIPT_SUFFIXES)  # a trace states them, and a script does not


def inspect_model(source: Source, gpu: DeviceRecord | None, *, afar: bool = False) -> Draft:
    """`afar` is for a GPU that is not here. `source.inputs` are kept, if the model allows them."""
    runtime = runtime_for(source.model)
    if runtime is None or source.model.startswith(("aggressor:", BUILTIN)):
        raise ScheddError(f"no runtime loads it: give {MODEL_FORMS}")
    if is_file(source.model) and not Path(source.folder, source.model).is_file():
        raise ScheddError("there is no such file")
    if gpu is None and runtime.extra in ("kernels", "tensorrt"):
        raise ScheddError("it runs only on a GPU: give --record NAME to write for another machine")
    if afar and runtime.extra == "tensorrt":  # it opens only there, where it states its inputs
        return Draft(dict(source.inputs))
    with explained(runtime.extra), stdout_to_stderr():  # a factory may print
        module = importlib.import_module(f"{__name__}.{runtime.module.split('.')[2]}")
        draft: Draft = module.inspect(source, gpu)
        return draft


def stated_inputs(source: Source) -> Specs:
    """At their largest. No factory is called and nothing is downloaded. Raises ScheddError."""
    if not source.model.lower().endswith(READABLE):
        if not source.inputs:
            raise ScheddError("the config declares no inputs")
        return source.inputs
    draft = inspect_model(source, None)
    for _, name in draft.guesses:
        key = toml_lines.key("inputs", name)
        raise ScheddError(f"input {name!r} has free dimensions, so give its shape in {key}")
    return draft.inputs


@contextlib.contextmanager
def explained(extra: str) -> Iterator[None]:
    try:
        yield
    except ScheddError:
        raise
    except (Exception, SystemExit) as error:  # frameworks and factories raise what they like
        if isinstance(error, ModuleNotFoundError) and not users_line(error):
            raise ScheddError(f"{error}: install schedd with its [{extra}] extra") from None
        raise ScheddError(f"cannot be read: {one_line(error)}") from None
