"""Makes a job's inputs from a command line: its files, its texts and its words."""

import difflib
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from schedd.cli.common.key_values import assignment
from schedd.devices.files import naming
from schedd.errors import ScheddError, suggest
from schedd.protocol import input_files, json_encoding
from schedd.protocol.inputs import about_input, may_be_left_out
from schedd.protocol.messages import BadInput, parse_json
from schedd.signature import Signature
from schedd.tensors import Array, TensorSpec, describe

_IMAGES = (".jpg", ".jpeg", ".png")
_KINDS = ".jpg, .png, .wav, .npy, .npz or .json"
_FILE_NAME = re.compile(r"\S+\.(jpe?g|png|wav|npy|npz|json)", re.IGNORECASE)
_NOT_A_WORD = re.compile(rf"-|\w+=\S*|{_FILE_NAME.pattern}", re.IGNORECASE)
_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?"
_NUMBERS = re.compile(rf"\[.*\]|{_NUMBER}(, ?{_NUMBER})*|true|false", re.DOTALL)


def read_job(
    arguments: Sequence[str], settings: Sequence[str], signature: Signature, *, streams: bool
) -> dict[str, Any]:
    """Its inputs and parameters. Nothing that may have been meant otherwise joins the prompt."""
    specs = signature.inputs
    has_text = any(spec.is_text for spec in specs.values())
    takes_files = not all(spec.is_text for spec in specs.values())
    given: list[tuple[str, Any]] = []
    texts: dict[str, list[str]] = {}
    unnamed: list[str] = []
    words: list[str] = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not (equals and name in specs):
            is_file = _is_file(argument) or (takes_files and _FILE_NAME.fullmatch(argument))
            mistyped = (
                equals and " " not in name and difflib.get_close_matches(name, specs, 1, 0.75)
            )
            is_word = (streams or has_text) and not (is_file or mistyped)
            (words if is_word else unnamed).append(argument)
        elif specs[name].is_text:
            texts.setdefault(name, []).append(value)
        elif _NUMBERS.fullmatch(value):
            given.append((name, _from_argument(name, value, signature)))
        else:
            given += _read(Path(value), name, signature, ()).items()
    for name, each in texts.items():
        shape = specs[name].shape
        given += [(name, _in_rows(each, shape))] if shape else [(name, text) for text in each]
    for argument in unnamed:
        _check_is_file(argument, signature, takes_files=takes_files)
        given += _read(Path(argument), None, signature, dict(given)).items()
    for setting in settings:
        name, value = assignment(setting)
        is_text = name in specs and specs[name].is_text
        given.append((name, setting.partition("=")[2] if is_text else value))
    if words:
        given.append((_prompt_name(dict(given), signature, streams), _prompt(words)))
    _check_complete([name for name, _ in given], signature)
    return dict(given)


def _check_is_file(argument: str, signature: Signature, *, takes_files: bool) -> None:
    name, equals, _ = argument.partition("=")
    if equals and signature.inputs and not _is_file(argument):
        raise ScheddError(f"no input is called {name!r}; {suggest(name, signature.inputs)}")
    holds_texts = signature.inputs and argument.lower().endswith((".json", ".npy", ".npz"))
    if not (takes_files or holds_texts) and _is_file(argument):
        named = f"{next(iter(signature.inputs))}=TEXT" if signature.inputs else "--set prompt=TEXT"
        raise ScheddError(
            f"{argument} is a file, and this workload takes none. To send its content as the "
            "prompt, give - and put it on stdin; to send its name, quote the whole prompt or use "
            + named
        )


def _check_complete(names: Sequence[str], signature: Signature) -> None:
    for name in (name for name in names if names.count(name) > 1):
        raise ScheddError(f"{name!r} is given twice")
    if needed := [
        f"{name}={'TEXT' if spec.is_text else 'FILE'} with {signature.describe(name)}"
        for name, spec in signature.inputs.items()
        if name not in names and not may_be_left_out(name, signature)
    ]:
        raise ScheddError(f"an input is missing: give {'; '.join(needed)}")


def _in_rows(texts: list[str], shape: tuple[int, ...]) -> Array:
    """They go along its longest dimension."""
    along = shape.index(max(shape))
    return np.array(texts, object).reshape(
        [-1 if axis == along else 1 for axis in range(len(shape))]
    )


def _from_argument(name: str, value: str, signature: Signature) -> Array | bytes:
    value = f"[{value}]" if "," in value and not value.startswith("[") else value
    try:
        lists = parse_json(
            value.encode(errors="replace"), msgspec.json.Decoder(), f"{name} as JSON"
        )
        array = json_encoding.read_input(name, lists, signature)
        assert isinstance(array, np.ndarray)
        return _batched(array, signature.inputs[name])
    except BadInput as error:
        raise ScheddError(str(error)) from None


