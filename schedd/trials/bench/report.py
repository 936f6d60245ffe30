"""Tables, JSON and the plot, from the records of one run or several."""

import importlib.util
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from rich import box
from rich.table import Table

from schedd.system.terminal import console
from schedd.trials.bench.records import Failed, Figure, Model, Record, Run, Skipped
from schedd.trials.bench.setups import SETUPS
from schedd.trials.bench.slow_jobs import SLOW_MS, SlowJob, Watched, slow_jobs, watched
from schedd.trials.bench.summary import (
    Added,
    Blocking,
    Call,
    DisbRow,
    OwnTime,
    Percentiles,
    ProgramRow,
    Row,
    calls_of,
    disb_rows,
    own_times,
    program_rows,
    rows_of,
)
from schedd.trials.bench.targets import Target, all_targets

Kind = TypeVar("Kind")
Columns = dict[str, Callable[[Kind], object]]  # each heading, and what a row shows under it
_SLOWEST_SHOWN = 12
_WIDTH = 170  # a log has no width, and no figure may be cut short


def report(records: Sequence[Record], out: Path, *, to_stderr: bool = False) -> Any:
    """Prints the tables, writes `out` with .json and .png after it, and gives the JSON."""
    runs, figures = _only(Run, records), _only(Figure, records)
    rows, disb, calls = rows_of(records), disb_rows(records), calls_of(records)
    programs, own, slow = program_rows(records), own_times(records), slow_jobs(records)
    stalls = watched(records, slow)
    added = [(row, row.added) for row in rows if row.added]
    blocking = [(row, row.blocking) for row in rows if row.blocking]
    targets = list(all_targets(rows, own, programs, disb, calls, figures))
    whole = {
        "runs": runs,
        "models": _only(Model, records),
        "interference": rows,
        "own_time": own,
        "stalls": stalls,
        "slow_jobs": slow,
        "programs": programs,
        "disb": disb,
        "calls": calls,
        "figures": figures,
        "targets": [target._asdict() | {"met": target.met} for target in targets],
        "skipped": _only(Skipped, records),
        "failures": _only(Failed, records),
    }
    document = msgspec.json.format(msgspec.json.encode(whole))
    Path(f"{out}.json").write_bytes(document + b"\n")

    terminal = console(stderr=to_stderr)
    terminal.width = _WIDTH
    for table in (
        _table("Figures", _FIGURES, figures),
        _table("Calls, in ms at the client", _CALLS, calls),
        _table("DISB, in ms at the client", _DISB, disb),
        _table("Outside programs, with no critical job arriving", _PROGRAMS, programs),
        _table("Blocking times, in ms", _BLOCKING, blocking),
        _table("What a background adds under schedd, in ms", _ADDED, added),
        _table("The slowest jobs, in ms", _SLOW_JOBS, slow[:_SLOWEST_SHOWN]),
        _table(f"Jobs that took {SLOW_MS} ms longer than usual", _STALLS, stalls),
        _table("schedd's own time: medians alone, in ms", _OWN_TIME, own),
        _table("Loaded against bare, in ms at the client", _INTERFERENCE, rows),
        _table("Targets, as set for an H100", _TARGETS, targets),
    ):
        if table.row_count:
            terminal.print(table)
    problems = {row.setup: row.problem for row in rows if row.problem}
    problems |= {f"DISB {row.workload}": row.problem for row in disb if row.problem}
    problems |= {call.name: call.problem for call in calls if call.problem}
    for name, problem in problems.items():
        terminal.print(f"a miss of {name}: {problem}")
    for name, why in {row.setup: row.not_armed for row in rows if row.not_armed}.items():
        terminal.print(f"{name} was not armed: {why}")
    for row in (row for row in rows if row.differing):
        terminal.print(
            f"{row.setup}, {row.background}: {row.differing} results changed for the same input"
        )
    for name, note in {row.background: how.note for row, how in blocking if how.note}.items():
        terminal.print(f"{name}: {note}")
    for skipped in _only(Skipped, records):
        terminal.print(f"{skipped.what} was skipped: {skipped.reason}")
    for failure in _only(Failed, records):
        terminal.print(f"{failure.what} failed: {failure.error}")
    if rows and importlib.util.find_spec("matplotlib"):
        from schedd.trials.bench.plot import plot, plotted

        devices = dict.fromkeys(each.device for each in runs)
        if shown := plotted(rows):
            plot(shown, "; ".join(devices), Path(f"{out}.png"))
    elif rows:
        terminal.print("no plot: install schedd with its [bench] extra")
    return msgspec.json.decode(document)


def _only(kind: type[Kind], records: Sequence[Record]) -> list[Kind]:
    return [each for each in records if isinstance(each, kind)]


def _table(title: str, columns: Columns[Kind], rows: Iterable[Kind]) -> Table:
    first, *others = columns
    table = Table(first, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    table.show_edge, table.collapse_padding = False, True
    for heading in others:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*(str(cell(row)) for cell in columns.values()))
    return table


def _number(*values: float | None, form: str = ".2f") -> str:
    return ", ".join(
        "-" if value is None else format(value, form) if math.isfinite(value) else "missed"
        for value in values
    )


def _checksums(values: Sequence[int]) -> str:
    return f"{values[0]:08x}" if len(set(values)) == 1 else f"{len(set(values))} different"


def _both(tails: Percentiles | None) -> str:
    return _number(tails.p50, tails.p99) if tails else "-"


def _interval(ends: tuple[float, float] | None) -> str:
    return _number(*ends) if ends else "-"


def _whose(job: SlowJob) -> str:
    return "host" if job.by_host else "schedd" if SETUPS[job.setup].transport else "-"


