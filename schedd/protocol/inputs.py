"""Makes a job's texts and files into tensors, whatever encoding they came in."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from schedd.protocol import image_jpeg
from schedd.protocol.messages import BadInput, Bytes, describe_inputs, mismatch
from schedd.signature import Signature
from schedd.tensors import PLACEMENT, STRING, Array, Specs, TensorSpec, encode_text

MAX_FILE_BYTES = 64 * 2**20
INLINE_TEXT_BYTES = 256 * 1024
_INLINE_TEXTS = 256
Inputs: TypeAlias = Mapping[str, Array | bytes]  # as a client sends them: bytes are a file
Files: TypeAlias = Mapping[str, Bytes]
ReadFiles: TypeAlias = Callable[[Files], dict[str, Array]]  # only the codec process has one


class NeedsCodec(Exception):
    """The request has a file or much text, which would hold up the daemon's loop."""


def check_quick(texts: Mapping[str, Array], files: object, signature: Signature) -> None:
    """Raises NeedsCodec."""
    rooms = [(a.size, signature.inputs[n]) for n, a in texts.items()]
    if (
        files
        or sum(count for count, _ in rooms) > _INLINE_TEXTS
        or sum(count * spec.max_bytes for count, spec in rooms) > INLINE_TEXT_BYTES
    ):
        raise NeedsCodec


def complete(
    signature: Signature,
    tensors: Specs,
    texts: Mapping[str, Array],
    files: Files,
    read_files: ReadFiles | None,
    *,
    typed: bool = True,
) -> tuple[int, dict[str, Array]]:
    """The job's variant, and each of its inputs that did not come as a tensor.

    `texts` are arrays of objects. `typed` is false if the request named no dtypes, so that an
    error names none either.
    """
    if not (texts or files) and (variant := signature.variant_of(tensors)) is not None:
        return variant, {}
    check_names(names := [*tensors, *texts, *files], signature, all_given=not files)
    made = {}
    jpegs = declared_jpegs(files, names, signature)
    stored = {n: image_jpeg.store(files[n], s.nbytes * bool(read_files)) for n, s in jpegs.items()}
    files = {name: file for name, file in files.items() if name not in jpegs}
    if not read_files:
        check_quick(texts, files, signature)
    elif files:
        for name in (name for name in files if signature.inputs[name].is_text):
            raise mismatch(name, signature, "a file")
        # A picture may also fill its placement, unless the job gives that itself.
        made = {n: a for n, a in read_files(files).items() if n in files or n not in names}
    check_names(names := list(dict.fromkeys([*names, *made])), signature)
    there = {*names, *signature.placements}
    empty = {name: smallest(name, signature) for name in signature.inputs if name not in there}
    made |= {name: np.empty(spec.shape, spec.stored) for name, spec in empty.items()}
    # A lone text also serves a model that takes a batch of one.
    texts = {
        name: text if text.ndim else text.reshape([1] * len(signature.inputs[name].shape))
        for name, text in texts.items()
    }
    given = {name: TensorSpec(STRING, text.shape) for name, text in texts.items()}
    given |= {name: TensorSpec.of(array) for name, array in made.items()}
    given |= tensors
    for name, spec in given.items():
        if (declared := signature.inputs[name]).dtype == spec.dtype:
            given[name] = declared.with_shape(spec.shape)
    given |= jpegs
    for name, picture in signature.pictures.items():
        if picture.placement not in given and not picture.frame_for(given[name]):
            height, width = (*given[name].shape[picture.rows :], 0, 0)[:2]  # it is its own picture
            made[picture.placement] = np.array([[1, 1, 0, 0, width, height]], np.float32)
            given[picture.placement] = PLACEMENT
    variant = _variant(given, signature, typed)
    for name, text in texts.items():
        with about_input(name):
            made[name] = encode_text(text, signature.inputs[name].max_bytes)
    return variant, made | stored


def declared_jpegs(
    files: Files, given: Collection[str], signature: Signature
) -> dict[str, TensorSpec]:
    """The files that the job decodes itself."""
    return {
        name: spec
        for name, picture in signature.pictures.items()
        if name in files
        and picture.placement not in given
        and (spec := image_jpeg.frame_of(files[name], picture))
    }


@contextlib.contextmanager
def about_input(name: str) -> Iterator[None]:
    """Says which input an error is about."""
    try:
        yield
    except (BadInput, ValueError) as error:
        subject = f"input {name!r}"
        text = str(error)
        raise BadInput(text if text.startswith(subject) else f"{subject}: {text}") from None


def may_be_left_out(name: str, signature: Signature) -> bool:
    """An input that may be empty may be left out, and then it is. A placement is filled in."""
    may_be_empty = bool(signature.sizes) and 0 in smallest(name, signature).shape
    return may_be_empty or name in signature.placements


def check_names(given: Collection[str], signature: Signature, *, all_given: bool = True) -> None:
    missing = (name for name in signature.inputs if all_given and name not in given)
    if any(name not in signature.inputs for name in given) or not all(
        may_be_left_out(name, signature) for name in missing
    ):
        got = ", ".join(given) or "none"
        raise BadInput(f"expected inputs {describe_inputs(signature)}; got {got}")


def smallest(name: str, signature: Signature) -> TensorSpec:
    only = signature.only(name)
    return only.variant(only.count - 1)[name]


def _variant(given: Specs, signature: Signature, typed: bool) -> int:
    if (variant := signature.variant_of(given)) is not None:
        return variant
    for name, spec in given.items():
        if signature.frame_for(name, spec):
            if (placement := signature.pictures[name].placement) in given:
                raise BadInput(f"expected no {placement!r}, as {name!r} is a frame: leave it out")
        elif not signature.takes(name, spec):
            raise mismatch(name, signature, spec if typed else f"shape {list(spec.shape)}")
    shapes = ", ".join(f"{name}: {list(spec.shape)}" for name, spec in given.items())
    raise BadInput(
        f"expected inputs {describe_inputs(signature)}, each size the same in all; got {shapes}"
    )
