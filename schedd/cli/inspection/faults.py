"""What a daemon would refuse in each model, as far as that shows without loading it."""

import importlib.util
from pathlib import Path

from schedd.admission.candidates import check_image
from schedd.cli.inspection import READABLE, explained, stated_inputs
from schedd.cli.inspection.pipeline import check_pipeline
from schedd.config import Config, WorkloadConfig
from schedd.config.models import is_file, runtime_for
from schedd.daemon.workers.specs import source_of
from schedd.errors import ScheddError, suggest
from schedd.runtimes.base import Source
from schedd.signature import Signature


def find_faults(config: Config, afar: bool = False) -> dict[str, str]:
    """`afar` is for another machine, which may have files and packages that this one lacks."""
    faults, on_gpu = {}, config.device.gpu_index is not None
    for name, workload in config.workloads.items():
        try:
            if workload.steps:
                source = source_of(config, workload)
                check_pipeline(source, workload.state, afar=afar, on_gpu=on_gpu)
                check_image(name, workload, workload.signature)
            elif workload.model:
                _check(name, workload, source_of(config, workload), afar=afar)
        except ScheddError as error:
            faults[name] = str(error).removeprefix(f"workloads.{name}.")
    return faults


def _check(name: str, workload: WorkloadConfig, source: Source, *, afar: bool) -> None:
    runtime = runtime_for(source.model)
    assert runtime is not None
    if runtime.extra in ("onnx", "tensorrt", "kernels"):
        source.refuse("this kind of model", "half", "compile")
    inputs, found = source.inputs, Path(source.folder, source.model).is_file()
    if is_file(source.model) and not (found or afar):
        raise ScheddError(f"there is no file {source.model} in {source.folder}")
    if runtime.extra == "hf" and not afar:
        with explained("hf"):
            from schedd.cli.inspection.huggingface import without_weights

            without_weights(source)
    readable = not afar or (found and importlib.util.find_spec(runtime.extra))
    if readable and source.model.lower().endswith(READABLE):
        inputs = dict(stated_inputs(source))
        for key in workload.state.keys() - inputs.keys():
            raise ScheddError(f"state: it has no input {key!r}; {suggest(key, inputs)}")
    if inputs and not afar:
        source.samples.example.check_shapes(Signature(inputs, source.sizes))
    if inputs:
        check_image(name, workload, Signature(inputs, source.sizes))
