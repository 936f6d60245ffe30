"""What an ONNX file says of itself: its inputs, and the bytes and FLOPs of one run."""

import math
from pathlib import Path
from typing import Any

import onnx

from schedd.runtimes.base import Footprint, Promised, settle_inputs
from schedd.tensors import Specs

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape")


class OnnxGraph:
    def __init__(self, path: Path, declared: Specs) -> None:
        model = onnx.load(path, load_external_data=False)
        weights = {tensor.name for tensor in model.graph.initializer}
        found = [value for value in model.graph.input if value.name not in weights]
        self.inputs = settle_inputs({value.name: _promised(value) for value in found}, declared)
        self.named_sizes: dict[str, int] = {}
        for value in found:
            shape = self.inputs[value.name].shape
            for dimension, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
                if dimension.dim_param:
                    self.named_sizes[dimension.dim_param] = size
                dimension.dim_value = size

        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        self.output_dtypes = {value.name: _promised(value).dtype for value in graph.output}
        shapes: dict[str, tuple[int, list[int]]] = {
            tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer
        }
        for value in (*found, *graph.value_info, *graph.output):
            if (tensor_type := value.type.tensor_type).elem_type:
                sizes = [
                    self.named_sizes.get(d.dim_param, d.dim_value) for d in tensor_type.shape.dim
                ]
                shapes[value.name] = tensor_type.elem_type, sizes
        nbytes = {
            name: onnx.helper.tensor_dtype_to_np_dtype(kind).itemsize * math.prod(shape)
            for name, (kind, shape) in shapes.items()
        }
        self.all_bytes = sum(nbytes.values())
        self.footprint = _footprint(graph.node, {n: s for n, (_, s) in shapes.items()}, nbytes)


def _footprint(nodes: Any, shapes: dict[str, list[int]], nbytes: dict[str, int]) -> Footprint:
    accesses, flops = [], 0
    for node in nodes:
        if node.op_type in _VIEWS:
            continue
        touched = [(hash(name), nbytes.get(name, 0)) for name in (*node.input, *node.output)]
        if node.op_type == "Gather":  # it reads only what it returns
            touched[0] = touched[0][0], touched[-1][1]
        accesses += touched
        if node.op_type in ("Conv", "MatMul", "Gemm"):
            left, right, out = (shapes.get(name) for name in (*node.input[:2], node.output[0]))
            if left and right and out:
                gemm_depth = math.prod(left) // max(out[0], 1)
                depth = {"Conv": math.prod(right[1:]), "MatMul": left[-1], "Gemm": gemm_depth}
                flops += 2 * math.prod(out) * depth[node.op_type]
    return Footprint(accesses, flops)


def _promised(value: Any) -> Promised:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return Promised(value.type.WhichOneof("value") or "of no stated type", [])
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return Promised(dtype, [d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim])
