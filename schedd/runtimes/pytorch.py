"""PyTorch models: `python:module:factory` and `.pt2` files."""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.overrides import TorchFunctionMode

from schedd.errors import ScheddError
from schedd.runtimes.base import (
    Footprint,
    Model,
    Promised,
    Source,
    Target,
    check_dtype,
    settle_inputs,
)
from schedd.runtimes.torch_footprint import trace
from schedd.tensors import Specs, TensorSpec, sample

Forward = Callable[[dict[str, torch.Tensor]], Any]


def load(source: Source, target: Target) -> Model:
    device = prepare(target)
    loader = _from_factory if source.model.startswith("python:") else _from_export
    return TorchModel(*loader(source, device), device)


def prepare(target: Target) -> torch.device:
    """Points this thread's PyTorch at the target."""
    torch.set_num_threads(target.threads)
    if target.stream is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ScheddError(
            f"PyTorch {torch.__version__} cannot use this GPU: install a build for its CUDA driver"
        )
    device = torch.device("cuda", 0)
    torch.cuda.set_stream(torch.cuda.ExternalStream(target.stream, device))  # type: ignore[no-untyped-call]
    return device


class TorchModel:
    yields = True

    def __init__(self, forward: Forward, inputs: Specs, device: torch.device) -> None:
        self._forward = forward
        self._device = device
        self.inputs = inputs
        trial = {name: torch.from_numpy(a).to(device) for name, a in sample(inputs, 0).items()}
        with torch.inference_mode():
            results = _name_outputs(forward(trial))
        self.outputs: Specs = {name: _output_spec(name, t) for name, t in results.items()}

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        self._inputs = {name: self._wrap(inputs[name], s) for name, s in self.inputs.items()}
        self._outputs = {name: self._wrap(outputs[name], s) for name, s in self.outputs.items()}

    def enqueue(self, between_ops: Callable[[], None] | None = None) -> None:
        with torch.inference_mode():
            with _Interleaved(between_ops) if between_ops else contextlib.nullcontext():
                results = _name_outputs(self._forward(self._inputs))
            # copy_ would broadcast or cast a changed result without a word.
            if (specs := {n: _output_spec(n, t) for n, t in results.items()}) != self.outputs:
                got, loaded = ({n: str(s) for n, s in d.items()} for d in (specs, self.outputs))
                raise ScheddError(f"outputs must keep their shapes: {loaded} at load, now {got}")
            for name, buffer in self._outputs.items():
                buffer.copy_(results[name])

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        torch.cuda.empty_cache()
        self._pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(self._pool):
            yield

    def footprint(self) -> Footprint:
        return trace(self.enqueue)

    def gpu_bytes(self) -> int:
        # Each workload has its own stream, so this holds even in a shared process.
        stream = torch.cuda.current_stream().cuda_stream
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        return sum(segment["total_size"] for segment in segments if segment["stream"] == stream)

    def _wrap(self, address: int, spec: TensorSpec) -> torch.Tensor:
        typestr = np.dtype(spec.dtype).str
        layout = {"shape": spec.shape, "typestr": typestr, "data": (address, False), "version": 3}
        if self._device.type == "cpu":
            return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=layout)))
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout))


class _Interleaved(TorchFunctionMode):
    def __init__(self, between_ops: Callable[[], None]) -> None:
        self._between_ops = between_ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor | tuple):  # not for a look at a shape or dtype
            self._between_ops()
        return result


def _from_factory(source: Source, device: torch.device) -> tuple[Forward, Specs]:
    if not source.inputs:
        raise ScheddError(
            "a Python model does not say what it takes, so declare each input, for example "
            'inputs.image = { dtype = "uint8", shape = [1, 224, 224, 3] }'
        )
    sys.path.append(source.folder)
    try:
        factory = pkgutil.resolve_name(source.model.removeprefix("python:"))
    except (ImportError, AttributeError, ValueError) as error:
        raise ScheddError(
            f"{error}: write python:module:factory, with the module installed or in {source.folder}"
        ) from None
    module = factory(**source.args)
    if not isinstance(module, torch.nn.Module):
        raise ScheddError(f"the factory must return a torch.nn.Module, not {type(module).__name__}")
    module = module.to(device).eval()

    parameters = inspect.signature(module.forward).parameters
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not parameters.keys().isdisjoint(source.inputs) or (open_ended and len(parameters) == 1):
        return lambda inputs: module(**inputs), source.inputs
    return lambda inputs: module(*inputs.values()), source.inputs


def _from_export(source: Source, device: torch.device) -> tuple[Forward, Specs]:
    with Path(source.folder, source.model).open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), device)
    examples = {n.name: n.meta["val"] for n in program.graph.find_nodes(op="placeholder")}
    # Arguments that were not tensors at export are listed by their value.
    arguments = program.graph_signature.user_inputs
    promised = {
        name: Promised(_dtype(example), [n if type(n) is int else None for n in example.shape])
        for name in arguments
        if isinstance(name, str) and isinstance(example := examples.get(name), torch.Tensor)
    }
    module = program.module()

    def forward(inputs: dict[str, torch.Tensor]) -> Any:
        leaves = [inputs[a] if isinstance(a, str) and a in inputs else a for a in arguments]
        args, kwargs = program.call_spec.in_spec.unflatten(leaves)
        return module(*args, **kwargs)

    return forward, settle_inputs(promised, source.inputs)


def _name_outputs(result: Any) -> dict[str, torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return {"output": result}
    named = {}
    if isinstance(result, Mapping):
        named = dict(result)
    elif isinstance(result, tuple | list):
        names = getattr(result, "_fields", None) or [f"output_{i}" for i in range(len(result))]
        named = dict(zip(names, result, strict=True))
    odd = [v for k, v in named.items() if not (isinstance(k, str) and isinstance(v, torch.Tensor))]
    if odd or not named:
        inside = f" that holds a {type(odd[0]).__name__}" if odd else ""
        raise ScheddError(
            f"it returns a {type(result).__name__}{inside}: return a tensor, a tuple of tensors "
            "or a dict of tensors with string keys"
        )
    return named


def _output_spec(name: str, tensor: torch.Tensor) -> TensorSpec:
    # NumPy has no bfloat16, and float32 holds every such value exactly.
    dtype = "float32" if tensor.dtype is torch.bfloat16 else _dtype(tensor)
    check_dtype(f"output {name!r}", dtype)
    return TensorSpec(dtype, tuple(tensor.shape))


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
