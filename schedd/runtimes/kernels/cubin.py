"""Reads a cubin, which is an ELF file: its architecture, and what each of its kernels needs."""

import io
import math
import struct
from collections import defaultdict
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from schedd.errors import ScheddError
from schedd.runtimes.kernels.architecture import Architecture

Sizes = tuple[int, int, int]

# Attribute numbers in the .nv.info sections, and one in .nv.compat.
_MAX_BLOCK, _REQUIRED_BLOCK = 0x05, 0x10
_PARAMETER, _LARGE_PARAMETER = 0x17, 0x45
_REGISTERS = 0x2F
_REQUIRED_CLUSTER, _NEEDS_CLUSTER, _MAX_CLUSTER = 0x3D, 0x3E, 0x3F
_EXACT_TARGET = 0x09

_HAS_PAYLOAD = 4  # an attribute's format; the others hold their value in the header
_IS_KERNEL = 0x10  # in a symbol's st_other
_SYMBOL = struct.Struct("<5xB18x")
_RESERVED_SHARED_BYTES = 1024  # counted into a kernel's own from sm_90 on


class Entry(NamedTuple):
    """A kernel. Limits that its source does not set are None."""

    name: str
    parameter_bytes: list[int]
    registers: int
    static_shared_bytes: int
    max_threads: int | None
    required_block: Sizes | None
    needs_cluster: bool
    required_cluster: Sizes | None
    max_cluster: int | None


class Cubin(NamedTuple):
    image: bytes
    architecture: Architecture
    entries: dict[str, Entry]
    loaded_bytes: int  # code, constants and global variables


def read_cubin(image: bytes) -> Cubin:
    try:
        return _read(image)
    except (ELFError, struct.error, LookupError, ValueError, OverflowError) as error:
        raise ScheddError(
            f"is not a whole cubin ({error}): make one with `nvcc -cubin -arch=sm_NN`"
        ) from None


def _read(image: bytes) -> Cubin:
    elf: Any = ELFFile(io.BytesIO(image))
    if elf["e_machine"] != "EM_CUDA" or elf["e_type"] != "ET_EXEC":
        raise ValueError("it is not linked GPU code")
    sections = {section.name: section for section in elf.iter_sections()}
    architecture = _architecture(elf, _attributes(sections.get(".nv.compat")))
    reserved = _RESERVED_SHARED_BYTES if architecture.capability >= (9, 0) else 0
    counts = _attributes(sections.get(".nv.info"))[_REGISTERS]
    registers = dict(struct.unpack("<II", count) for count in counts)
    symbols = sections[".symtab"]
    if symbols["sh_type"] != "SHT_SYMTAB":
        raise ValueError("it has no symbols")
    entries = {}
    # The ELF library drops the bit of st_other that marks a kernel.
    for index, (other,) in enumerate(_SYMBOL.iter_unpack(symbols.data())):
        name = symbols.get_symbol(index).name
        if other & _IS_KERNEL and f".text.{name}" in sections:
            shared = sections.get(f".nv.shared.{name}")
            static_bytes = 0 if shared is None else max(shared["sh_size"] - reserved, 0)
            attributes = _attributes(sections[f".nv.info.{name}"])
            entries[name] = _entry(name, attributes, registers[index], static_bytes)
    loaded = (".text", ".nv.constant", ".nv.global")
    size = sum(section["sh_size"] for name, section in sections.items() if name.startswith(loaded))
    return Cubin(image, architecture, entries, size)


def _architecture(elf: Any, compatibility: dict[int, list[bytes]]) -> Architecture:
    """An 'f' cubin is marked as a plain one, and runs on the same GPUs."""
    flags = elf["e_flags"]
    if elf["e_ident"]["EI_ABIVERSION"] < 8:
        number, exact = flags & 0xFF, flags & 0x800
    else:  # CUDA 12 marks an 'a' target in the flags, and CUDA 13 in an attribute
        number = flags >> 8 & 0xFF
        exact = flags & 0x8 or any(value[0] for value in compatibility[_EXACT_TARGET])
    return Architecture(divmod(number, 10), "a" if exact else "")


def _entry(name: str, found: dict[int, list[bytes]], registers: int, shared_bytes: int) -> Entry:
    def sizes(attribute: int) -> Sizes | None:
        return next((struct.unpack("<III", value) for value in found[attribute]), None)

    parameters = {}
    for value in found[_PARAMETER]:
        position, packed = struct.unpack("<4xH2xI", value)
        parameters[position] = packed >> 18
    parameters.update(struct.unpack("<4xH2xH2x", value) for value in found[_LARGE_PARAMETER])
    max_block = sizes(_MAX_BLOCK)
    return Entry(
        name=name,
        parameter_bytes=[size for _, size in sorted(parameters.items())],
        registers=registers,
        static_shared_bytes=shared_bytes,
        max_threads=max_block and math.prod(max_block),
        required_block=sizes(_REQUIRED_BLOCK),
        needs_cluster=bool(found[_NEEDS_CLUSTER]),
        required_cluster=sizes(_REQUIRED_CLUSTER),
        max_cluster=next((int.from_bytes(value, "little") for value in found[_MAX_CLUSTER]), None),
    )


def _attributes(section: Any) -> dict[int, list[bytes]]:
    found = defaultdict(list)
    stream = io.BytesIO(b"" if section is None else section.data())
    while header := stream.read(4):
        form, attribute, size = struct.unpack("<BBH", header)
        found[attribute].append(stream.read(size) if form == _HAS_PAYLOAD else header[2:])
    return found
