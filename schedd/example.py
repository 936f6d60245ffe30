"""A workload's `example`: real inputs for trial runs, from the config or from files."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from schedd import toml_lines
from schedd.errors import ScheddError, suggest
from schedd.protocol.messages import BadInput
from schedd.signature import Signature
from schedd.tensors import PLACEMENT, Array, at_rank, encode_text, is_within

UNNAMED = ""  # what a file of one tensor holds
_NUMBERS = re.compile(r"[-+0-9.,\[\] ]*")  # in quotes by mistake, and no file's name


class Example:
    """Each file is read once, when it is first needed."""

    def __init__(
        self, given: Mapping[str, Any] | str, folder: str, image: Mapping[str, Any] | None = None
    ) -> None:
        """`given` is the config's table or path, and `image` its table of that name."""
        self._given, self._folder, self._image = given, folder, image
        self.file = given if isinstance(given, str) else None  # that holds all of it
        self._arrays: dict[str, Array] = {}
        self._files: dict[str, bytes] = {}  # by input

    @property
    def names(self) -> Collection[str]:
        return self._values.keys() - {UNNAMED}

    def files(self) -> list[Path]:
        """Text that happens to name a file is among them, since no input's type is known here."""
        values = [self.file] if self.file else self._values.values()
        paths = (Path(self._folder, value) for value in values if isinstance(value, str))
        return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (it never raises)

    def parameters(self, inputs: Collection[str]) -> dict[str, Any]:
        """A stream's: all that is not for one of these inputs."""
        table = self._values if isinstance(self._given, str) else self._given
        return {
            key: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in table.items()
            if key != UNNAMED and not any(is_within(name, key) for name in inputs)
        }

    def as_saved(self) -> dict[str, Array]:
        """Its arrays and texts, for when nothing is known of the inputs."""
        arrays, files = {}, [] if self.file else self.files()
        for name, given in self._values.items():
            with self._about(name):
                is_file = isinstance(given, str) and Path(self._folder, given) in files
                value = self._one_of(given, name) if is_file else given
                if not isinstance(value, bytes):
                    arrays[name] = _as_array(value)
        return arrays

    def tensors(self, signature: Signature) -> dict[str, Array]:
        """Each in its input's dtype and rank, and at its own size. One value may stand for all."""
        values = self._values
        if UNNAMED in values:
            if len(inputs := _given_by_jobs(signature)) != 1:
                raise ScheddError(self._why_ambiguous(signature))
            values = dict.fromkeys(inputs, values[UNNAMED])
        names = [name for name in signature.inputs if name in values]
        for name in names:
            if name not in self._arrays:
                with self._about(name):
                    self._arrays[name] = self._tensor(values[name], name, signature)
        return {name: self._arrays[name] for name in names}

    def picture(self, name: str) -> bytes | None:
        """The file that `tensors` has made this input of, if it has."""
        return self._files.get(name)

    def check(self, signature: Signature, *, streams: bool) -> None:
        """Raises ScheddError unless it suits a model with these inputs and no others."""
        tensors = self.tensors(signature)
        # A file may hold more, such as the answer that goes with these inputs.
        if not (streams or (self.file and tensors.keys() >= set(_given_by_jobs(signature)))):
            for name in sorted(self.names - tensors.keys()):
                with self._about(name):
                    raise BadInput(
                        f"the model has no such input; {suggest(name, signature.inputs)}"
                    )
        self.check_shapes(signature)

    def check_shapes(self, signature: Signature) -> None:
        for name, array in self.tensors(signature).items():
            with self._about(name):
                _check_shape(array, name, signature)

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        if not isinstance(self._given, str):
            return dict(toml_lines.with_dotted_keys(dict(self._given), lambda _: True))
        try:
            held = self._read(self._given)
        except BadInput as error:
            raise ScheddError(f"example: {error}") from None
        return held if isinstance(held, dict) else {UNNAMED: held}

    @contextlib.contextmanager
    def _about(self, name: str) -> Iterator[None]:
        try:
            yield
        except (BadInput, ValueError) as error:
            where = f": {name!r} in {self.file}" if self.file else f".{toml_lines.key(name)}"
            raise ScheddError(f"example{where}: {error}") from None

    def _why_ambiguous(self, signature: Signature) -> str:
        for name in signature.inputs:
            with contextlib.suppress(BadInput, ValueError):
                _check_shape(self._tensor(self._values[UNNAMED], name, signature), name, signature)
                line = toml_lines.line(["example", name], self.file)
                return f"example: say which input {self.file} is for, as in {line}"
        inputs = ", ".join(f"{name}: {signature.describe(name)}" for name in signature.inputs)
        return f"example: {self.file} suits none of the model's inputs: {inputs or 'it has none'}"

    def _read(self, file: str) -> Any:
        """Values by name, or one input's. A picture or a sound is left as bytes."""
        from schedd.protocol import input_files

        path = Path(self._folder, file)
        try:
            data = path.read_bytes()
            match path.suffix.lower():
                case ".npy" | ".npz":
                    return input_files.read_numpy(data)
                case ".json":  # a request as the `json` encoding has it, or only its inputs
                    job = json.loads(data)
                    is_request = isinstance(job, dict) and isinstance(job.get("inputs"), dict)
                    return job["inputs"] if is_request else job
            return data
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        except BadInput as error:
            raise BadInput(f"{file}: {error}") from None
        except ValueError as error:
            raise BadInput(f"{file}: is not valid {path.suffix[1:].upper()}: {error}") from None

    def _one_of(self, file: str, name: str) -> Any:
        held = self._read(file)
        if isinstance(held, dict) and name not in held and len(held) != 1:
            raise BadInput(f"{file} has no such array; {suggest(name, held)}")
        return held.get(name, next(iter(held.values()))) if isinstance(held, dict) else held

    def _tensor(self, value: Any, name: str, signature: Signature) -> Array:
        # Only now, so that a worker with no example holds no image library.
        from schedd.config.image import ImageConfig
        from schedd.protocol import audio, input_files

        spec = signature.inputs[name]
        if isinstance(value, str) and not (spec.is_text or self.file or _NUMBERS.fullmatch(value)):
            value = self._one_of(value, name)
        if spec.is_text:
            array = encode_text(value, spec.max_bytes)
        elif isinstance(value, bytes):
            image = ImageConfig.model_validate(self._image) if self._image else None
            array = input_files.read_picture_or_sound(name, value, signature, image)[name]
            self._files[name] = value
        elif (numbers := _as_array(value)).dtype.kind not in "biuf":
            raise BadInput(f"expected {spec.dtype} numbers, without quotes; got {value!r:.60}")
        elif spec.sample_rate and isinstance(value, np.ndarray):
            array = audio.from_samples(name, value, None, signature)
        else:
            array = input_files.cast(numbers, spec)
        if not array.size:
            if all(spec.shape):
                raise BadInput("it is empty, so it has no values for the largest input")
            return array.reshape(spec.shape)
        if len(shape := at_rank(array.shape, len(spec.shape))) != len(spec.shape):
            raise _unlike(array, name, signature)
        return array.reshape(shape) if array.ndim else array


def _given_by_jobs(signature: Signature) -> list[str]:
    """Its inputs, less those that may be a picture's placement."""
    inputs = signature.inputs
    return [name for name, spec in inputs.items() if spec != PLACEMENT] or list(inputs)


def _as_array(value: object) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise BadInput("its lists are of unequal length or depth") from None


def _check_shape(array: Array, name: str, signature: Signature) -> None:
    """A dimension that varies may have any size, since it is cut or repeated to each."""
    varying = {axis for size in signature.only(name).sizes.values() for _, axis in size.axes}
    for axis, size in enumerate(array.shape):
        if axis not in varying and size != signature.inputs[name].shape[axis]:
            raise _unlike(array, name, signature)


def _unlike(array: Array, name: str, signature: Signature) -> BadInput:
    return BadInput(f"expected {signature.describe(name)}, got shape {list(array.shape)}")
