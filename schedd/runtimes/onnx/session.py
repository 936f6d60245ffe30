"""The ONNX Runtime session of a model, opened so that it can be captured if it can."""

import functools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx.inliner
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from schedd import toml_lines
from schedd.errors import ScheddError
from schedd.runtimes.base import Source, Target
from schedd.runtimes.declared import can_send, check_dtype
from schedd.runtimes.onnx.edits import locate_data, narrow, unstate
from schedd.runtimes.onnx.graph import OnnxGraph, dtype_of, read_model
from schedd.runtimes.onnx.proof import Finding, examine
from schedd.runtimes.onnx.shapes import ShapeArithmetic
from schedd.signature import Signature
from schedd.tensors import STRING, Arrays, Specs, decode_text, encode_text

log = logging.getLogger(__name__)
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Session:
    """What all the shapes of one model share."""

    def __init__(
        self, graph: OnnxGraph, source: Source, target: Target, finding: Finding | None = None
    ) -> None:
        self.graph, self.source, self.target = graph, source, target
        self.finding = finding = finding or self._examine(*_extremes(graph.inputs, source))
        if finding.by_values and source.batched:
            raise ScheddError(
                f"its {finding.by_values} gives shapes that depend on values, so its jobs cannot "
                "be joined: remove batch"
            )
        self.shapes: list[Specs] = []
        self.why_eager: str | None = None
        # No run writes these to their places.
        self._passed_on = passed_on = graph.inputs.keys() & graph.outputs
        self.answers_on_host = bool(finding.by_values or passed_on)
        if finding.by_values:
            self.why_eager = f"its {finding.by_values} gives shapes that depend on values"
        elif passed_on:
            self.why_eager = f"its input {min(passed_on)!r} is an output too"
        elif graph.draws:
            self.why_eager = f"a replay would repeat the random numbers of its {graph.draws}"
        elif not source.is_warmed:
            self.why_eager = "it has too many shapes"
        self._arithmetic: ShapeArithmetic | None = None
        self._probe: Any = None
        self._doubtful: Session | None = None
        self.shape_input_bytes = 0
        whole = not self.why_eager and (
            self._open_on_device(self._file()) or self._open_remainder()
        )
        self.runtime = runtime = whole or self._open(self._file())
        if not (whole or self.why_eager):
            self.why_eager = "ONNX Runtime runs some of its operators on the CPU"
        _check_outputs(runtime)
        if target.stream is not None and not self.why_eager:
            for given, memory in zip(
                runtime.get_inputs(), runtime.get_input_memory_infos(), strict=False
            ):
                if memory.name != "Cuda" and given.name in graph.read:
                    self.why_eager = f"ONNX Runtime reads its input {given.name!r} on the CPU"

    def for_shape(self, inputs: Specs) -> "Session":
        """This one, unless that shape takes a branch of which less can be proved."""
        if self.finding.by_values or not self.graph.has_if:
            return self
        finding = self._examine(inputs)
        if finding.is_proof or not (finding.by_values or self.finding.is_proof):
            return self
        if not self._doubtful:
            finding = finding._replace(misstated=self.finding.misstated)
            self._doubtful = Session(self.graph, self.source, self.target, finding)
        return self._doubtful.for_shape(inputs)

    def why_unbound(self, outputs: Specs) -> str | None:
        """Why ONNX Runtime would not use tensors where they lie, if these were its results."""
        for each in (*self.runtime.get_inputs(), *self.runtime.get_outputs()):
            if STRING in each.type or "optional" in each.type:
                return f"ONNX Runtime passes {each.name!r} only on the host, as a {each.type}"
        for each in () if self.answers_on_host else self.runtime.get_outputs():
            shape = outputs[each.name].shape
            sizes = zip(each.shape, shape, strict=False)
            if each.shape and (
                len(each.shape) != len(shape) or any(type(n) is int and n != m for n, m in sizes)
            ):
                return f"ONNX Runtime gives {each.name!r} another shape than its {each.shape}"
        return None

    def call(self, inputs: Arrays) -> Arrays:
        # The CUDA provider reads an input back as an output without waiting for its upload.
        passed_on = {name: inputs[name].copy() for name in self._passed_on}
        return {**run(self.runtime, self.graph.outputs, inputs), **passed_on}

    def shape_inputs(self, inputs: Specs) -> Arrays:
        """What stands in for the model's arithmetic on these shapes, if that was taken out."""
        if not self._arithmetic:
            return {}
        found = self._arithmetic.inputs(self._compute(self._arithmetic, inputs))
        self.shape_input_bytes += sum(array.nbytes for array in found.values())
        return found

    def end_shaping(self) -> None:
        """Frees the other copies of the weights."""
        self._arithmetic = self._probe = None

    def _examine(self, *shapes: Specs) -> Finding:
        return examine(self.graph.outline, shapes)

    def _model(self) -> onnx.ModelProto:
        model = read_model(self.graph.path)
        narrow(model.graph, self.graph.inputs, self.graph.outputs)
        locate_data(model.graph, self.graph.path)
        if self.finding.misstated:
            unstate(model.graph, self.graph.fixed_sizes)
        return model

    def _file(self) -> Path | bytes:
        """The file itself where it can be, since a copy takes as much memory as its weights."""
        is_edited = self.graph.is_edited or self.finding.misstated
        return self._model().SerializeToString() if is_edited else self.graph.path

    def _compute(self, arithmetic: ShapeArithmetic, inputs: Specs) -> Arrays:
        return self.source.samples.run(
            functools.partial(run, self._probe, arithmetic.values), inputs
        )

    def _open_remainder(self) -> Any:
        """A session without the arithmetic on shapes, if that is all that runs on the CPU."""
        if not self.finding.is_proof:  # or that arithmetic might depend on a job's values
            return None
        arithmetic = ShapeArithmetic(onnx.inliner.inline_local_functions(self._model()))
        if not arithmetic.values:
            return None
        try:
            self._probe = self._open(arithmetic.probe().SerializeToString())
            remainder = arithmetic.remainder(self._compute(arithmetic, self.graph.inputs))
            runtime = self._open_on_device(remainder.SerializeToString())
        except Exception as error:  # such as a value in bfloat16, which NumPy lacks
            log.warning("its arithmetic on shapes cannot be done beforehand: %s", error)
            runtime = None
        self._arithmetic = arithmetic
        if not runtime:
            self.end_shaping()
        return runtime

    def _open_on_device(self, model: Path | bytes) -> Any:
        """None if an operator would run on the CPU."""
        try:
            return self._open(model, all_on_device=True)
        except Fail as error:
            if "fallback to CPU EP" not in str(error):
                raise
            return None

    def _open(self, model: Path | bytes, *, all_on_device: bool = False) -> Any:
        options = session_options(self.target.threads)
        if isinstance(model, bytes):
            options.add_session_config_entry(_DATA_FOLDER, self.graph.data_folder)
        options.enable_mem_pattern = self.source.is_warmed  # it keeps each shape's plan for good
        # This lets shape arithmetic, which runs on the CPU, fold away.
        for name, size in self.graph.fixed_sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        provider: Any = CPU
        if self.target.stream is not None:
            ort.preload_dlls()
            if all_on_device:
                options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            settings = {"user_compute_stream": str(self.target.stream)}
            if not self.source.is_warmed:  # or a job at a new size would wait for a search
                settings["cudnn_conv_algo_search"] = "HEURISTIC"
            provider = CUDA, settings
        session = ort.InferenceSession(model, options, [provider], enable_fallback=0)
        if provider != CPU and CUDA not in session.get_providers():
            raise ScheddError("ONNX Runtime could not start its CUDA provider: see its log above")
        session._model_bytes = None  # it keeps them only so that it could change its providers
        return session


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # it raises its errors too, and would warn in each job's run
    return options


