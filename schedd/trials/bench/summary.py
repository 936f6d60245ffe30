"""Turns rounds into the rows of the tables. Pure."""

import math
import statistics
from collections.abc import Sequence

import msgspec
import numpy as np

from schedd.protocol.status import Execution
from schedd.trials.bench.records import Checksum, Model, Record, Round, per_second
from schedd.trials.bench.sender import with_misses
from schedd.trials.bench.setups import ECHO, PLAIN, PREEMPTED, SETUPS
from schedd.trials.traffic import percentile

_RESAMPLES = 500
_BLOCKING_PERCENTILES = (50, 75, 90, 95, 98)  # the slowest few jobs are the host's stalls


class Percentiles(msgspec.Struct):
    """In ms. One that falls on a miss is infinite, which is null in JSON."""

    p50: float
    p99: float

    @staticmethod
    def of(latencies: Sequence[float]) -> "Percentiles":
        return Percentiles(percentile(latencies, 50), percentile(latencies, 99))


class Tails(msgspec.Struct):
    alone_p50: float
    alone_p99: float
    loaded_p50: float
    loaded_p99: float
    added_p99: float

    @staticmethod
    def of(alone: Sequence[float], loaded: Sequence[float]) -> "Tails":
        before, after = percentile(alone, 99), percentile(loaded, 99)
        medians = percentile(alone, 50), percentile(loaded, 50)
        return Tails(medians[0], before, medians[1], after, difference(after, before))


class Blocking(msgspec.Struct):
    """In ms. An excess is of the critical job's run time over the same percentile of it alone."""

    launch: str
    pausing: str
    note: str | None
    stated: float  # the median over the rounds; infinite if none was stated
    observed: float  # the largest excess at several percentiles, of which each is a lower bound
    interval: tuple[float, float] | None
    median_excess: float
    slowest_excess: float


class Added(msgspec.Struct):
    """What a background adds under schedd, which also runs with none."""

    client: Tails
    interval: tuple[float, float] | None  # for the added p99
    control: float | None  # the p99 of every second round alone, less that of the others
    in_daemon: Tails | None
    way_in: Tails | None


class Row(msgspec.Struct, kw_only=True):
    setup: str
    variant: str | None
    background: str
    jobs: int
    seconds: float
    misses: int  # loaded
    misses_alone: int
    lost_steps: int
    problem: str | None
    differing: int | None  # schedd's results that were not the first that their input had
    armed: bool | None  # at the end of every loaded round
    not_armed: str | None  # why
    loaded: Percentiles
    interval: tuple[float, float] | None  # 95%, for the loaded p99, by resampling whole rounds
    bare: Percentiles | None  # alone, at the same times
    over_bare: float | None  # the loaded p99 over the bare one
    excess: float | None  # the same as a difference
    added: Added | None
    bare_per_s: float | None  # the background's, with no schedd and no critical work
    solo_per_s: float | None
    loaded_per_s: float | None
    solo_share: float | None  # solo over bare
    free: float | None  # the share of time that critical jobs leave, by their bare replay
    throughput: float | None  # loaded over (solo x free)
    blocking: Blocking | None  # only jobs that were neither foreseen nor rung show it


class OwnTime(msgspec.Struct):
    """Medians in ms, with no background."""

    setup: str
    through: float
    bare: float
    echo: float | None
    own: float


class ProgramRow(msgspec.Struct):
    name: str
    plain_per_s: float | None
    hooked_per_s: float | None
    share: float | None
    plain_checksums: list[int]
    hooked_checksums: list[int]
    differing: int | None  # checksums under schedd that the other copy of that run never had


class DisbRow(msgspec.Struct, kw_only=True):
    workload: str
    jobs: int
    misses: int
    misses_alone: int
    problem: str | None
    alone_mean: float  # over the critical clients' own means, as DISB has it
    loaded_mean: float
    client: Tails  # over all critical jobs
    by_model: dict[str, Tails]
    mean_ratio: float
    p99_ratio: float
    critical_per_s: float
    total_per_s: float


