"""Every key of a device record. Bandwidths are decimal GB/s."""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator, model_validator

from schedd.config.fields import Amount, Count, Index, Section


class Placement(NamedTuple):
    """A run of memory slices. They are not the "g" of a profile's name: an A100 has 8."""

    start: int
    size: int

    def overlaps(self, other: "Placement") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size

    def __str__(self) -> str:
        return f"{self.start}:{self.size}"


def _parse_placement(value: object) -> Placement:
    if not (match := re.fullmatch(r"([0-9]+):([1-9][0-9]*)", str(value))):
        raise ValueError(f'{value!r} is not a placement: write "START:SIZE", such as "0:2"')
    return Placement(int(match[1]), int(match[2]))


WrittenPlacement = Annotated[Placement, BeforeValidator(_parse_placement), PlainSerializer(str)]


class MigProfile(Section):
    name: str
    id: Index
    instances: Count
    sms: Count
    memory_mib: Index
    graphics: bool = False
    # Empty where they are not known. Such a profile is taken to fill the GPU.
    placements: Annotated[tuple[WrittenPlacement, ...], Field(strict=False)] = ()

    @property
    def size_name(self) -> str:
        """The name without "+gfx", "+me" or "-me", which is all that a MIG device tells of it."""
        return re.split(r"[+-]", self.name)[0]


class DeviceRecord(Section):
    name: str
    device_name: str
    cuda_version: str | None = None
    compute_capability: str
    sm_count: Count
    max_threads_per_sm: Count
    max_blocks_per_sm: Count
    max_threads_per_block: Count
    registers_per_sm: Count
    shared_memory_per_sm_bytes: Count
    shared_memory_per_block_optin_bytes: Count
    l2_bytes: Count
    memory_bytes: Count
    integrated: bool
    # As the driver reports them. On integrated GPUs they can be 0, or wrong.
    memory_clock_khz: Index | None = None
    memory_bus_width_bits: Index | None = None
    datasheet_bandwidth_gbps: Amount | None = None
    measured_bandwidth_gbps: Amount | None = None
    mig_profile: list[MigProfile] = Field(default_factory=list)

    from_architecture_tables: list[str] = Field(default_factory=list)
    left_out: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    sources: list[str] = Field(default_factory=list)

    @field_validator("compute_capability")
    @classmethod
    def _major_and_minor(cls, value: str) -> str:
        if not re.fullmatch(r"[0-9]+\.[0-9]", value):
            raise ValueError(f'{value!r} is not a compute capability: write it like "8.7"')
        return value

    @model_validator(mode="after")
    def _distinct_profiles(self) -> Self:
        for key in ("name", "id"):
            values = [getattr(profile, key) for profile in self.mig_profile]
            if repeated := [value for value in values if values.count(value) > 1]:
                raise ValueError(f"mig_profile: two have the {key} {repeated[0]!r}: keep one")
        return self
