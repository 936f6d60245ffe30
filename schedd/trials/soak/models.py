"""Models whose answers show which job they belong to, and which workload, weights and state."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from schedd.tensors import Array

SHAPE = (1, 2, 4, 3)  # also a small image
STATE = {"before": "after"}


def write_model(path: Path, factor: int, shape: tuple[int, ...] = SHAPE) -> str:
    """y = factor * x, from uint8 to int32."""
    weights = numpy_helper.from_array(np.array(factor, np.int32), "factor")
    return _write(path, shape, [helper.make_node("Mul", ["wide", "factor"], ["y"])], [weights])


def write_tuned(path: Path) -> str:
    """y = x + version, with the weights in a file of their own, which a runtime may map."""
    weights = numpy_helper.from_array(np.zeros(SHAPE, np.int32), "version")
    path.with_suffix(".data").write_bytes(weights.raw_data)
    external_data_helper.set_external_data(weights, path.with_suffix(".data").name)
    weights.ClearField("raw_data")
    return _write(path, SHAPE, [helper.make_node("Add", ["wide", "version"], ["y"])], [weights])


def overwrite_weights(path: Path, version: int) -> None:
    """In place, as `cp` does."""
    path.with_suffix(".data").write_bytes(np.full(SHAPE, version, np.int32).tobytes())


def write_sum(path: Path, shape: tuple[int, ...] = SHAPE) -> str:
    """y = after = before + x, so with `STATE` it is the sum of a client's steps."""
    nodes = [
        helper.make_node("Add", ["wide", "before"], ["after"]),
        helper.make_node("Identity", ["after"], ["y"]),
    ]
    return _write(path, shape, nodes, [], STATE)


def _write(
    path: Path,
    shape: tuple[int, ...],
    nodes: list[onnx.NodeProto],
    weights: list[TensorProto],
    state: Mapping[str, str] = {},
) -> str:
    def wide(*names: str) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, TensorProto.INT32, shape) for name in names]

    graph = helper.make_graph(
        [helper.make_node("Cast", ["x"], ["wide"], to=TensorProto.INT32), *nodes],
        "soak",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, shape), *wide(*state)],
        wide("y", *state.values()),
        weights,
    )
    opset = helper.make_opsetid("", 17)
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=8), path)
    return str(path)


def is_right(outputs: dict[str, Array], x: Array, factor: int) -> bool:
    y = outputs.get("y")
    return len(outputs) == 1 and y is not None and np.array_equal(y, factor * x.astype(np.int32))