def run(runtime: Any, names: list[str], inputs: Arrays) -> Arrays:
    """ONNX Runtime's own call, from host to host."""
    given = {n: decode_text(a) if a.dtype.kind == "S" else a for n, a in inputs.items()}
    results = {}
    for name, array in zip(names, runtime.run(names, given), strict=True):
        if array is None:
            raise ScheddError(f"its optional output {name!r} has no value: leave it out of outputs")
        results[name] = encode_text(array) if array.dtype == object else array
    return results


def _extremes(inputs: Specs, source: Source) -> Iterator[Specs]:
    """A stated shape that holds at one size may not at another."""
    yield inputs
    if source.batched:
        yield {
            n: s.with_shape([2 * s.shape[0], *s.shape[1:]]) if s.shape else s
            for n, s in inputs.items()
        }
    elif source.varying_axes:
        yield Signature(dict(inputs), source.sizes).variants()[-1]


def _check_outputs(runtime: Any) -> None:
    dtypes = {each.name: _dtype(each.type) for each in runtime.get_outputs()}
    sendable = [name for name, dtype in dtypes.items() if can_send(dtype)]
    for name, dtype in dtypes.items():
        if sendable and name not in sendable:
            raise ScheddError(
                f"output {name!r} is {dtype}, which schedd cannot send: convert it in the model, "
                f"or leave it out, for example {toml_lines.line(['outputs'], sendable)}"
            )
        check_dtype(f"output {name!r}", dtype)


def _dtype(kind: str) -> str:
    """From ONNX Runtime's name, such as `tensor(float)`."""
    tensor = re.fullmatch(r"(?:optional\()?tensor\((\w+)\)+", kind)
    return dtype_of(onnx.TensorProto.DataType.Value(tensor[1].upper())) if tensor else kind
