"""Reads the output of NVIDIA's deviceQuery and deviceQueryDrv samples, with whatever is around it.

Pasting changes indentation and line breaks, so the text is searched as one line of words.
"""

import re
from typing import Any

from pydantic import ValidationError

from schedd.devices.architectures import table_values
from schedd.devices.record import DeviceRecord, record_name
from schedd.errors import ScheddError

_HEADING = re.compile(r'(?<!GPU )Device ([0-9]+): ["\u201c]([^"\u201d]+)["\u201d]')
_SIGNS = re.compile(r"CUDA Device Query|CUDA Capability Major|deviceQuery(Drv)? Starting")
# For each key: the words that mark its line, how its number stands to them, and the unit.
_NUMBERS = {
    "sm_count": ("Multiprocessors", r"\( ?([0-9]+) ?\) {}", 1),
    "memory_bytes": (
        "Total amount of global memory",
        r"{}: (?:[0-9]+ MBytes \()?([0-9]+) bytes",
        1,
    ),
    "l2_bytes": ("L2 Cache Size", r"{}: ([0-9]+) bytes", 1),
    "memory_clock_khz": ("Memory Clock rate", r"{}: ([0-9]+)(?:\.0+)? Mhz", 1000),
    "memory_bus_width_bits": ("Memory Bus Width", r"{}: ([0-9]+)-bit", 1),
    "shared_memory_per_sm_bytes": ("shared memory per multiprocessor", r"{}: ([0-9]+) bytes", 1),
    "max_threads_per_sm": ("threads per multiprocessor", r"{}: ([0-9]{{4}})\b", 1),
    "max_threads_per_block": ("threads per block", r"{}: ([0-9]{{4}})\b", 1),
}
_WHOLE = "paste all of deviceQuery's output"


def is_output(text: str) -> bool:
    return bool(_SIGNS.search(_words(text)))


def parse(text: str, gpu_index: int) -> DeviceRecord:
    """The only device, or else the one with this number."""
    _, *parts = _HEADING.split(_words(text))
    sections = list(zip(map(int, parts[::3]), parts[1::3], parts[2::3], strict=True))
    if not sections:
        raise ScheddError(
            f"has no line like 'Device 0: \"NVIDIA Thor\"': {_WHOLE}, from a run that found a GPU"
        )
    listing = ", ".join(f"{number}: {name}" for number, name, _ in sections)
    several = len({number for number, _, _ in sections}) > 1
    records = [
        _record(name, body) for number, name, body in sections if number == gpu_index or not several
    ]
    if not records:
        raise ScheddError(f"has no device {gpu_index}, only {listing}")
    if any(record != records[0] for record in records):
        raise ScheddError(f"holds runs of deviceQuery that differ ({listing}): keep one")
    notes = ["Read from deviceQuery's output."]
    if several:
        notes.append(f"This is device {gpu_index} of those that it lists ({listing}).")
    return records[0].model_copy(update={"notes": notes})


def _words(text: str) -> str:
    return " ".join(text.split())


def _record(name: str, body: str) -> DeviceRecord:
    def find(pattern: str) -> str | None:
        match = re.search(pattern, body, re.IGNORECASE)
        return match[1] if match else None

    capability = find(r"Capability Major/Minor version number: ([0-9]+\.[0-9])\b")
    if capability is None:
        raise ScheddError(f"{name} has no 'CUDA Capability Major/Minor' line: {_WHOLE}")
    if not (table := table_values(capability)):
        raise ScheddError(
            f"schedd has no table of limits for compute capability {capability}: "
            "run `schedd device --save FILE` on that GPU, and use the file"
        )
    printed: dict[str, Any] = {}
    for key, (label, pattern, unit) in _NUMBERS.items():
        if number := find(pattern.format(label)):
            printed[key] = int(number) * unit
        elif key not in table and DeviceRecord.model_fields[key].is_required():
            raise ScheddError(f"{name} has no readable '{label}' line: {_WHOLE}")
    if integrated := find(r"Integrated GPU sharing Host Memory: (Yes|No)"):
        printed["integrated"] = integrated.lower() == "yes"
    try:
        return DeviceRecord(
            name=record_name(name),
            device_name=name,
            cuda_version=find(r"CUDA Driver Version(?: / Runtime Version)?:? ([0-9]+\.[0-9]+)"),
            compute_capability=capability,
            from_architecture_tables=[key for key in table if key not in printed],
            **(table | printed),
        )
    except ValidationError as error:
        label, _, _ = _NUMBERS[str(error.errors()[0]["loc"][0])]
        raise ScheddError(f"{name} has 0 in its '{label}' line: correct it") from None
