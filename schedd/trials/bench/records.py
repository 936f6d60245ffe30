"""What a run writes down as it goes, one JSON object a line. Reports are made from these alone."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import msgspec

from schedd.errors import ScheddError
from schedd.protocol.status import Execution
from schedd.trials.bench.sender import Latencies
from schedd.trials.bench.timer import Stall


class _Record(msgspec.Struct, tag=True, omit_defaults=True, kw_only=True):
    run: str = ""


class Run(_Record):
    command: str
    device: str
    cpu: str
    broker: str
    versions: dict[str, str]


class Model(_Record):
    name: str
    replay_ms: float | None = None  # without schedd
    execution: Execution | None = None  # in schedd


class Pace(msgspec.Struct):
    """So many jobs ended in so long."""

    jobs: int
    seconds: float

    @staticmethod
    def of(finished: Sequence[float], start: float, end: float) -> "Pace":
        """From one job's end to another's, so that no part of a job is counted."""
        within = [time for time in finished if start <= time <= end]
        if len(within) < 2:
            return Pace(len(within), end - start)
        return Pace(len(within) - 1, within[-1] - within[0])


def per_second(paces: Iterable[Pace | None]) -> float | None:
    known = [pace for pace in paces if pace]
    seconds = sum(pace.seconds for pace in known)
    return sum(pace.jobs for pace in known) / seconds if seconds else None


class Round(_Record):
    """With no background the critical work is alone. With no latencies the background is."""

    setup: str
    variant: str | None = None
    background: str | None = None
    latencies: dict[str, Latencies] = {}  # by critical model
    seconds: float = 0  # in which those jobs were due
    pace: Pace | None = None  # the background's
    execution: Execution | None = None  # the background's, as schedd stated it at the end
    armed: bool | None = None  # the critical workload, likewise
    not_armed: str | None = None  # why
    number: int = 0  # rounds of one number have the same arrivals
    stalls: list[Stall] | None = None  # of the host, if a timer watched


class Figure(_Record):
    name: str
    value: float
    unit: str
    at_most: float | None = None  # its target
    at_least: float | None = None


class Checksum(_Record):
    """Of an outside program's output, when it is first seen."""

    program: str
    hooked: bool
    value: int


class Skipped(_Record):
    what: str
    reason: str


class Failed(_Record):
    what: str
    error: str


Record: TypeAlias = Run | Model | Round | Figure | Checksum | Skipped | Failed


def read(paths: Iterable[Path]) -> list[Record]:
    decoder, records = msgspec.json.Decoder[Record](Record), []
    for path in paths:
        try:
            records += decoder.decode_lines(path.read_bytes())
        except (OSError, msgspec.DecodeError) as error:
            raise ScheddError(f"{path}: {error}; give a .jsonl file of schedd bench") from None
    return records
