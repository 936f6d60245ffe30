"""Assembles PTX to a cubin. It needs nvJitLink, but no GPU.

The driver could do this at load, but then registers and shared memory would be unknown to a plan.
"""

import re

from cuda.bindings import nvjitlink

from schedd.errors import ScheddError
from schedd.runtimes.kernels.architecture import Architecture

_COMMENT = re.compile(r"//.*?$|/\*.*?\*/", re.MULTILINE | re.DOTALL)
_HEADER = re.compile(r"\.version\s+([0-9]+)\.([0-9]+)\s+\.target\s[^.]*?\b(sm_[0-9]+[af]?)\b")
# The PTX ISA version that brought each recent target.
_FIRST_ISA = {
    "sm_89": (7, 8),
    "sm_90": (7, 8),
    "sm_100": (8, 6),
    "sm_103": (8, 8),
    "sm_110": (9, 0),
    "sm_120": (8, 7),
    "sm_121": (8, 8),
}


def read_target(source: str) -> Architecture:
    if not (header := _HEADER.search(_COMMENT.sub("", source))):
        raise ScheddError("is not PTX, which starts with .version and .target: use `nvcc -ptx`")
    version, target = (int(header[1]), int(header[2])), header[3]
    if version < (first := _FIRST_ISA.get(target.rstrip("af"), version)):
        raise ScheddError(
            f"{target} needs PTX ISA {first[0]}.{first[1]}, but its .version is "
            f"{version[0]}.{version[1]}: build it with a newer toolkit"
        )
    return Architecture.named(target)


def assemble(source: str, name: str, architecture: Architecture) -> bytes:
    try:
        major, minor = nvjitlink.version()
    except RuntimeError:
        raise ScheddError("nvJitLink is missing: install schedd with its [kernels] extra") from None
    tool = f"nvJitLink {major}.{minor}"
    try:
        linker = nvjitlink.create(1, [f"-arch={architecture}"])
    except nvjitlink.nvJitLinkError:
        raise ScheddError(f"{tool} cannot assemble for {architecture}: give a cubin") from None
    try:
        text = source.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), name)
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
        return bytes(image)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker) + 1)
        nvjitlink.get_error_log(linker, log)
        problems = log.rstrip(b"\0\n").decode(errors="replace") or str(error)
        if newer := re.search(r"Unsupported \.version ([0-9.]+)", problems):
            raise ScheddError(
                f"PTX ISA {newer[1]} is too new for {tool}: upgrade nvidia-nvjitlink, build the "
                "PTX with an older toolkit, or give a cubin"
            ) from None
        raise ScheddError(f"does not assemble for {architecture}:\n{problems}") from None
    finally:
        nvjitlink.destroy(linker)
