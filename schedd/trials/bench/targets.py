"""The figures that schedd aims for on an H100, and whether a run reached them. Pure."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from schedd.trials.bench.records import Figure
from schedd.trials.bench.setups import ALONE, BACKGROUNDS, POLICY, PREEMPTED, SETUPS, TRANSPORTS
from schedd.trials.bench.summary import Call, DisbRow, OwnTime, ProgramRow, Row, difference

_LEAST_THROUGHPUT, _LEAST_SOLO = 85, 90
_MOST_OVER_BARE = {  # by whether the arrivals are Poisson
    False: {"vit": 1.10, "decode": 1.10, "gemm": 1.30},
    True: {"vit": 1.35, "decode": 1.35},
}
_MOST_OWN_MS = {"socket": 0.08, "mqtt": 0.085}  # the latter is half of release 0.1.0's least
_POLICY_S = 60
_FRAMES = ("1080p", "224x224")
_OWN_TIME = {  # a call, and what it would cost without schedd
    "resnet, socket, shm": ["resnet, bare replay"],
    "resnet, mqtt, shm": ["resnet, bare replay", "handle, broker echo"],
    "resnet, mqtt, tensors": ["resnet, bare replay", "224x224, broker echo"],
    "tiny, socket, shm": ["tiny, bare replay"],
    "tiny, mqtt, tensors": ["tiny, bare replay", "tiny, broker echo"],
}


class Target(NamedTuple):
    what: str
    value: float
    relation: Literal["<=", ">="]
    limit: float
    unit: str

    @property
    def met(self) -> bool:
        return self.value <= self.limit if self.relation == "<=" else self.value >= self.limit


def all_targets(
    rows: Sequence[Row],
    own: Iterable[OwnTime],
    programs: Iterable[ProgramRow],
    disb: Iterable[DisbRow],
    calls: Sequence[Call],
    figures: Iterable[Figure],
) -> Iterator[Target]:
    yield from interference_targets(rows)
    for each in own:
        yield _own_time(each.setup, each.own, SETUPS[each.setup].transport or "")
    yield from preemption_targets(rows)
    yield from program_targets(programs)
    yield from timed_targets(calls)
    for row in disb:
        yield Target(f"DISB {row.workload}: mean over alone", row.mean_ratio, "<=", 1.10, "x")
        yield Target(f"DISB {row.workload}: p99 over alone", row.p99_ratio, "<=", 1.15, "x")
    yield from call_targets(calls)
    for figure in figures:
        if figure.at_most is not None:
            yield Target(figure.name, figure.value, "<=", figure.at_most, figure.unit)
        if figure.at_least is not None:
            yield Target(figure.name, figure.value, ">=", figure.at_least, figure.unit)


def interference_targets(rows: Sequence[Row]) -> Iterator[Target]:
    """They are for default settings."""
    for row in rows:
        setup, name = SETUPS[row.setup], f"{row.setup}, {row.background}"
        if not (setup.transport and setup.gates and row.background in BACKGROUNDS) or setup.grouped:
            continue
        if row.setup == POLICY:
            yield Target(f"{name}: loaded p99", row.loaded.p99, "<=", 0.3, "ms")
            yield Target(f"{name}: steps lost", row.lost_steps, "<=", 0, "")
            yield Target(f"{name}: in a run of", round(row.seconds, 1), ">=", _POLICY_S, "s")
            continue
        limit = _MOST_OVER_BARE[setup.poisson].get(row.background)
        if setup.transport == "socket" and row.over_bare is not None and limit:
            yield Target(f"{name}: loaded p99 over bare", row.over_bare, "<=", limit, "x")
        best = _best_alternative(rows, row.background)
        if row.setup == "socket" and row.excess is not None and best and best.excess is not None:
            share = row.excess / best.excess if best.excess > 0 else math.inf
            yield Target(f"{name}: excess, over that of {best.setup}", share, "<=", 0.25, "x")
        if setup.default and row.solo_share is not None:
            yield Target(f"{name}: solo over bare", 100 * row.solo_share, ">=", _LEAST_SOLO, "%")
        if row.throughput is not None:
            yield Target(f"{name}: throughput", 100 * row.throughput, ">=", _LEAST_THROUGHPUT, "%")


def _best_alternative(rows: Iterable[Row], background: str) -> Row | None:
    """For periodic jobs."""
    others = (
        row
        for row in rows
        if row.background == background
        and SETUPS[row.setup].baseline
        and not SETUPS[row.setup].poisson
    )
    return min(others, key=lambda row: row.loaded.p99, default=None)


def _own_time(name: str, ms: float, transport: str) -> Target:
    return Target(f"{name}: schedd's own time, p50", ms, "<=", _MOST_OWN_MS[transport], "ms")


def preemption_targets(rows: Iterable[Row]) -> Iterator[Target]:
    for row in rows:
        setup, limits = SETUPS[row.setup], PREEMPTED[row.background]
        name = f"{row.setup}, {row.background}"
        if row.added and (limit := limits.poisson_ms if setup.poisson else limits.periodic_ms):
            yield Target(f"{name}: added p99", row.added.client.added_p99, "<=", limit, "ms")
        if (blocking := row.blocking) and not setup.grouped:
            # A blocking time that was not stated, or not seen for misses, meets neither.
            known = math.isfinite(blocking.stated + blocking.observed)
            stated, seen = blocking.stated if known else math.nan, max(0, blocking.observed)
            yield Target(f"{name}: stated blocking, at least", stated, ">=", seen, "ms")
            yield Target(f"{name}: stated blocking, at most", stated, "<=", 2 * seen + 0.1, "ms")


def program_targets(rows: Iterable[ProgramRow]) -> Iterator[Target]:
    for row in rows:
        if row.share is not None and (least := PREEMPTED[row.name].least_rate):
            yield Target(f"{row.name}: rate, against no schedd", 100 * row.share, ">=", least, "%")
        if row.differing is not None:
            yield Target(f"{row.name}: outputs that differ", row.differing, "<=", 0, "")


def timed_targets(calls: Sequence[Call]) -> Iterator[Target]:
    p50 = {call.name: call.p50 for call in calls}
    run = {call.name: call.run_p50 or call.p50 for call in calls}  # a direct call is all run
    own = difference(p50.get("tiny, schedd", math.inf), p50.get("tiny, directly", math.inf))
    for name, what, times, spared, limit in (
        ("uncaptured", "its run, over bare eager", run, 0, 1.4),
        ("uncaptured" + ALONE, "its run, over bare eager", run, 0, 1.05),
        ("denoise", "less schedd's own time, over PyTorch's graph", p50, own, 1.15),
        ("first-token", "over transformers", p50, 0, 1.4),
    ):
        ours, theirs = times.get(f"{name}, schedd"), times.get(f"{name}, directly")
        if ours and theirs:
            yield Target(f"{name}: {what}", difference(ours, spared) / theirs, "<=", limit, "x")


def call_targets(calls: Iterable[Call]) -> Iterator[Target]:
    p50 = {call.name: call.p50 for call in calls}
    for name, floor in _OWN_TIME.items():
        if p50.keys() >= {name, *floor}:
            own = difference(p50[name], sum(p50[each] for each in floor))
            yield _own_time(name, own, name.split(", ")[1])
    for transport in TRANSPORTS:
        paths = f"{transport}, shm", "bare replay"
        names = [f"{size}, {path}" for path in paths for size in _FRAMES]
        if p50.keys() >= set(names):
            large, small, large_copy, small_copy = (p50[name] for name in names)
            more = difference(large, small) - (large_copy - small_copy)
            yield Target(f"1080p, {paths[0]}: over 224x224 and the copy", more, "<=", 0.5, "ms")
