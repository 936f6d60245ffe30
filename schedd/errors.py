"""The error that an operator can mend, and help with wording it."""

import sys
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

_FRAMEWORKS = {"schedd", "numpy", "torch", "transformers", "huggingface_hub", "onnx", "onnxruntime"}


class ScheddError(Exception):
    """Its message names the cause and what to do. The command line shows it with no traceback."""


class DeviceError(ScheddError):
    """The driver or TensorRT failed a call. In a run, the inputs may be to blame."""


class Undeliverable(ValueError):
    """A message cannot be sent, and the connection is as it was."""


def users_line(error: BaseException) -> str | None:
    """The last place that led to it outside Python, schedd and the frameworks."""
    place = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        package, file = str(frame.f_globals.get("__name__")).split(".")[0], frame.f_code.co_filename
        if not (package in _FRAMEWORKS or package in sys.stdlib_module_names or "<" in file):
            place = f"{Path(file).name}:{line}"
    return place


def one_line(error: BaseException) -> str:
    """What a model or a framework raised, in place of a traceback."""
    said = " ".join(str(error).split())
    if isinstance(error, SystemExit):
        said = f"a model must not exit, or parse a command line; got exit({error.code!r})"
    elif isinstance(error, ModuleNotFoundError):
        said += ": install it in schedd's environment"
    text, place = f"{type(error).__name__}: {said}".removesuffix(": "), users_line(error)
    return f"{text} [{place}]" if place else text


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest right one, or else all of them."""
    names = list(choices)
    if nearest := get_close_matches(wrong.lower(), names, n=1):
        return f"did you mean '{nearest[0]}'?"
    return f"choose from {', '.join(names)}" if names else "there are none"