_INTERFERENCE: Columns[Row] = {
    "set-up": lambda row: f"{row.setup} {row.variant or ''}".strip(),
    "beside": lambda row: row.background,
    "jobs": lambda row: row.jobs,
    "armed": lambda row: {None: "-", True: "yes", False: "no"}[row.armed],
    "bare\np50, p99": lambda row: _both(row.bare),
    "loaded\np50, p99": lambda row: _both(row.loaded),
    "95%\ninterval": lambda row: _interval(row.interval),
    "over\nbare": lambda row: _number(row.over_bare),
    "excess": lambda row: _number(row.excess),
    "misses": lambda row: row.misses,
    "background's jobs/s\nbare, solo, loaded": lambda row: _number(
        row.bare_per_s, row.solo_per_s, row.loaded_per_s, form=".1f"
    ),
    "through-\nput": lambda row: _number(row.throughput, form=".0%"),
}
_ADDED: Columns[tuple[Row, Added]] = {
    "set-up": lambda p: p[0].setup,
    "beside": lambda p: p[0].background,
    "alone\np50, p99": lambda p: _number(p[1].client.alone_p50, p[1].client.alone_p99),
    "added\np99": lambda p: _number(p[1].client.added_p99),
    "95%\ninterval": lambda p: _interval(p[1].interval),
    "alone vs\nalone": lambda p: _number(p[1].control),
    "added in\ndaemon": lambda p: _number(p[1].in_daemon.added_p99 if p[1].in_daemon else None),
    "added on\nway in": lambda p: _number(p[1].way_in.added_p99 if p[1].way_in else None),
    "misses\nalone": lambda p: p[0].misses_alone,
}
_OWN_TIME: Columns[OwnTime] = {
    "set-up": lambda row: row.setup,
    "through schedd": lambda row: _number(row.through, form=".3f"),
    "bare": lambda row: _number(row.bare, form=".3f"),
    "broker's echo": lambda row: _number(row.echo, form=".3f"),
    "own time": lambda row: _number(row.own, form=".3f"),
}
_STALLS: Columns[Watched] = {
    "set-up": lambda row: row.setup,
    "jobs": lambda row: row.jobs,
    "the timer's\nstalls": lambda row: row.stalls,
    "\nlongest": lambda row: _number(row.longest_stall),
    "slow in\na stall": lambda row: row.by_host,
    "slow with\nnone": lambda row: row.others,
    "\nby at most": lambda row: _number(row.worst_other),
}
_SLOW_JOBS: Columns[SlowJob] = {
    "set-up": lambda job: job.setup,
    "beside": lambda job: job.background or "-",
    "latency": lambda job: _number(job.latency),
    "over the\nusual": lambda job: _number(job.excess),
    "sent\nlate": lambda job: _number(job.late),
    "way\nin": lambda job: _number(job.way_in),
    "in\ndaemon": lambda job: _number(job.in_daemon),
    "its\nrun": lambda job: _number(job.running),
    "timer\nstalled": lambda job: _number(job.stalled),
    "whose": _whose,
}
_BLOCKING: Columns[tuple[Row, Blocking]] = {
    "set-up": lambda pair: pair[0].setup,
    "beside": lambda pair: pair[0].background,
    "launch, pausing": lambda pair: f"{pair[1].launch}, {pair[1].pausing}",
    "stated": lambda pair: _number(pair[1].stated).replace("missed", "none"),
    "observed": lambda pair: _number(pair[1].observed),
    "95%\ninterval": lambda pair: _interval(pair[1].interval),
    "excess of the\nmedian, slowest": lambda p: _number(p[1].median_excess, p[1].slowest_excess),
}
_PROGRAMS: Columns[ProgramRow] = {
    "program": lambda row: row.name,
    "steps/s\nno schedd, schedd": lambda row: _number(row.plain_per_s, row.hooked_per_s),
    "share": lambda row: _number(row.share, form=".1%"),
    "checksums\nno schedd": lambda row: _checksums(row.plain_checksums),
    "\nschedd": lambda row: _checksums(row.hooked_checksums),
}
_DISB: Columns[DisbRow] = {
    "workload": lambda row: row.workload,
    "jobs": lambda row: row.jobs,
    "mean\nalone, loaded": lambda row: _number(row.alone_mean, row.loaded_mean),
    "ratio": lambda row: _number(row.mean_ratio),
    "p99\nalone, loaded": lambda row: _number(row.client.alone_p99, row.client.loaded_p99),
    "\nratio": lambda row: _number(row.p99_ratio),
    "misses\nalone, loaded": lambda row: f"{row.misses_alone}, {row.misses}",
    "critical\njobs/s": lambda row: _number(row.critical_per_s, form=".0f"),
    "all\njobs/s": lambda row: _number(row.total_per_s, form=".0f"),
}
_CALLS: Columns[Call] = {
    "call": lambda call: call.name,
    "jobs": lambda call: call.jobs,
    "p50": lambda call: _number(call.p50),
    "p99": lambda call: _number(call.p99),
    "p50 in\ndaemon": lambda call: _number(call.in_daemon_p50),
    "p50 of\nits run": lambda call: _number(call.run_p50),
    "misses": lambda call: call.misses,
}
_FIGURES: Columns[Figure] = {
    "what": lambda figure: figure.name,
    "measured": lambda figure: _number(figure.value, form=",.0f" if figure.value >= 100 else ".2f"),
    "": lambda figure: figure.unit,
}
_TARGETS: Columns[Target] = {
    "what": lambda t: t.what,
    "measured": lambda t: _number(t.value, form=".3f" if t.unit in ("ms", "x", "s") else ".1f"),
    "target": lambda t: f"{t.relation} {t.limit:.4g} {t.unit}",
    "": lambda t: "met" if t.met else "MISSED",
}
