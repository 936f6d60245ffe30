"""The tensors that a job gives, and the dimensions of theirs that vary."""

import math
from collections.abc import Iterable, Sequence

import msgspec

from schedd.tensors import JPEG, PLACEMENT, Specs, TensorSpec

MOST_WARMED = 512  # variants


class Size(msgspec.Struct, frozen=True, omit_defaults=True):
    """A dimension that varies from job to job."""

    values: tuple[int, ...]  # largest first
    axes: tuple[tuple[str, int], ...]  # each input and axis that has this size
    ranged: bool = False  # `values` has only the two ends

    @staticmethod
    def between(least: int, most: int, axes: Iterable[tuple[str, int]]) -> "Size":
        if most - least < MOST_WARMED:
            return Size(tuple(range(most, least - 1, -1)), tuple(axes))
        return Size((most, least), tuple(axes), ranged=True)

    @property
    def most(self) -> int:
        return self.values[0]

    @property
    def least(self) -> int:
        return self.values[-1]

    @property
    def choices(self) -> Sequence[int]:
        """All that it may be, largest first."""
        return range(self.most, self.least - 1, -1) if self.ranged else self.values

    def __contains__(self, value: int) -> bool:
        return value in self.choices


class Picture(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input whose result tells where it lay in its picture, and that may come as a frame."""

    placement: str  # the input that goes with its own tensor, and the output
    rows: int  # the axis of its height, which that of its width follows
    frames: tuple[TensorSpec, ...] = ()
    note: str | None = None  # why a declared JPEG is not among them

    def frame_for(self, given: TensorSpec) -> TensorSpec | None:
        """A raw frame is told by its dtype and shape."""
        for spec in self.frames:
            is_raw = spec.frame and spec.frame.format != JPEG and not given.frame
            if (spec.dtype, spec.shape) == (given.dtype, given.shape) if is_raw else spec == given:
                return spec
        return None


class Signature(msgspec.Struct, frozen=True):
    """The tensors that a job gives. Each combination of sizes is a variant; 0 is the largest.

    These come again for each form, which is a choice of frames in place of pictures. A frame
    stands for its picture's placement too.
    """

    inputs: dict[str, TensorSpec] = {}  # at their largest
    sizes: dict[str, Size] = {}
    pictures: dict[str, Picture] = {}

    @property
    def count(self) -> int:
        """Of variants in each form."""
        return math.prod(len(size.choices) for size in self.sizes.values())

    @property
    def forms(self) -> int:
        return math.prod(len(picture.frames) + 1 for picture in self.pictures.values())

    @property
    def placements(self) -> list[str]:
        return [picture.placement for picture in self.pictures.values()]

    @property
    def room(self) -> dict[str, TensorSpec]:
        """Each input in the form that takes the most bytes."""
        return self.inputs | {
            name: max([self.inputs[name], *picture.frames], key=lambda spec: spec.nbytes)
            for name, picture in self.pictures.items()
        }

    @property
    def is_warmed(self) -> bool:
        """Whether its variants are few enough for each to be run, and captured, at load."""
        return self.count <= MOST_WARMED

    @property
    def takes_sound(self) -> bool:
        return any(spec.sample_rate for spec in self.inputs.values())

    def variant(self, number: int) -> dict[str, TensorSpec]:
        values = []
        for size in reversed(self.sizes.values()):
            number, index = divmod(number, len(size.choices))
            values.append(size.choices[index])
        specs = self.with_sizes(reversed(values))
        for name, picture in reversed(self.pictures.items()):
            number, index = divmod(number, len(picture.frames) + 1)
            if index:
                specs[name] = picture.frames[index - 1]
                del specs[picture.placement]
        return specs

    def variants(self) -> list[dict[str, TensorSpec]]:
        """Those that are run at load, the largest first.

        That is all of them if it is warmed. If not, it is also the smallest, the largest with
        each size in turn at its least, and the largest in each form.
        """
        numbers: Iterable[int] = range(self.count * self.forms)
        if not self.is_warmed:
            spans = ((len(self.sizes[n].choices) - 1) * s for n, s in self.strides().items())
            largest = (form * self.count for form in range(self.forms))
            numbers = sorted({*largest, *spans, self.count - 1})
        return [self.variant(number) for number in numbers]

    def strides(self) -> dict[str, int]:
        """What a variant's number grows by when each size takes its next smaller value."""
        counts = [len(size.choices) for size in self.sizes.values()]
        return {label: math.prod(counts[index + 1 :]) for index, label in enumerate(self.sizes)}

    def variant_of(self, given: Specs) -> int | None:
        variant = 0
        for name, picture in self.pictures.items():
            variant *= len(picture.frames) + 1
            if picture.placement not in given:
                if not (frame := name in given and picture.frame_for(given[name])):
                    return None
                variant += picture.frames.index(frame) + 1
                given = {**given, name: self.inputs[name], picture.placement: PLACEMENT}
        if not self.sizes:
            return variant if given == self.inputs else None
        values = []
        for size in self.sizes.values():
            (name, axis), choices = size.axes[0], size.choices
            try:
                values.append(given[name].shape[axis])
                variant = variant * len(choices) + choices.index(values[-1])
            except (LookupError, ValueError):
                return None
        return variant if given == self.with_sizes(values) else None

    def takes(self, name: str, spec: TensorSpec) -> bool:
        """As the input's own tensor, whatever the other inputs are."""
        return self.only(name).variant_of({name: spec}) is not None

    def frame_for(self, name: str, spec: TensorSpec) -> TensorSpec | None:
        return self.pictures[name].frame_for(spec) if name in self.pictures else None

    def only(self, name: str) -> "Signature":
        """As if the model had this one input, and took no frames."""
        sizes = {
            label: Size(size.values, axes, size.ranged)
            for label, size in self.sizes.items()
            if (axes := tuple(axis for axis in size.axes if axis[0] == name))
        }
        return Signature({name: self.inputs[name]}, sizes)

    def describe(self, name: str) -> str:
        """One input, such as `int64[1, tokens] with tokens in 12, 25`."""
        shape, rules = list(map(str, self.inputs[name].shape)), []
        for label, size in self.only(name).sizes.items():
            for _, axis in size.axes:
                shape[axis] = label
            if size.most - size.least + 1 == len(size.choices):
                rules.append(f"{label} from {size.least} to {size.most}")
            else:
                rules.append(f"{label} in {', '.join(map(str, reversed(size.values)))}")
        where = f" with {' and '.join(rules)}" if rules else ""
        frames = self.pictures[name].frames if name in self.pictures else ()
        raw = (f" or {f.format} as {s}" for s in frames if (f := s.frame) and f.format != JPEG)
        return f"{self.inputs[name].dtype}[{', '.join(shape)}]{where}{''.join(raw)}"

    def with_sizes(self, values: Iterable[int]) -> dict[str, TensorSpec]:
        shapes = {name: list(spec.shape) for name, spec in self.inputs.items()}
        for size, value in zip(self.sizes.values(), values, strict=True):
            for name, axis in size.axes:
                shapes[name][axis] = value
        return {name: self.inputs[name].with_shape(shape) for name, shape in shapes.items()}
