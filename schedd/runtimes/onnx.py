"""ONNX files, through ONNX Runtime."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from schedd.errors import ScheddError
from schedd.runtimes.base import Footprint, Model, Source, Target, check_dtype
from schedd.runtimes.onnx_graph import OnnxGraph
from schedd.tensors import Specs, TensorSpec, sample

_CUDA = "CUDAExecutionProvider"


def load(source: Source, target: Target) -> Model:
    path = Path(source.folder, source.model)
    if target.stream is not None and _CUDA not in ort.get_available_providers():
        raise ScheddError(
            "this ONNX Runtime has no CUDA provider and would run the model on the CPU: "
            'install onnxruntime-gpu in its place, or set device.id = "cpu"'
        )
    graph = OnnxGraph(path, source.inputs)
    for name, dtype in graph.output_dtypes.items():
        check_dtype(f"output {name!r}", dtype)
    session = _open(path, target, graph.named_sizes)
    return OnnxModel(session, graph, on_gpu=target.stream is not None)


class OnnxModel:
    yields = False

    def __init__(self, session: Any, graph: OnnxGraph, *, on_gpu: bool) -> None:
        self._session = session
        self._memory = "cuda" if on_gpu else "cpu"
        self._binding = session.io_binding()
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._graph = graph
        self.inputs: Specs = graph.inputs
        results = zip(session.get_outputs(), session.run(None, sample(self.inputs, 0)), strict=True)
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

    def footprint(self) -> Footprint:
        return self._graph.footprint

    def gpu_bytes(self) -> int:
        return self._graph.all_bytes  # as if no buffer were reused: ONNX Runtime does not tell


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
