"""Whether an `image` table suits a model, and what it adds to the model's signature."""

import math

from schedd import toml_lines
from schedd.config.image import FrameConfig, ImageConfig
from schedd.errors import ScheddError, suggest
from schedd.protocol.image_conversion import Canvas, bits_of, canvases
from schedd.protocol.messages import BadInput
from schedd.signature import Picture, Signature
from schedd.tensors import PLACEMENT, TensorSpec

_MOST_FORMS = 64  # each is captured


def with_pictures(signature: Signature, config: ImageConfig | None) -> Signature:
    """Raises ScheddError if a declared table does not suit the model.

    It must suit each input that it names. If it names none, it must suit some input.
    """
    if config is None:
        return signature
    if not signature.inputs:
        raise ScheddError("image: the model takes no tensor: remove the table")
    for name in config.inputs.keys() - signature.inputs.keys():
        choices = suggest(name, signature.inputs)
        raise ScheddError(f"image.inputs.{name}: a job gives no such input; {choices}")
    suited, problems = {}, {}
    for name in signature.inputs:
        try:
            suited[name] = _canvas(name, signature, config.for_input(name))
        except BadInput as error:
            problems[name] = error
    unused = config.frames and all(config.for_input(n).frames != config.frames for n in suited)
    named = [name for name in problems if name in config.inputs]
    if wrong := named or (list(problems) if unused or not suited else []):
        likeliest = max(wrong, key=lambda name: math.prod(signature.inputs[name].shape))
        raise ScheddError(f"image: {problems[likeliest]}")
    tables = {name: config.for_input(name) for name in suited}
    tables = {name: table for name, table in tables.items() if table.frames or table.placement}
    pictures = {
        name: Picture(
            table.placement or ("placement" if len(tables) == 1 else f"{name}.placement"),
            suited[name].rows,
            tuple(each.frame.spec for each in table.frames if not _is_like(each, suited[name])),
        )
        for name, table in tables.items()
    }
    placements = {picture.placement: PLACEMENT for picture in pictures.values()}
    found = Signature(placements | signature.inputs, signature.sizes, pictures)
    _check_placements(found)
    if found.forms > _MOST_FORMS:
        raise ScheddError(
            f"image.frames: they make {found.forms} combinations, and {_MOST_FORMS} can be "
            "prepared: give each input only its own camera's, in image.inputs.NAME.frames"
        )
    return Signature(signature.inputs | placements, signature.sizes, pictures)


def _canvas(name: str, signature: Signature, config: ImageConfig) -> Canvas:
    canvas = canvases(name, signature, config, None)[0]
    for frame in config.frames:
        if signature.only(name).sizes:
            problem: str | None = "and frames need one fixed shape: give it numbers only"
        else:
            problem = _unsuited(frame, canvas, config)
        if problem:
            raise BadInput(f"input {name!r} is {signature.only(name).describe(name)}, {problem}")
    return canvas


def _unsuited(frame: FrameConfig, canvas: Canvas, config: ImageConfig) -> str | None:
    subject = f"{frame.format} of {frame.width} x {frame.height}"
    if frame.format == "depth16" and bits_of(canvas, config) == 8:
        fix = "add image.bits = 16" if canvas.channels == 1 else "declare that for another input"
        return f"which is read at 8 bits, and a frame is {subject}: {fix}"
    if frame.format != "depth16" and bits_of(canvas, config) == 16:
        return f'which is read at 16 bits, and a frame is {subject}: give it format = "depth16"'
    if config.resize is None and canvas.size != (frame.width, frame.height):
        return f"and a frame is {subject}: add image.resize"
    is_whole = canvas.size == (frame.width, frame.height) and config.crop_fraction == 1
    is_ready = is_whole and frame.format in ("grey", "depth16", config.channels)
    if _is_like(frame, canvas) and not is_ready:
        return f"as {subject} is, so the two cannot be told apart: put a 1 before the input's shape"
    return None


def _is_like(frame: FrameConfig, canvas: Canvas) -> bool:
    """Then an array of it is taken for the input's own tensor."""
    spec = frame.frame.spec
    return TensorSpec(spec.dtype, spec.shape) == canvas.spec


def _check_placements(signature: Signature) -> None:
    for name in signature.placements:
        if signature.inputs[name] != PLACEMENT:
            line = toml_lines.line(["inputs", name], {"dtype": "float32", "shape": [1, 6]})
            raise ScheddError(
                f"image.placement: {name!r} is another input: give it another name, or make "
                f"that {line}"
            )
        if signature.placements.count(name) > 1:
            raise ScheddError(
                f"image.placement: several pictures would fill {name!r}: move the key to "
                "image.inputs.NAME"
            )
