"""Any model as one that also takes frames, and whose results tell where each picture lay."""

import functools
from collections.abc import Collection, Generator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from msgspec.structs import replace

from schedd.config.image import ImageConfig
from schedd.errors import ScheddError
from schedd.protocol.image_tables import with_pictures
from schedd.runtimes.base import Footprint, Generative, Intake, Model, Record, Source, Tools
from schedd.signature import Picture, Signature
from schedd.tensors import PLACEMENT, Array, Arrays, Specs, TensorSpec
from schedd.worker import arrays
from schedd.worker.frames.sources import FrameSource, sources_of
from schedd.worker.runner import BetweenOps, Runner, quickest_ms


def with_frames(
    model: Model | Generative, source: Source, state: Collection[str], runner: Runner
) -> Model | Generative:
    """The model itself, unless its `image` table has `frames` or a `placement`."""
    config = ImageConfig.model_validate(source.image)
    if not config.is_in_worker:
        return model
    sent = {name: spec for name, spec in model.inputs.items() if name not in state}
    sizes = source.sizes | dict(getattr(model, "sizes", {}))
    signature = with_pictures(Signature(sent, sizes), config)
    decodes = signature.is_warmed and not isinstance(model, Generative)
    frames = _Frames(signature, config, runner, decodes=decodes)
    if isinstance(model, Generative):
        return FramedStream(model, frames)
    for name in model.outputs.keys() & signature.placements:
        raise ScheddError(f"image.placement: the model has an output {name!r}: give another name")
    return Framed(_Shapes(model), frames, {**model.inputs, **signature.inputs})


class _Frames:
    """What all the forms of one model share."""

    def __init__(
        self, signature: Signature, config: ImageConfig, runner: Runner, *, decodes: bool
    ) -> None:
        self.runner, self.own = runner, signature.inputs
        self.sources: dict[str, dict[TensorSpec, FrameSource]] = {}
        self.pictures: dict[str, Picture] = {}
        for name, picture in signature.pictures.items():
            table = config.for_input(name)
            self.sources[name], note = sources_of(name, signature, table, runner, decodes=decodes)
            self.pictures[name] = replace(picture, frames=tuple(self.sources[name]), note=note)
        self.places: dict[str, int] = {}
        self.intakes: dict[tuple[str, TensorSpec], Intake] = {}

    def bind(self, places: Mapping[str, int]) -> None:
        """Each picture's has room for its tensor, and for any of its frames."""
        if self.places:
            return
        self.places = dict(places)
        for name, sources in self.sources.items():
            for spec in (self.own[name], *sources) if sources else ():
                zeros = np.zeros(spec.shape, spec.dtype)
                ms = quickest_ms(functools.partial(arrays.upload, self.runner, places[name], zeros))
                decoding = sources[spec].time_decoding() if spec.frame else Intake()
                self.intakes[name, spec] = decoding._replace(ms=decoding.ms + ms)
            for source in sources.values():
                source.check(places[name])

    def converted(self, inputs: Arrays, specs: Specs) -> dict[str, Array]:
        """With a tensor and a placement for each frame. A JPEG is known only by `specs`."""
        made = dict(inputs)
        for name, picture in self.pictures.items():
            spec = specs[name] if specs[name].frame else TensorSpec.of(inputs[name])
            if frame := picture.frame_for(spec):
                source = self.sources[name][frame]
                made[name] = source.call(inputs[name], self.places[name])
                made[picture.placement] = source.placement.copy()
        return made

    def gpu_bytes(self) -> int:
        every = (source for sources in self.sources.values() for source in sources.values())
        return sum(source.decoder.hidden_bytes for source in every if source.decoder)


class _Shapes:
    """The model at each shape of its own inputs, which several forms may have."""

    def __init__(self, first: Model) -> None:
        self._first = first
        self._models = {tuple(first.inputs.values()): first}
        self.bound: set[Model] = set()
        self.footprints: dict[Model, Footprint] = {}

    def model_for(self, inputs: Specs) -> Model:
        own = {
            name: spec if name not in inputs or inputs[name].frame else inputs[name]
            for name, spec in self._first.inputs.items()
        }
        if (shapes := tuple(own.values())) not in self._models:
            self._models[shapes] = self._first.shaped(own)
        return self._models[shapes]


