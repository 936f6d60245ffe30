"""ONNX files."""

from pathlib import Path

import onnx

from schedd.cli.inspection.draft import Draft, fill_free_dimensions
from schedd.devices import DeviceRecord
from schedd.runtimes.base import Source
from schedd.runtimes.onnx_graph import axis_labels, promised_inputs


def inspect(source: Source, gpu: DeviceRecord | None) -> Draft:
    model = onnx.load(Path(source.folder, source.model), load_external_data=False)
    if not model.graph.output:
        raise ValueError("it holds no ONNX graph")
    return fill_free_dimensions(promised_inputs(model), source, axis_labels(model))
