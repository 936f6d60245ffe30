"""One call of a PyTorch module or another callable, for each shape of its inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from schedd.errors import ScheddError
from schedd.runtimes.base import Footprint, Model, Record, Source
from schedd.runtimes.declared import pick_outputs
from schedd.runtimes.pytorch.capture import RandomCapture
from schedd.runtimes.pytorch.device import (
    held_gpu_bytes,
    interleaved,
    tensor_at,
    text_in,
    to_device,
)
from schedd.runtimes.pytorch.footprint import trace
from schedd.runtimes.pytorch.random import TorchRandomness
from schedd.runtimes.pytorch.results import (
    Results,
    is_number,
    leaves_of,
    name_results,
    on_host,
    specs_of,
)
from schedd.runtimes.pytorch.state import ModuleState
from schedd.tensors import Arrays, Specs

Tensors = dict[str, Any]  # a string input is a `str`, or lists of them
Forward = Callable[[Tensors], Any]
_MOST_COMPILATIONS = 1024  # of one function; past its limit, Dynamo would quietly stop compiling


def forward_model(
    root: Any, forward: Forward, inputs: Specs, source: Source, device: torch.device
) -> Model:
    """`forward` calls `root`, which is a module on the device, or else is never captured."""
    if source.compile and not source.is_warmed:
        raise ScheddError("compile needs every shape at load, and sizes has too many: remove it")
    program = Program(forward, device, compiled=source.compile, source=source)
    program.find_state(root, inputs)
    if source.half:
        program.halve(root, inputs)
    if not isinstance(root, torch.nn.Module):
        program.on_host = "a replay would skip what it does on the host, as it is not a module"
    return TorchModel(program, inputs)


class Program:
    """What all the shapes of one model share."""

    def __init__(
        self,
        forward: Forward,
        device: torch.device,
        *,
        compiled: bool,
        source: Source | None = None,
    ) -> None:
        self.eager = forward
        self.device = device
        self.compiled = compiled
        self.state = ModuleState(torch.nn.Module(), lambda _: None)
        self.randomness = TorchRandomness(device)
        self.on_host: str | None = None  # why it must not be captured
        self._source = source or Source("", "")
        self._unchecked = bool(self._source.outputs)

    def find_state(self, root: Any, inputs: Specs) -> None:
        # Seeds 0 and 1 give the same example, and a state shows only if the inputs differ.
        self.state = ModuleState(root, lambda seed: self._trial(self.eager, inputs, 2 * seed))
        self.randomness = TorchRandomness(self.device, self.state.generators())

    def call(self, forward: Forward, inputs: Arrays) -> Results:
        tensors = to_device(inputs, self.device)
        with torch.inference_mode():
            return self.named(forward(tensors))

    def named(self, result: Any) -> Results:
        if self._unchecked:  # only once, since a job may lack a result that others have
            pick_outputs(leaves_of(result, self._source.outputs), self._source)
            self._unchecked = False
        return name_results(result, self._source.outputs)

    def halve(self, module: torch.nn.Module, inputs: Specs) -> None:
        whole = self.eager
        dtypes = {n: t.dtype for n, t in self._try(inputs).items() if isinstance(t, torch.Tensor)}
        self.state.undo_trials()
        module.half()
        torch.cuda.empty_cache()

        def halved(tensors: Tensors) -> Tensors:
            floats = (n for n, t in tensors.items() if torch.is_tensor(t) and t.is_floating_point())
            result = whole(tensors | {name: tensors[name].half() for name in floats})
            results = leaves_of(result, self._source.outputs)
            known = (name for name in dtypes if torch.is_tensor(results.get(name)))
            return results | {name: results[name].to(dtypes[name]) for name in known}

        def mixed(tensors: Tensors) -> Tensors:
            with torch.autocast(self.device.type, torch.float16, cache_enabled=False):
                return halved(tensors)

        self.eager = halved
        try:
            self.find_state(module, inputs)
        except ScheddError as error:
            if not isinstance(error.__cause__, RuntimeError):
                raise
            self.eager = mixed  # it makes float32 tensors of its own, as `image.float()` does
            self.find_state(module, inputs)

    def warm(self, inputs: Specs) -> Results:
        """The results of a trial. Afterwards nothing is left to compile for these shapes."""
        results = self._try(inputs)
        if self.compiled:
            # The worker captures the graphs, and a pool of compilers would outlive its use.
            options: Any = {"triton.cudagraphs": False, "compile_threads": 1}
            options["fallback_random"] = True  # or a seed gives other numbers than uncompiled
            limits = ("recompile_limit", "accumulated_recompile_limit")
            with torch._dynamo.config.patch(dict.fromkeys(limits, _MOST_COMPILATIONS)):
                self.state.restore(None)
                self._trial(torch.compile(self.eager, options=options), inputs)
        return results

    @functools.cached_property
    def fastest(self) -> Forward:
        """It never compiles: a branch that no trial took runs as plain PyTorch."""
        return torch._dynamo.run(self.eager) if self.compiled else self.eager

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Record | None]:
        # Shapes that depend on values are read on the host, which makes a capture fail.
        if self.on_host:
            raise ScheddError(self.on_host)
        self._refuse_host_draws()
        on_gpu = "cuda" in self.randomness.sources
        pool = contextlib.nullcontext() if on_gpu else torch.cuda.use_mem_pool(self._capture_pool)
        with self.state.capturing():
            with self.randomness.watching(), pool:
                yield self._random_capture.record if on_gpu else None
            self._refuse_host_draws()

    @functools.cached_property
    def _capture_pool(self) -> Any:
        torch.cuda.empty_cache()
        return torch.cuda.MemPool()

    @functools.cached_property
    def _random_capture(self) -> RandomCapture:
        return RandomCapture(self.randomness)

    def _refuse_host_draws(self) -> None:
        if self.randomness.sources - {"cuda"}:
            raise ScheddError(
                "a replay would repeat the random numbers that it draws on the host: draw them on "
                "the GPU, as with torch.randn(shape, device=x.device)"
            )

    def _try(self, inputs: Specs) -> Results:
        self.state.restore(None)
        with self.randomness.watching():
            results = self._trial(self.eager, inputs)
        self.state.note_trial()
        return results

    def _trial(self, forward: Forward, inputs: Specs, seed: int = 0) -> Results:
        return self._source.samples.run(functools.partial(self.call, forward), inputs, seed)


class TorchModel(Model):
    def __init__(self, program: Program, inputs: Specs) -> None:
        self._program = program
        self.yields = not program.compiled
        self.inputs, self.inner, self.randomness = inputs, program.state, program.randomness
        if not (results := program.warm(inputs)):
            raise ScheddError("a trial run returned nothing: give an example with which it does")
        self.outputs: Specs = specs_of(results)
        numbers = [name for name, result in results.items() if is_number(result)]
        self.readings = numbers if len(numbers) < len(results) else ()
        # Code that has found nothing often returns an empty tensor of just any type.
        self._dtypes = {n: self.outputs[n].dtype for n, r in results.items() if _has_type(r)}
        self._texts = {name: spec for name, spec in inputs.items() if spec.is_text}
        self._sends_text = any(spec.is_text for spec in self.outputs.values())
        for name in self._texts:
            program.on_host = program.on_host or f"it reads the text {name!r} on the host"
        for name in (n for n, r in results.items() if isinstance(r, np.ndarray) and r.size):
            program.on_host = program.on_host or (
                f"its result {name!r} is made on the host: leave it out of outputs"
            )

    def call(self, inputs: Arrays, between_ops: Callable[[], None] | None = None) -> Arrays:
        with interleaved(between_ops if self.yields else None):
            results = self._program.call(self._program.fastest, inputs)
        return self._to_host(results)

    def shaped(self, inputs: Specs) -> Model:
        model = TorchModel(self._program, inputs)
        self._check_dtypes(model._dtypes)
        # A detector has results for each image. A run with other names is answered from the host.
        outputs = self.outputs.items()
        model.outputs = {n: model.outputs.get(n) or spec.with_shape([0]) for n, spec in outputs}
        return model

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        device = self._program.device
        self._inputs = {n: tensor_at(inputs[n], s, device) for n, s in self.inputs.items()}
        numeric = {name: spec for name, spec in self.outputs.items() if not spec.is_text}
        self._outputs = {n: tensor_at(outputs[n], s, device) for n, s in numeric.items()}

    def enqueue(self, between_ops: Callable[[], None] | None = None) -> Arrays | None:
        return self._run(self._program.fastest, between_ops if self.yields else None)

    def capturing(self) -> contextlib.AbstractContextManager[Record | None]:
        return self._program.capturing()

    def footprint(self) -> Footprint:
        """Compiled code cannot be traced. It fuses operators, so this is its upper bound."""
        return trace(lambda: self._run(self._program.eager, None))

    def gpu_bytes(self) -> int:
        return held_gpu_bytes()

    def _run(self, forward: Forward, between_ops: Callable[[], None] | None) -> Arrays | None:
        state, inputs = self._program.state, dict(self._inputs)
        if state.names:  # it may keep an input, whose memory the next job fills
            inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        for name, spec in self._texts.items():
            inputs[name] = text_in(inputs[name], spec)
        with torch.inference_mode():
            with interleaved(between_ops):
                results = self._program.named(forward(inputs))
            spilled = None
            # copy_ would broadcast or cast a changed result without a word.
            if self._sends_text or specs_of(results) != self.outputs:
                spilled = self._to_host(results)
            else:
                for name, buffer in self._outputs.items():
                    buffer.copy_(torch.as_tensor(results[name]))
            state.after_run()
        return spilled

    def _to_host(self, results: Results) -> Arrays:
        specs = specs_of(results)
        self._check_dtypes({n: specs[n].dtype for n, r in results.items() if _has_type(r)})
        return on_host(results)

    def _check_dtypes(self, dtypes: Mapping[str, str]) -> None:
        for name, dtype in dtypes.items():
            if (loaded := self._dtypes.get(name, dtype)) != dtype:
                raise ScheddError(
                    f"outputs must keep their dtypes: {name!r} was {loaded} at load, "
                    f"and is now {dtype}"
                )


def _has_type(result: object) -> bool:
    return isinstance(result, torch.Tensor) and result.numel() > 0
