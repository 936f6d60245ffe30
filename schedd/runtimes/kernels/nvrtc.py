"""Compiles CUDA C++ to a cubin. It needs NVRTC, but no GPU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from schedd.errors import ScheddError
from schedd.runtimes.kernels.architecture import Architecture


def compile_cubin(source: str, name: str, arch: str, include: Sequence[Path] = ()) -> bytes:
    """`name` is the file name for messages, and `arch` is like "sm_90"."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:
        raise ScheddError("NVRTC is missing: install schedd with its [kernels] extra") from None
    known = [Architecture(divmod(number, 10)) for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    if Architecture.named(arch)._replace(suffix="") not in known:
        raise ScheddError(
            f"NVRTC {major}.{minor} compiles for {', '.join(map(str, known))}, not for {arch}: "
            "give a cubin from a toolkit that does"
        )
    folders = [*include, *filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]
    options = [f"--gpu-architecture={arch}", *(f"--include-path={folder}" for folder in folders)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
    try:
        (code,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if code != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            problems = log.rstrip(b"\0\n").decode(errors="replace") or code.name
            raise ScheddError(f"does not compile for {arch}:\n{problems}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)
