"""A workload's `image` table. A wrong scale answers wrongly with no error, so none is guessed."""

from collections.abc import Callable, Collection
from typing import Any

from schedd.cli.init.toml_writer import Table
from schedd.config.image import ImageConfig
from schedd.errors import ScheddError
from schedd.protocol.image_tables import with_pictures
from schedd.signature import Signature
from schedd.tensors import Specs, TensorSpec

PIXELS: dict[str, dict[str, Any]] = {
    "imagenet": {"scale": "1/255", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    "0..1": {"scale": "1/255"},
    "-1..1": {"scale": "1/255", "mean": 0.5, "std": 0.5},
    "0..255": {"scale": 1},
}
_SCALING = ("scale", "mean", "std")
_LEAST_IMAGE_SIDE = 16


def add_image(
    table: Table,
    inputs: Specs,
    given: Collection[str],
    pixels: str | None,
    ask: Callable[[], str | None],
) -> None:
    """`table` has what the model states, and `given` names the image keys that --set will add."""
    images = {name: spec for name, spec in inputs.items() if _is_image(name, spec)}
    floats = [name for name, spec in images.items() if spec.dtype.startswith("float")]
    if images:
        if ("image", "resize") not in table.values:
            table.values["image", "resize"] = "stretch"
            table.guesses["image", "resize"] = (
                'the model may have been trained on "crop" or "letterbox"'
            )
        scaled = any(key in given or ("image", key) in table.values for key in _SCALING)
        if floats and not (scaled or pixels or (pixels := ask())):
            if given:
                raise ScheddError(
                    f"{table.name}: its image table needs the range of the model's pixels: "
                    f"give --pixels {' or '.join(PIXELS)}"
                )
            _only_offer(table, colour=3 in images[floats[0]].shape)
    if pixels:
        for key in _SCALING:
            table.values.pop(("image", key), None)
        mixed = 0 < len(floats) < len(images)  # an integer input takes no scale
        for place in [("image", "inputs", name) for name in floats] if mixed else [("image",)]:
            table.values |= {(*place, key): value for key, value in PIXELS[pixels].items()}


def _is_image(name: str, spec: TensorSpec) -> bool:
    """Three dimensions are more often a sequence, so those count only with three channels."""
    shaped = len(spec.shape) == 4 or (len(spec.shape) == 3 and 3 in spec.shape)
    if not shaped or sorted(spec.shape)[-2] < _LEAST_IMAGE_SIDE:
        return False
    config = ImageConfig(scale=1 if spec.dtype.startswith("float") else None)
    try:
        with_pictures(Signature({name: spec}), config)
    except ScheddError:
        return False
    return True


def _only_offer(table: Table, *, colour: bool) -> None:
    """With no table the workload still takes tensors, and an image is told what to add."""
    for key in [key for key in table.values if key[0] == "image"]:
        table.offers[key] = table.values.pop(key)
        table.guesses.pop(key, None)
    usual = PIXELS["imagenet" if colour else "0..1"]
    table.offers |= {("image", key): value for key, value in usual.items()}
    table.comments |= {
        ("image", "resize"): "Images are refused until these say how the model was trained.",
        ("image", "scale"): 'Write "1/255" for pixels from 0 to 1, or 1 for 0 to 255.',
        ("image", "mean"): "Most ImageNet classifiers also need:",
    }
