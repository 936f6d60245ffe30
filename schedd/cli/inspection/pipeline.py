"""A pipeline's wiring. Only a run tells what a model gives, so its steps are tried on the CPU."""

import functools
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from msgspec.structs import replace

from schedd.config.kernel import KernelConfig
from schedd.config.models import ENGINE_SUFFIXES, is_file
from schedd.errors import ScheddError
from schedd.runtimes.base import Generative, Model, Source, Target
from schedd.system.terminal import stdout_to_stderr
from schedd.worker.loading import load_model
from schedd.worker.pipeline.steps import load_steps
from schedd.worker.state_store import check_state


def check_pipeline(source: Source, state: Mapping[str, str], *, afar: bool, on_gpu: bool) -> None:
    """What needs a GPU, or what only the machine `afar` may have, is left to the daemon."""
    try:
        source.samples.get(source.inputs)
    except ScheddError as error:
        if afar and any(isinstance(each, OSError) for each in _causes(error)):
            return
        raise
    with stdout_to_stderr():  # a factory may print
        steps, tensors = load_steps(source, functools.partial(_load, afar=afar, on_gpu=on_gpu))
    if len(steps) == len(source.steps):
        made = {name: spec for name, spec in tensors.items() if name not in source.inputs}
        check_state(state, source.inputs, made)


def _load(source: Source, *, afar: bool, on_gpu: bool) -> Model | Generative | None:
    if is_file(source.model) and not Path(source.folder, source.model).is_file():
        if afar:
            return None
        raise ScheddError(f"there is no file {source.model} in {source.folder}")
    if source.kernel:
        source.refuse("a CUDA kernel", "sizes", "batch", "half", "compile")
        outputs = KernelConfig.model_validate(source.kernel).outputs
        specs = {name: output.spec for name, output in outputs.items()}
        return cast("Model", SimpleNamespace(inputs=source.inputs, outputs=specs))
    if source.model.lower().endswith(ENGINE_SUFFIXES) or source.model.startswith("aggressor:"):
        return None
    if source.model.lower().endswith(".onnx"):
        source.refuse("an ONNX file", "half", "compile")
    try:  # neither key changes the outputs' types
        return load_model(replace(source, half=False, compile=False), Target(None, 2))
    except Exception as error:
        is_absent = any(isinstance(each, ImportError | OSError) for each in _causes(error))
        if afar if is_absent else on_gpu and _may_need_a_gpu(error):
            return None
        raise


def _may_need_a_gpu(error: Exception) -> bool:
    """Its factory failed, which may have been written for one, or a trial asked PyTorch for one."""
    walks = (traceback.walk_tb(each.__traceback__) for each in _causes(error))
    modules = {frame.f_globals.get("__name__") for walk in walks for frame, _ in walk}
    return "torch.cuda" in modules or not isinstance(error, ScheddError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
