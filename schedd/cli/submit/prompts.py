"""Makes a streaming job from a command line, on which text and files stand side by side."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from schedd.cli.common.key_values import assignment
from schedd.cli.submit.inputs import is_named, read_inputs
from schedd.errors import ScheddError
from schedd.tensors import Signature

_NOT_A_WORD = re.compile(r"-|\w+=\S*|\S+\.(jpe?g|png|npy|npz|json)", re.IGNORECASE)


def read_job(
    arguments: Sequence[str], settings: Sequence[str], signature: Signature
) -> dict[str, Any]:
    """Its tensors and parameters. Nothing that may have been meant otherwise joins the prompt."""
    files = [each for each in arguments if is_named(each, signature) or _is_file(each)]
    if files and not signature.inputs:
        raise ScheddError(
            f"{files[0]} is a file, and this workload takes none. To send its content as the "
            "prompt, give - and put it on stdin; to send its name, quote the whole prompt or use "
            "--set prompt=TEXT"
        )
    inputs = read_inputs(files, signature)
    if isinstance(inputs, bytes):
        raise ScheddError("a workload that streams takes its tensors as .npy, .npz or .json")
    given = [*inputs.items(), *map(assignment, settings)]
    if words := [each for each in arguments if each not in files]:
        given.append(("prompt", _prompt(words)))
    names = [name for name, _ in given]
    for name in (name for name in names if names.count(name) > 1):
        raise ScheddError(f"{name!r} is given twice")
    return dict(given)


def _is_file(argument: str) -> bool:
    """A plain word is text, whatever this folder holds."""
    is_path = "." in argument or "/" in argument
    return is_path and os.path.isfile(argument)  # noqa: PTH113  (pathlib's raises on a long text)


def _prompt(words: Sequence[str]) -> str:
    if len(words) == 1:
        return sys.stdin.read() if words[0] == "-" else words[0]
    for word in filter(_NOT_A_WORD.fullmatch, words):
        raise ScheddError(
            f"{word!r} would be sent as a word of the prompt. If it is one, quote the whole "
            "prompt. A parameter needs --set, a file must exist, and - stands alone"
        )
    return " ".join(words)