class Call(msgspec.Struct):
    name: str
    jobs: int
    misses: int
    problem: str | None
    p50: float
    p99: float
    in_daemon_p50: float | None
    run_p50: float | None


def difference(loaded: float, alone: float) -> float:
    """A tail of misses is never good news, on whichever side it is."""
    return loaded - alone if math.isfinite(loaded + alone) else math.inf


def ratio(loaded: float, alone: float) -> float:
    return loaded / alone if math.isfinite(loaded + alone) else math.inf


def pooled(rounds: Sequence[Round], part: str = "client", model: str | None = None) -> list[float]:
    return [
        ms
        for each in rounds
        for name, latencies in each.latencies.items()
        if model in (None, name)
        for ms in with_misses(getattr(latencies, part))
    ]


def first_problem(rounds: Sequence[Round]) -> str | None:
    problems = (latencies.problem for each in rounds for latencies in each.latencies.values())
    return next(filter(None, problems), None)


def rows_of(records: Sequence[Record]) -> list[Row]:
    """Runs are pooled. A row is measured only against the runs that have its loaded rounds."""
    rounds = [each for each in records if isinstance(each, Round) and each.setup in SETUPS]
    rows = []
    for background in PREEMPTED:
        for name, setup in SETUPS.items():
            beside = [r for r in rounds if (r.setup, r.background) == (name, background)]
            replays = [
                each.replay_ms
                for each in records
                if isinstance(each, Model) and each.name == setup.critical and each.replay_ms
            ]
            for variant in dict.fromkeys(each.variant for each in beside if each.latencies):
                loaded = [each for each in beside if each.latencies and each.variant == variant]
                rows.append(_row(loaded, _in_runs_of(loaded, rounds), replays))
    return rows


def _in_runs_of(these: Sequence[Round], rounds: Sequence[Round]) -> list[Round]:
    runs = {each.run for each in these}
    return [each for each in rounds if each.run in runs]


def _alone(rounds: Sequence[Round], setup: str | None) -> list[Round]:
    return [each for each in rounds if each.setup == setup and not each.background]


def _bare(own: Sequence[Round], rounds: Sequence[Round]) -> list[float]:
    """Poisson jobs queue behind each other, so only the very same arrivals compare."""
    setup = SETUPS[own[0].setup]
    bare = _alone(rounds, setup.bare)
    if not setup.poisson:
        return pooled(bare)
    counts = {(each.run, each.number): len(pooled([each])) for each in own}
    return [ms for each in bare for ms in pooled([each])[: counts.get((each.run, each.number), 0)]]


