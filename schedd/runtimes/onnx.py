"""ONNX files, through ONNX Runtime."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from schedd.errors import ScheddError
from schedd.runtimes.base import Model, Promised, Source, Target, check_dtype, settle_inputs
from schedd.tensors import Specs, TensorSpec, sample

_CUDA = "CUDAExecutionProvider"
_ONNX_DTYPES = {"float": "float32", "double": "float64"}


def load(source: Source, target: Target) -> Model:
    path = Path(source.folder, source.model)
    path.stat()  # a missing file is told in the same words for every runtime
    if target.stream is not None and _CUDA not in ort.get_available_providers():
        raise ScheddError(
            "this ONNX Runtime has no CUDA provider and would run the model on the CPU: "
            'install onnxruntime-gpu in its place, or set device.id = "cpu"'
        )
    inputs, sizes = _read_inputs(path, source.inputs)
    return OnnxModel(_open(path, target, sizes), inputs, on_gpu=target.stream is not None)


class OnnxModel:
    yields = False

    def __init__(self, session: Any, inputs: Specs, *, on_gpu: bool) -> None:
        self._session = session
        self._memory = "cuda" if on_gpu else "cpu"
        self._binding = session.io_binding()
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        for output in session.get_outputs():
            check_dtype(f"output {output.name!r}", _dtype(output))
        results = zip(session.get_outputs(), session.run(None, sample(inputs, 0)), strict=True)
        self.inputs = inputs
        self.outputs: Specs = {output.name: TensorSpec.of(array) for output, array in results}

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        for bind, specs, addresses in (
            (self._binding.bind_input, self.inputs, inputs),
            (self._binding.bind_output, self.outputs, outputs),
        ):
            for name, spec in specs.items():
                bind(name, self._memory, 0, np.dtype(spec.dtype).type, spec.shape, addresses[name])

    def enqueue(self, between_ops: Callable[[], None] | None = None) -> None:
        self._session.run_with_iobinding(self._binding, self._run_options)

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # its arena gives nothing back while the session lives


def _read_inputs(path: Path, declared: Specs) -> tuple[Specs, dict[str, int]]:
    """The inputs, and the size that they give each named dimension."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    found = ort.InferenceSession(path, options, ["CPUExecutionProvider"]).get_inputs()
    promised = {
        i.name: Promised(_dtype(i), [n if isinstance(n, int) else None for n in i.shape])
        for i in found
    }
    inputs = settle_inputs(promised, declared)
    dimensions = (pair for i in found for pair in zip(i.shape, inputs[i.name].shape, strict=True))
    return inputs, {name: size for name, size in dimensions if isinstance(name, str)}


def _open(path: Path, target: Target, sizes: Mapping[str, int]) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = target.threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, size in sizes.items():  # lets shape arithmetic, which runs on the CPU, fold away
        options.add_free_dimension_override_by_name(name, size)
    provider: Any = "CPUExecutionProvider"
    if target.stream is not None:
        ort.preload_dlls()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        provider = (_CUDA, {"user_compute_stream": str(target.stream)})
    session = ort.InferenceSession(path, options, [provider], enable_fallback=0)
    if target.stream is not None and _CUDA not in session.get_providers():
        raise ScheddError("ONNX Runtime could not start its CUDA provider: see its log above")
    return session


def _dtype(node: Any) -> str:
    name: str = node.type.removeprefix("tensor(").removesuffix(")")
    return _ONNX_DTYPES.get(name, name) if node.type.startswith("tensor(") else str(node.type)
