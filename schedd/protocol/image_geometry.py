"""Where a picture lies in the tensor that it is fitted to. Pure."""

from typing import NamedTuple

from schedd.config.image import ImageConfig


class Size(NamedTuple):
    width: int
    height: int


class Fit(NamedTuple):
    source: Size
    window: tuple[float, float, float, float]  # left, top, right and bottom in the source
    size: Size  # that the window is resized to
    target: Size  # in whose centre that lies

    @property
    def corner(self) -> tuple[int, int]:
        """The left and the top of the window in the target."""
        (width, height), target = self.size, self.target
        return (target.width - width) // 2, (target.height - height) // 2

    @property
    def placement(self) -> tuple[float, ...]:
        """What maps the target back onto the source.

        That is the scale in x and y, the offset to add after it, and the source's width and height.
        """
        (left, top, right, bottom), (x, y) = self.window, self.corner
        scale_x, scale_y = (right - left) / self.size.width, (bottom - top) / self.size.height
        return scale_x, scale_y, left - x * scale_x, top - y * scale_y, *self.source


def fit(source: Size, target: Size, config: ImageConfig) -> Fit:
    whole = (0, 0, *source)
    if config.resize == "letterbox":
        zoom = min(target.width / source.width, target.height / source.height)
        return Fit(source, whole, Size(*(max(1, round(side * zoom)) for side in source)), target)
    if config.resize != "crop":
        return Fit(source, whole, target, target)
    # As if the whole image were resized and its centre cut out, rounding as torchvision and
    # transformers do. Only the part that is kept is computed.
    width, height = (int(side / config.crop_fraction) for side in target)
    width, height = (
        max(width, height * source.width // source.height),
        max(height, width * source.height // source.width),
    )
    left, top = (width - target.width) // 2, (height - target.height) // 2
    window = (
        left * source.width / width,
        top * source.height / height,
        (left + target.width) * source.width / width,
        (top + target.height) * source.height / height,
    )
    return Fit(source, window, target, target)
