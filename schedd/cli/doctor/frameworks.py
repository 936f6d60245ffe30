"""Whether the frameworks that the models need are installed, and can use the device."""

import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

from schedd.cli.doctor.results import Finding
from schedd.config import Config
from schedd.config.models import runtime_for
from schedd.devices.partitions.layout import only_visible
from schedd.devices.probe import ProbeFailed, ask_child

PROBE = "schedd.cli.doctor.probe_process"


class _Framework(NamedTuple):
    module: str | None  # whose presence shows that someone means to use it
    for_gpu: str = ""


_TORCH_FOR_GPU = "install a torch built for CUDA 13, as pytorch.org or JetPack gives it"
_BY_EXTRA = {
    "torch": _Framework("torch", _TORCH_FOR_GPU),
    "hf": _Framework("transformers", _TORCH_FOR_GPU),
    "onnx": _Framework("onnxruntime", "uninstall onnxruntime, and install the [onnx-gpu] extra"),
    "kernels": _Framework(None),
    "tensorrt": _Framework("tensorrt"),
}


def check_frameworks(config: Config | None, gpu_index: int | None) -> Iterator[Finding]:
    """Without a config it checks those that are installed, and none of them can fail."""
    if config:
        runtimes = (runtime_for(w.model) for w in config.workloads.values() if w.model)
        extras = list(dict.fromkeys(runtime.extra for runtime in runtimes if runtime))
    else:
        extras = [extra for extra in _BY_EXTRA if _is_installed(extra)]
        if not extras:
            mend = "install schedd with the extra for your models, such as [onnx] or [torch]"
            yield Finding("frameworks", "warn", "none is installed", mend)
    for extra in extras:
        try:
            found = ask_child(
                PROBE, extra, only_visible("" if gpu_index is None else str(gpu_index))
            )
        except ProbeFailed as cause:
            wanted = "onnx-gpu" if extra == "onnx" and gpu_index is not None else extra
            mend = f"install schedd with its [{wanted}] extra"
            if gpu_index is not None and _is_installed(extra):
                mend = _BY_EXTRA[extra].for_gpu or mend
            yield Finding(extra, "fail" if config else "warn", str(cause), mend)
        else:
            yield Finding(extra, "ok", found)


def _is_installed(extra: str) -> bool:
    module = _BY_EXTRA[extra].module
    return bool(module and importlib.util.find_spec(module))
