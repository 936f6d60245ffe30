"""Which code runs on which GPU."""

import re
from typing import NamedTuple, TypeAlias

from schedd.errors import ScheddError

Capability: TypeAlias = tuple[int, int]
_THOR, _THOR_IN_CUDA_12 = (11, 0), (10, 1)


class Architecture(NamedTuple):
    capability: Capability
    suffix: str = ""  # "a": for this very capability; "f": for its family

    @staticmethod
    def named(name: str) -> "Architecture":
        if not (match := re.fullmatch(r"sm_([0-9]+)([af]?)", name)):
            raise ScheddError(f'{name!r} is not an architecture, such as "sm_110"')
        return Architecture(divmod(int(match[1]), 10), match[2])

    def __str__(self) -> str:
        return "sm_{}{}{}".format(*self.capability, self.suffix)


def check_runs_on(code: Architecture, device: Capability, *, is_ptx: bool, fix: str) -> None:
    """`fix` has a {} for the architecture that would do."""
    if cause := _mismatch(code, device, is_ptx):
        wanted = Architecture(device)
        raise ScheddError(
            f"{code} code cannot run on this GPU, which is {wanted} (compute capability "
            f"{device[0]}.{device[1]}): {cause}; {fix.format(wanted)}"
        )


def _mismatch(code: Architecture, device: Capability, is_ptx: bool) -> str | None:
    major, minor = code.capability
    if code.capability == device:
        return None
    if {code.capability, device} == {_THOR, _THOR_IN_CUDA_12}:
        return "Thor was sm_101 in CUDA 12, and CUDA 13 renamed it sm_110"
    if code.suffix == "a":
        return f"an 'a' target runs only on compute capability {major}.{minor}"
    if code.capability > device:
        return "it is for a newer GPU"
    if major != device[0] and code.suffix == "f":
        return f"an 'f' target runs only within its family, {major}.x"
    if major != device[0] and not is_ptx:
        return f"a cubin runs only within its major version, {major}.x"
    return None