class Framed(Model):
    def __init__(self, shapes: _Shapes, frames: _Frames, inputs: Specs) -> None:
        self._shapes, self._frames, self._runner = shapes, frames, frames.runner
        model = self._model = shapes.model_for(inputs)
        self.inputs, self.pictures = inputs, frames.pictures
        self._placements = [picture.placement for picture in self.pictures.values()]
        self.outputs = {**model.outputs, **dict.fromkeys(self._placements, PLACEMENT)}
        self.yields, self.inner, self.randomness = model.yields, model.inner, model.randomness
        self.sizes, self.readings = model.sizes, model.readings
        self._sources: dict[str, FrameSource] = {
            name: frames.sources[name][spec] for name, spec in inputs.items() if spec.frame
        }

    def shaped(self, inputs: Specs) -> Model:
        return Framed(self._shapes, self._frames, inputs)

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        model, frames = self._model, self._frames
        self._inputs, self._outputs = inputs, outputs
        frames.bind(inputs)
        intakes = [frames.intakes.get(item, Intake()) for item in self.inputs.items()]
        self.intake = Intake(*map(sum, zip(*intakes, strict=True)))
        if model not in self._shapes.bound:
            self._shapes.bound.add(model)
            model.bind({n: inputs[n] for n in model.inputs}, {n: outputs[n] for n in model.outputs})

    def decode(self, inputs: Arrays) -> None:
        for name, source in self._sources.items():
            source.decode(inputs[name])

    def enqueue(self, between_ops: BetweenOps = None) -> Arrays | None:
        runner, nbytes = self._runner, PLACEMENT.nbytes
        for name, picture in self.pictures.items():
            place = placement = self._inputs[picture.placement]
            if source := self._sources.get(name):
                source.enqueue(self._inputs[name])
                placement = source.placement_address
                if picture.placement in self._model.inputs:
                    runner.copy(place, placement, nbytes)
                if between_ops:
                    between_ops()
            runner.copy(self._outputs[picture.placement], placement, nbytes)
        if (results := self._model.enqueue(between_ops)) is None:
            return None
        placed = {n: arrays.download(runner, self._outputs[n], PLACEMENT) for n in self._placements}
        return {**results, **placed}

    def call(self, inputs: Arrays, between_ops: BetweenOps = None) -> Arrays | None:
        made = self._frames.converted(inputs, self.inputs)
        placed = {name: made[name].copy() for name in self._placements}
        results = self._model.call({name: made[name] for name in self._model.inputs}, between_ops)
        return None if results is None else {**results, **placed}

    def steps_ns(self) -> dict[str, int]:
        return self._model.steps_ns()

    def capturing(self) -> AbstractContextManager[Record | None]:
        return self._model.capturing()

    def footprint(self) -> Footprint:
        if self._model not in (known := self._shapes.footprints):
            known[self._model] = self._model.footprint()
        accesses, flops = known[self._model]
        sizes = [nbytes for source in self._sources.values() for nbytes in source.accesses]
        least = min((buffer for buffer, _ in accesses), default=0)
        return Footprint([*enumerate(sizes, least - len(sizes)), *accesses], flops)

    def gpu_bytes(self) -> int:
        return self._model.gpu_bytes() + self._frames.gpu_bytes()


class FramedStream:
    """A generator takes its inputs on the host, and its parts carry no placement."""

    def __init__(self, model: Generative, frames: _Frames) -> None:
        self._model, self._frames = model, frames
        self.inputs: Specs = frames.own
        self.pictures, self.sizes = frames.pictures, getattr(model, "sizes", {})
        self.example, self.worst_case = model.example, model.worst_case
        self.step, self.inner = model.step, model.inner
        self.footprint, self.gpu_bytes = model.footprint, model.gpu_bytes
        room = Signature(frames.own, {}, frames.pictures).room
        frames.bind({name: frames.runner.allocate(room[name].nbytes) for name in self.pictures})

    def generate(
        self, inputs: Arrays, params: Mapping[str, Any], tools: Tools
    ) -> Generator[Mapping[str, Any], None, None]:
        made = self._frames.converted(inputs, self.inputs)
        return self._model.generate({n: made[n] for n in self._model.inputs}, params, tools)