def _row(loaded: Sequence[Round], rounds: Sequence[Round], replays: list[float]) -> Row:
    first, latencies = loaded[0], pooled(loaded)
    assert first.background is not None
    setup, seconds = SETUPS[first.setup], sum(each.seconds for each in loaded)
    alone = _alone(rounds, first.setup) if setup.transport else []
    solos = [each for each in rounds if each.background == first.background and not each.latencies]
    bare_per_s = per_second(r.pace for r in solos if not SETUPS[r.setup].transport)
    solo_per_s = per_second(r.pace for r in solos if SETUPS[r.setup].feeding == setup.feeding)
    loaded_per_s = per_second(each.pace for each in loaded)
    free = 1 - len(latencies) / seconds * float(np.median(replays)) / 1e3 if replays else None
    known = solo_per_s and loaded_per_s is not None and free and free > 0
    parts = [part for each in (*alone, *loaded) for part in each.latencies.values()]
    tails, bare = Percentiles.of(latencies), None
    if bare_latencies := _bare(loaded, rounds):
        bare = Percentiles.of(bare_latencies)
    return Row(
        setup=first.setup,
        variant=first.variant,
        background=first.background,
        jobs=len(latencies),
        seconds=seconds,
        misses=latencies.count(math.inf),
        misses_alone=pooled(alone).count(math.inf),
        lost_steps=sum(part.lost_steps for each in loaded for part in each.latencies.values()),
        problem=first_problem([*loaded, *alone]),
        differing=sum(part.differing for part in parts) if setup.transport else None,
        armed=None if first.armed is None else all(each.armed for each in loaded),
        not_armed=next((each.not_armed for each in loaded if each.not_armed), None),
        loaded=tails,
        interval=_interval(None, loaded),
        bare=bare,
        over_bare=ratio(tails.p99, bare.p99) if bare else None,
        excess=difference(tails.p99, bare.p99) if bare else None,
        added=_added(alone, loaded) if alone else None,
        bare_per_s=bare_per_s,
        solo_per_s=solo_per_s,
        loaded_per_s=loaded_per_s,
        solo_share=solo_per_s / bare_per_s if solo_per_s is not None and bare_per_s else None,
        free=free,
        throughput=loaded_per_s / (solo_per_s * free) if known else None,  # type: ignore[operator]
        blocking=_blocking(alone, loaded) if setup.poisson and not first.armed else None,
    )


def _added(alone: Sequence[Round], loaded: Sequence[Round]) -> Added:
    def tails(part: str) -> Tails | None:
        sides = pooled(alone, part), pooled(loaded, part)
        return Tails.of(*sides) if all(sides) else None

    halves = pooled(alone[::2]), pooled(alone[1::2])
    return Added(
        Tails.of(pooled(alone), pooled(loaded)),
        _interval(alone, loaded),
        Tails.of(*halves).added_p99 if all(halves) else None,
        tails("in_daemon"),
        tails("way_in"),
    )


def own_times(records: Sequence[Record]) -> list[OwnTime]:
    rounds, found = [each for each in records if isinstance(each, Round)], []
    for name, setup in SETUPS.items():
        alone = _alone(rounds, name)
        if not (alone and setup.transport and setup.gates) or setup.poisson:
            continue
        floors = [setup.bare, ECHO] if setup.transport == "mqtt" else [setup.bare]
        times = [pooled(_alone(_in_runs_of(alone, rounds), floor)) for floor in floors]
        if all(times):
            through, bare, *echo = (percentile(each, 50) for each in (pooled(alone), *times))
            own = difference(through, bare + sum(echo))
            found.append(OwnTime(name, through, bare, echo[0] if echo else None, own))
    return found


def _blocking(alone: Sequence[Round], loaded: Sequence[Round]) -> Blocking | None:
    executions = [each.execution for each in loaded if each.execution]
    before, after = pooled(alone, "running"), pooled(loaded, "running")
    if not (before and after):
        return None
    stated = [math.inf if how.blocking_ms is None else how.blocking_ms for how in executions]
    how = executions[-1] if executions else Execution("", "eager", "none", note="none was stated")

    def excess(percent: float) -> float:
        return difference(percentile(after, percent), percentile(before, percent))

    return Blocking(
        how.launch,
        how.pausing,
        how.note,
        statistics.median(stated or [math.inf]),
        max(map(excess, _BLOCKING_PERCENTILES)),
        _interval(alone, loaded, "running", _BLOCKING_PERCENTILES),
        excess(50),
        excess(100),
    )


