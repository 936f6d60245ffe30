"""A pipeline as a `Model`: its steps, bound to one another's addresses, in order on one stream."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from schedd.errors import ScheddError
from schedd.runtimes.base import Footprint, Model, Record, Source
from schedd.runtimes.declared import pick_outputs
from schedd.tensors import Array, Arrays, Specs, TensorSpec, is_within
from schedd.worker import arrays
from schedd.worker.loading import load_model
from schedd.worker.pipeline.joined import JoinedRandomness, JoinedState
from schedd.worker.pipeline.steps import LoadedStep, about, load_steps
from schedd.worker.runner import BetweenOps, Runner, Stopwatch

_T = TypeVar("_T")


def load_pipeline(source: Source, runner: Runner) -> "Pipeline":
    steps, _ = load_steps(source, functools.partial(load_model, target=runner.target))
    return Pipeline(_Shared(source, steps, runner), source.inputs)


class _Shared:
    """What all the shapes of one pipeline share. A tensor has one address at every shape."""

    def __init__(self, source: Source, steps: Sequence[LoadedStep], runner: Runner) -> None:
        self.source, self.steps, self.runner = source, steps, runner
        self.inner = JoinedState({step.name: step.first.inner for step in steps})
        self.randomness = JoinedRandomness({step.name: step.first.randomness for step in steps})
        self.room: dict[str, int] = {}  # the most bytes of each tensor
        self.bound: set[Model] = set()  # a step may have one shape at several of the pipeline's
        self.footprints: dict[Model, Footprint] = {}
        self._buffers: dict[object, int] = {}

    def buffer(self, tensor: str, owner: object = None) -> int:
        """Each `owner` has its own."""
        if (tensor, owner) not in self._buffers:
            nbytes = max(self.room[tensor], 1)
            self._buffers[tensor, owner] = self.runner.allocate(nbytes)
            self.runner.fill(self._buffers[tensor, owner], 0, nbytes)
        return self._buffers[tensor, owner]

    @functools.cached_property
    def stopwatch(self) -> Stopwatch:
        return self.runner.stopwatch(len(self.steps) + 1)


class Pipeline(Model):
    def __init__(self, shared: _Shared, inputs: Specs) -> None:
        self._shared, self._runner = shared, shared.runner
        self.inputs, self.inner, self.randomness = inputs, shared.inner, shared.randomness
        tensors = self._tensors = dict(inputs)
        self._models: dict[LoadedStep, Model] = {}
        for step in shared.steps:
            self._models[step] = step.model_for(tensors)
            tensors |= step.outputs_for(tensors)
        for name, spec in tensors.items():
            shared.room[name] = max(shared.room.get(name, 0), spec.nbytes)
        made = [name for name in tensors if name not in inputs]
        self.outputs: Specs = {name: tensors[name] for name in pick_outputs(made, shared.source)}
        self.readings = [f"{s.name}.{n}" for s, m in self._models.items() for n in m.readings]
        self.yields = len(self._models) > 1 or all(each.yields for each in self._models.values())

    def shaped(self, inputs: Specs) -> Model:
        return Pipeline(self._shared, inputs)

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        shared, given = self._shared, {**inputs, **outputs}
        self._stopwatch = shared.stopwatch
        places = self._places = {n: given.get(n) or shared.buffer(n) for n in self._tensors}
        self._feeds: dict[LoadedStep, dict[str, int]] = {}
        reads = [name for step in self._models for name in step.feed.values()]
        for step, model in self._models.items():
            feeds = self._feeds[step] = {}
            for key, name in step.feed.items():
                reads.remove(name)
                # As `x -= mean` would, which must not reach those that read it later.
                spoils = step.may_write_inputs and (name in reads or name in outputs)
                feeds[key] = shared.buffer(name, (step, key)) if spoils else places[name]
            if model not in shared.bound:
                shared.bound.add(model)
                with about(step.name):
                    model.bind(feeds, {n: places[f"{step.name}.{n}"] for n in model.outputs})

    def enqueue(self, between_ops: BetweenOps = None) -> Arrays | None:
        on_host: dict[str, Array | None] = {}  # results that do not fit their places, or are absent
        self._in_turn(lambda step: self._enqueue_step(step, on_host, between_ops), between_ops)
        if not any(map(self._is_wanted, on_host)):
            return None
        placed = {name: self._download(name) for name in self.outputs if name not in on_host}
        return self._answer(placed | on_host)

    def call(self, inputs: Arrays, between_ops: BetweenOps = None) -> Arrays:
        tensors = dict(inputs)

        def call_step(step: LoadedStep) -> None:
            tensors.update(self._call_step(step, tensors, between_ops))

        self._in_turn(call_step, between_ops)
        return self._answer({name: each for name, each in tensors.items() if name not in inputs})

    def steps_ns(self) -> dict[str, int]:
        """At any shape. Pauses are counted in."""
        names = (step.name for step in self._models)
        return dict(zip(names, self._stopwatch.laps_ns(), strict=True))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Record | None]:
        # First each alone, so that none sets up its memory pool while another's is in use.
        recorders = []
        for step, model in self._models.items():
            with about(step.name), model.capturing() as record:
                recorders += [repr(step.name)] if record else []
        if len(recorders) > 1:
            raise ScheddError(f"steps {' and '.join(recorders)} each draw random numbers")
        with contextlib.ExitStack() as stack:
            records = [stack.enter_context(model.capturing()) for model in self._models.values()]
            yield next(filter(None, records), None)

    def footprint(self) -> Footprint:
        known = self._shared.footprints
        for model in (model for model in self._models.values() if model not in known):
            known[model] = model.footprint()
        parts = [known[model] for model in self._models.values()]
        ids: dict[tuple[int, int], int] = {}  # each runtime numbers its buffers as it likes
        accesses = [
            (ids.setdefault((index, buffer), len(ids)), nbytes)
            for index, part in enumerate(parts)
            for buffer, nbytes in part.accesses
        ]
        flops = [part.flops for part in parts if part.flops is not None]
        return Footprint(accesses, sum(flops) if flops else None)

    def gpu_bytes(self) -> int:
        """PyTorch tells only what it holds for the whole stream, so that is counted once."""
        held = {
            "torch" if step.uses_torch else step: model.gpu_bytes()
            for step, model in self._models.items()
        }
        return sum(held.values())

    def _in_turn(self, run: Callable[[LoadedStep], None], between_ops: BetweenOps) -> None:
        self._stopwatch.mark(0)
        for index, step in enumerate(self._models):
            if index and between_ops:
                between_ops()
            with about(step.name):
                run(step)
            self._stopwatch.mark(index + 1)

    def _enqueue_step(
        self, step: LoadedStep, on_host: dict[str, Array | None], between_ops: BetweenOps
    ) -> None:
        results: Arrays | None
        if on_host.keys().isdisjoint(step.feed.values()):
            for key, name in step.feed.items():
                if self._feeds[step][key] != self._places[name]:
                    nbytes = self._tensors[name].nbytes
                    self._runner.copy(self._feeds[step][key], self._places[name], nbytes)
            if (own := self._models[step].enqueue(between_ops)) is None:
                return
            results = _named(step, own)
        else:
            placed = {n: self._download(n) for n in step.feed.values() if n not in on_host}
            results = self._call_step(step, placed | on_host, between_ops)
        on_host |= dict.fromkeys(_named(step, self._models[step].outputs).keys() - results.keys())
        for name, array in results.items():
            if array.dtype.kind != "S" and TensorSpec.of(array) == self._tensors.get(name):
                arrays.upload(self._runner, self._places[name], array)
            else:
                on_host[name] = array

    def _call_step(
        self, step: LoadedStep, tensors: Mapping[str, Array | None], between_ops: BetweenOps
    ) -> Arrays:
        model, inputs, resized = self._models[step], {}, None
        for key in model.inputs:
            if (array := tensors.get(name := step.feed[key])) is None:
                raise ScheddError(f"this job made no {name!r} to feed it")
            inputs[key] = array
            if array.shape != model.inputs[key].shape:
                resized = ScheddError(
                    f"it was loaded for {name!r} as {model.inputs[key]}, and got "
                    f"{TensorSpec.of(array)}: pad that to a fixed size, as builtin:nms does"
                )
        if resized and not step.takes_any_size:
            raise resized
        if (results := model.call(inputs, between_ops)) is None:  # it runs only where it is bound
            if resized:
                raise resized
            for key, array in inputs.items():
                arrays.upload(self._runner, self._feeds[step][key], array)
            if (results := model.enqueue(between_ops)) is None:
                return {name: self._download(name) for name in _named(step, model.outputs)}
        return _named(step, results)

    def _is_wanted(self, name: str) -> bool:
        """A run may have results that the trials had not."""
        return any(is_within(name, each) for each in self._shared.source.outputs)

    def _answer(self, made: Mapping[str, Array | None]) -> Arrays:
        names = dict.fromkeys([*self.outputs, *filter(self._is_wanted, made)])
        return {name: array for name in names if (array := made.get(name)) is not None}

    def _download(self, name: str) -> Array:
        return arrays.download(self._runner, self._places[name], self._tensors[name])


def _named(step: LoadedStep, outputs: Mapping[str, _T]) -> dict[str, _T]:
    return {f"{step.name}.{name}": each for name, each in outputs.items()}
