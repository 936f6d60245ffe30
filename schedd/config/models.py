"""The forms that a workload's `model` may take, and the runtime that loads each."""

from collections.abc import Sized
from typing import NamedTuple


class Runtime(NamedTuple):
    module: str
    extra: str  # the pip extra that installs its framework
    may_write_inputs: bool = False  # it runs the user's own code on them


PIPELINE = "pipeline"  # the `model` of a workload that has `steps`, and no runtime
BUILTIN = "builtin:"
ENGINE_SUFFIXES = (".engine", ".plan")
SCRIPT_SUFFIXES = (".pt", ".ts", ".torchscript", ".jit")
KERNEL_SUFFIXES = (".cu", ".ptx", ".cubin")
_PYTORCH = Runtime("schedd.runtimes.pytorch.runtime", "torch", may_write_inputs=True)
_KERNEL = Runtime("schedd.runtimes.cuda_kernel", "kernels", may_write_inputs=True)
_BY_PREFIX = {
    "python:": _PYTORCH,
    "hf:": Runtime("schedd.runtimes.huggingface.runtime", "hf"),
    BUILTIN: Runtime("schedd.runtimes.builtin", "torch"),
    "aggressor:": Runtime("schedd.runtimes.aggressors", "kernels"),
}
_BY_SUFFIX = {
    **dict.fromkeys((".pt2", *SCRIPT_SUFFIXES), _PYTORCH),
    ".onnx": Runtime("schedd.runtimes.onnx.runtime", "onnx"),
    **dict.fromkeys(ENGINE_SUFFIXES, Runtime("schedd.runtimes.tensorrt.runtime", "tensorrt")),
    **dict.fromkeys(KERNEL_SUFFIXES, _KERNEL),
}
MODEL_FORMS = (
    "a .onnx, .pt2, .engine, .plan, .cu, .ptx or .cubin file, TorchScript as .pt, .ts or "
    '.torchscript, "python:module:factory" or "hf:NAME"'
)


def is_file(model: str) -> bool:
    return model != PIPELINE and not model.startswith(tuple(_BY_PREFIX))


def check_keys(model: str, args: Sized, plugins: Sized, *, has_kernel: bool) -> None:
    """Of those that go with only one kind of model. Raises ValueError."""
    if args and not model.startswith(("python:", BUILTIN)):
        raise ValueError("args are passed only to a python:module:factory model: remove them")
    if plugins and not model.lower().endswith(ENGINE_SUFFIXES):
        raise ValueError("plugins are only for a TensorRT engine: remove them")
    if model.lower().endswith(KERNEL_SUFFIXES) != has_kernel:
        raise ValueError(
            "a kernel table goes with a .cu, .ptx or .cubin model: "
            + ("remove it" if has_kernel else "add one, with its grid, block and outputs")
        )


def runtime_for(model: str) -> Runtime | None:
    for prefix, runtime in _BY_PREFIX.items():
        if model.startswith(prefix):
            return runtime
    for suffix, runtime in _BY_SUFFIX.items():
        if model.lower().endswith(suffix):
            return runtime
    return None