def _read(
    path: Path, name: str | None, signature: Signature, taken: Collection[str]
) -> dict[str, Array | bytes]:
    """A picture or a sound stays as it is, for the daemon to decode."""
    with naming(path):
        try:
            match suffix := path.suffix.lower():
                case ".npy" | ".npz":
                    arrays = _by_name(input_files.read_numpy(path.read_bytes()), name, signature)
                    return {n: _converted(n, a, signature) for n, a in arrays.items()}
                case ".json":
                    lists = _by_name(_load_json(path), name, signature)
                    return {n: json_encoding.read_input(n, v, signature) for n, v in lists.items()}
                case ".jpg" | ".jpeg" | ".png" | ".wav":
                    content = path.read_bytes()
                    return {name or _input_for(suffix, signature, taken): content}
        except BadInput as error:
            raise ScheddError(str(error)) from None
        raise ScheddError(f"is not a {_KINDS} file; the model takes {describe(signature.inputs)}")


def _input_for(suffix: str, signature: Signature, taken: Collection[str]) -> str:
    """The one input that is left for a file of this kind."""
    left = {n: spec for n, spec in signature.inputs.items() if not (spec.is_text or n in taken)}
    if len(left) > 1 and suffix == ".wav":
        left = {name: spec for name, spec in left.items() if spec.sample_rate}
    elif len(left) > 1 and suffix in _IMAGES:
        left = {name: spec for name, spec in left.items() if sum(n > 3 for n in spec.shape) > 1}
    if len(left) != 1:
        raise ScheddError(f"say which input it is, as NAME=FILE: {describe(signature.inputs)}")
    return next(iter(left))


def _load_json(path: Path) -> Any:
    document = parse_json(path.read_bytes(), msgspec.json.Decoder(), "JSON")
    match document:
        case {"inputs": dict(inputs), **rest}:  # a request, as the protocol has it
            if rest:
                raise ScheddError(
                    f"holds {', '.join(map(str, rest))}: use --deadline, --reset and --seed instead"
                )
            return inputs
    return document


def _by_name(content: Any, name: str | None, signature: Signature) -> dict[str, Any]:
    """A lone tensor needs no name if the argument has one, or the model has one input."""
    inputs = [each for each in signature.inputs if each not in signature.placements]
    only = name or (inputs[0] if len(inputs) == 1 else None)
    if isinstance(content, dict):
        if name and name in content:
            return {name: content[name]}
        if not (only and len(content) == 1):
            for unknown in [name] if name else content.keys() - signature.inputs.keys():
                raise ScheddError(
                    f"holds {', '.join(content) or 'nothing'}, but {unknown!r} is not in both it "
                    f"and the model's inputs, {describe(signature.inputs)}"
                )
            return content
        (content,) = content.values()
    if only is None:
        raise ScheddError(f"say which input it is, as NAME=FILE: {describe(signature.inputs)}")
    return {only: content}


def _converted(name: str, array: Array, signature: Signature) -> Array:
    spec = signature.inputs[name]
    kinds, what = ("U", "text") if spec.is_text else ("biuf", "numbers")
    if not isinstance(array, np.ndarray) or array.dtype.kind not in kinds:
        raise BadInput(f"input {name!r}: expected {spec}, got something other than {what}")
    # The client scales and mixes sound, and the worker converts a frame.
    if spec.sample_rate or signature.frame_for(name, TensorSpec.of(array)):
        return array
    array = _batched(array, spec)
    if spec.is_text:
        return array
    with about_input(name):
        return input_files.cast(array, spec)


def _batched(array: Array, spec: TensorSpec) -> Array:
    return array[None] if array.ndim == len(spec.shape) - 1 and spec.shape[0] == 1 else array


def _is_file(argument: str) -> bool:
    """A plain word is text, whatever this folder holds."""
    is_path = "." in argument or "/" in argument
    return is_path and os.path.isfile(argument)  # noqa: PTH113  (pathlib's raises on a long text)


def _prompt_name(given: Collection[str], signature: Signature, streams: bool) -> str:
    texts = [name for name, spec in signature.inputs.items() if spec.is_text]
    left = [name for name in texts if name not in given]
    if len(left) > 1:
        raise ScheddError(
            f"say which input the text is: give {', '.join(f'{n}=TEXT' for n in left)}"
        )
    return left[0] if left else "prompt" if streams else texts[0]


def _prompt(words: Sequence[str]) -> str:
    if len(words) == 1:
        return sys.stdin.read() if words[0] == "-" else words[0]
    for word in filter(_NOT_A_WORD.fullmatch, words):
        raise ScheddError(
            f"{word!r} would be sent as a word of the prompt. If it is one, quote the whole "
            "prompt. A parameter needs --set, a file must exist, and - stands alone"
        )
    return " ".join(words)