def _interval(
    alone: Sequence[Round] | None,
    loaded: Sequence[Round],
    part: str = "client",
    percents: Sequence[float] = (99,),
) -> tuple[float, float] | None:
    """Of the loaded percentile, less any alone. Rounds are drawn: slow jobs come in spells."""
    if len(loaded) < 2:
        return None
    rng = np.random.default_rng(0)

    def resampled(rounds: Sequence[Round]) -> list[list[float]]:
        arrays = [np.array(times) for each in rounds if (times := pooled([each], part))]
        draws = rng.integers(len(arrays), size=(_RESAMPLES, len(arrays)))
        samples = (np.concatenate([arrays[i] for i in draw]) for draw in draws)
        return [[percentile(sample, percent) for percent in percents] for sample in samples]

    zeros = [[0.0] * len(percents)] * _RESAMPLES
    pairs = zip(resampled(loaded), resampled(alone) if alone else zeros, strict=True)
    added = [max(map(difference, after, before)) for after, before in pairs]
    return percentile(added, 2.5), percentile(added, 97.5)


def program_rows(records: Sequence[Record]) -> list[ProgramRow]:
    checksums = [each for each in records if isinstance(each, Checksum)]
    solos = [each for each in records if isinstance(each, Round) and not each.latencies]
    rows = []
    for name in dict.fromkeys(each.program for each in checksums):
        paces = [(each.setup == PLAIN, each.pace) for each in solos if each.background == name]
        plain, hooked = (per_second(p for is_plain, p in paces if is_plain == s) for s in (1, 0))
        own = [each for each in checksums if each.program == name]
        theirs, ours = ({(c.run, c.value) for c in own if c.hooked == s} for s in (False, True))
        share = hooked / plain if plain and hooked is not None else None
        values = ([value for _, value in sorted(side)] for side in (theirs, ours))
        differing = len(ours - theirs) if ours and theirs else None
        rows.append(ProgramRow(name, plain, hooked, share, next(values), next(values), differing))
    return rows


def _by_variant(records: Sequence[Record], setup: str) -> dict[str, list[Round]]:
    found: dict[str, list[Round]] = {}
    for each in records:
        if isinstance(each, Round) and each.setup == setup and each.variant and pooled([each]):
            found.setdefault(each.variant, []).append(each)
    return found


def disb_rows(records: Sequence[Record]) -> list[DisbRow]:
    rows = []
    for workload, rounds in _by_variant(records, "disb").items():
        alone = [each for each in rounds if not each.background]
        loaded = [each for each in rounds if each.background]
        if alone and loaded:
            rows.append(_disb_row(workload, alone, loaded))
    return rows


def _disb_row(workload: str, alone: Sequence[Round], loaded: Sequence[Round]) -> DisbRow:
    both = {m: (pooled(alone, model=m), pooled(loaded, model=m)) for m in loaded[0].latencies}
    both = {model: sides for model, sides in both.items() if all(sides)}
    before, after = (
        statistics.fmean(statistics.fmean(sides[side]) for sides in both.values())
        for side in (0, 1)
    )
    latencies = pooled(loaded)
    tails, misses = Tails.of(pooled(alone), latencies), latencies.count(math.inf)
    critical_per_s = (len(latencies) - misses) / sum(each.seconds for each in loaded)
    return DisbRow(
        workload=workload,
        jobs=len(latencies),
        misses=misses,
        misses_alone=pooled(alone).count(math.inf),
        problem=first_problem([*loaded, *alone]),
        alone_mean=before,
        loaded_mean=after,
        client=tails,
        by_model={model: Tails.of(*sides) for model, sides in both.items()},
        mean_ratio=ratio(after, before),
        p99_ratio=ratio(tails.loaded_p99, tails.alone_p99),
        critical_per_s=critical_per_s,
        total_per_s=critical_per_s + (per_second(each.pace for each in loaded) or 0),
    )


def calls_of(records: Sequence[Record]) -> list[Call]:
    calls = []
    for name, rounds in _by_variant(records, "call").items():
        times, parts = pooled(rounds), (pooled(rounds, part) for part in ("in_daemon", "running"))
        inside, running = (percentile(part, 50) if part else None for part in parts)
        counts = len(times), times.count(math.inf), first_problem(rounds)
        tails = percentile(times, 50), percentile(times, 99)
        calls.append(Call(name, *counts, *tails, inside, running))
    return calls
