"""Turns a .cu, .ptx or .cubin file into the cubin that will run, and finds the kernel in it."""

from pathlib import Path

from schedd.config.kernel import KernelConfig
from schedd.errors import ScheddError, suggest
from schedd.runtimes.kernels.architecture import Architecture, Capability, check_runs_on
from schedd.runtimes.kernels.cubin import Cubin, Entry, read_cubin


def build(path: Path, kernel: KernelConfig, device: Capability) -> tuple[Cubin, Entry]:
    suffix = path.suffix.lower()
    if kernel.arch and suffix != ".cu":
        raise ScheddError("names its own architecture: remove kernel.arch, which is for .cu files")
    if suffix == ".cu":
        image = _compile(path, kernel.arch, device)
    elif suffix == ".ptx":
        image = _assemble(path, device)
    else:
        image = path.read_bytes()
    cubin = read_cubin(image)
    fix = "rebuild it with `nvcc -cubin -arch={}`"
    check_runs_on(cubin.architecture, device, is_ptx=False, fix=fix)
    return cubin, _find_entry(cubin.entries, kernel.entry)


def _compile(path: Path, arch: str | None, device: Capability) -> bytes:
    from schedd.runtimes.kernels.nvrtc import compile_cubin

    target = Architecture.named(arch) if arch else Architecture(device)
    check_runs_on(target, device, is_ptx=False, fix='set kernel.arch = "{}", or remove it')
    return compile_cubin(_read_source(path), path.name, str(target), include=[path.parent])


def _assemble(path: Path, device: Capability) -> bytes:
    from schedd.runtimes.kernels import ptx

    source = _read_source(path)
    target = ptx.read_target(source)
    check_runs_on(target, device, is_ptx=True, fix="rebuild it with `nvcc -ptx -arch={}`")
    return ptx.assemble(source, path.name, Architecture(device, target.suffix))


def _read_source(path: Path) -> str:
    source = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in source.rstrip("\0"):  # the compilers would take it for the end of the file
        raise ScheddError("is not UTF-8 text: save it as UTF-8")
    return source


def _find_entry(entries: dict[str, Entry], wanted: str | None) -> Entry:
    if not entries:
        raise ScheddError('has no kernel: define one as extern "C" __global__')
    if wanted in entries:
        return entries[wanted]
    # Without extern "C", the compiler puts the length before a name and the types after it.
    prefix = "" if wanted is None else f"_Z{len(wanted)}{wanted}"
    matches = sorted(name for name in entries if name.startswith(prefix))
    if len(matches) > 1:
        raise ScheddError(f"has several kernels: set kernel.entry to one of {', '.join(matches)}")
    if not matches:
        raise ScheddError(f"has no kernel {wanted!r}; {suggest(str(wanted), sorted(entries))}")
    return entries[matches[0]]
