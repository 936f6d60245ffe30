"""Loads a pipeline's steps in order, each for the shapes and the values that it will be fed."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from schedd import toml_lines
from schedd.config.models import KERNEL_SUFFIXES, runtime_for
from schedd.config.steps import maker_of
from schedd.errors import ScheddError, one_line, suggest
from schedd.protocol.messages import BadInput
from schedd.runtimes.base import Generative, Model, Source, Step
from schedd.runtimes.declared import pick_outputs
from schedd.signature import Signature, Size
from schedd.tensors import DEFAULT_MAX_BYTES, Array, Specs, TensorSpec, decode_text

Loader = Callable[[Source], Model | Generative | None]  # None for one that cannot be loaded here
_NOT_CALLED_UNBOUND = ("tensorrt", "kernels")  # by extra
# Runtimes speak of a workload's keys. A step's inputs and example are what it is fed.
_REWORDED = {
    r"^inputs\.(.+?) says ": r"feed.\1 gives ",
    r"^inputs\.": "feed.",
    r"^inputs: (.*)declare each of those": r"feed: \1some are not fed: add them",
    r"^inputs: ": "feed: ",
    r"^sizes\.\S+ varies (.*), or remove sizes\.\S+$": r"the workload's sizes vary \1",
    r"^outputs: ": "",
    r" with the values of its example": " in a trial, whose values `example` can give",
    r"^input ('.*?') is .*, so give its shape.*": r"nothing feeds its input \1: add it to feed",
}


class LoadedStep:
    """One step's model, at each shape."""

    def __init__(self, step: Step, source: Source, model: Model) -> None:
        self.name, self.feed, self.source, self.first = step.name, step.feed, source, model
        self._shaped = {tuple(source.inputs.values()): model}
        runtime = runtime_for(source.model)
        assert runtime is not None
        self.uses_torch = runtime.extra in ("torch", "hf")
        self.takes_any_size = self.uses_torch or not source.is_warmed
        self.may_write_inputs = runtime.may_write_inputs
        self.is_callable_unbound = runtime.extra not in _NOT_CALLED_UNBOUND

    def model_for(self, tensors: Specs) -> Model:
        """`tensors` has at least those that feed it."""
        inputs = {key: tensors[name] for key, name in self.feed.items()}
        if (shapes := tuple(inputs.values())) not in self._shaped:
            with about(self.name):
                self._shaped[shapes] = self.first.shaped({k: inputs[k] for k in self.first.inputs})
        return self._shaped[shapes]

    def outputs_for(self, tensors: Specs) -> dict[str, TensorSpec]:
        outputs = self.model_for(tensors).outputs.items()
        return {f"{self.name}.{name}": _with_room(spec) for name, spec in outputs}


def load_steps(source: Source, load: Loader) -> tuple[list[LoadedStep], Specs]:
    """With every tensor, at the largest inputs. Steps that need one not loaded are left out."""
    signature = Signature(source.inputs, source.sizes)
    source.samples.settle(signature, streams=False)
    variants, values = signature.variants(), source.samples.get(source.inputs)
    loaded: list[LoadedStep] = []
    for step in source.steps:
        if not all(name in variants[0] for name in step.feed.values()):
            continue
        with about(step.name):
            own = _source_of(step, source, variants, values)
            if (model := load(own)) is None:
                continue
            if isinstance(model, Generative):
                raise ScheddError("it streams, and a step answers once: make it a workload")
            for name in (name for name in model.inputs if name not in step.feed):
                raise ScheddError(f"nothing feeds its input {name!r}: add it to feed")
            for name in (name for name in step.feed if name not in model.inputs):
                key, fix = toml_lines.key("feed", name), suggest(name, model.inputs)
                raise ScheddError(f"{key}: the model has no such input; {fix}")
            loaded.append(each := LoadedStep(step, own, model))
            pick_outputs(model.outputs, replace(own, outputs=_wanted_of(step, source)))
            if each.is_callable_unbound and _fed_by(step, source):
                results = own.samples.run(model.call, model.inputs) or {}
                values |= {f"{step.name}.{name}": array for name, array in results.items()}
        for tensors in variants:
            tensors |= each.outputs_for(tensors)
        _check_readers(step, source, model.outputs)
    return loaded, variants[0]


@contextlib.contextmanager
def about(step: str) -> Iterator[None]:
    """Says which step an error is about."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"step {step!r}: {error}") from error
    except Exception as error:
        text = str(error) if isinstance(error, ScheddError) else one_line(error)
        for pattern, words in _REWORDED.items():
            text = re.sub(pattern, words, text)
        raise ScheddError(f"step {step!r}: {text}") from error


def _source_of(
    step: Step, pipeline: Source, variants: Sequence[Specs], values: Mapping[str, Array]
) -> Source:
    inputs = {key: variants[0][name] for key, name in step.feed.items()}
    example = {
        key: decode_text(values[name]).tolist() if inputs[key].is_text else values[name]
        for key, name in step.feed.items()
        if name in values and values[name].size and values[name].shape == inputs[key].shape
    }
    sizes = _sizes_of(step, variants, ranged=not pipeline.is_warmed)
    used = [name.partition(".")[2] for name in _fed_by(step, pipeline)]
    takes_all = step.name in pipeline.outputs or step.source.model.lower().endswith(KERNEL_SUFFIXES)
    return replace(
        step.source,
        inputs=inputs,
        sizes=sizes,
        warmed=pipeline.is_warmed or not sizes,
        batched=pipeline.batched,
        example=example,
        outputs=() if takes_all else tuple(dict.fromkeys([*_wanted_of(step, pipeline), *used])),
    )


def _sizes_of(step: Step, variants: Sequence[Specs], *, ranged: bool) -> dict[str, Size]:
    """One for each set of axes that vary alike."""
    axes: dict[tuple[int, ...], list[tuple[str, int]]] = defaultdict(list)
    for key, name in step.feed.items():
        shapes = [tensors[name].shape for tensors in variants]
        if len(set(map(len, shapes))) > 1:
            raise ScheddError(f"{name!r} has more dimensions at some sizes than at others")
        for axis, seen in enumerate(zip(*shapes, strict=True)):
            if len(set(seen)) > 1:
                axes[seen].append((key, axis))
    return {
        "{}[{}]".format(*alike[0]): Size(
            (max(seen), min(seen)) if ranged else tuple(sorted(set(seen), reverse=True)),
            tuple(alike),
            ranged,
        )
        for seen, alike in axes.items()
    }


def _wanted_of(step: Step, pipeline: Source) -> tuple[str, ...]:
    parts = (name.partition(".") for name in pipeline.outputs)
    return tuple(output for maker, _, output in parts if maker == step.name and output)


def _fed_by(step: Step, pipeline: Source) -> list[str]:
    fed = (name for other in pipeline.steps for name in other.feed.values())
    return [name for name in fed if name not in pipeline.inputs and maker_of(name) == step.name]


def _check_readers(step: Step, pipeline: Source, outputs: Specs) -> None:
    names = [f"{step.name}.{name}" for name in outputs]
    for missing in (name for name in _fed_by(step, pipeline) if name not in names):
        reader = next(other for other in pipeline.steps if missing in other.feed.values())
        raise ScheddError(
            f"step {reader.name!r}: there is no tensor {missing!r}; {suggest(missing, names)}"
        )


def _with_room(spec: TensorSpec) -> TensorSpec:
    """A text that a model makes has the length that it had in one trial."""
    return replace(spec, max_bytes=max(spec.max_bytes, DEFAULT_MAX_BYTES)) if spec.is_text else spec
