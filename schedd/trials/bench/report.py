"""Tables, JSON and the plot, from the records of one run or several."""

import importlib.util
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from rich import box
from rich.table import Table

from schedd.system.terminal import console
from schedd.trials.bench.records import Failed, Figure, Model, Record, Run
from schedd.trials.bench.summary import Call, DisbRow, Row, Tails, calls_of, disb_rows, rows_of
from schedd.trials.bench.targets import (
    Target,
    call_targets,
    disb_targets,
    figure_targets,
    interference_targets,
)

Kind = TypeVar("Kind")
_WIDTH = 160  # a log has no width, and no figure may be cut short


def report(records: Sequence[Record], out: Path, *, to_stderr: bool = False) -> Any:
    """Prints the tables, writes `out` with .json and .png after it, and gives the JSON."""
    runs, figures = _only(Run, records), _only(Figure, records)
    rows, disb, calls = rows_of(records), disb_rows(records), calls_of(records)
    targets = [
        *interference_targets(rows),
        *disb_targets(disb),
        *call_targets(calls),
        *figure_targets(figures),
    ]
    whole = {
        "runs": runs,
        "models": _only(Model, records),
        "interference": rows,
        "disb": disb,
        "calls": calls,
        "figures": figures,
        "targets": [target._asdict() | {"met": target.met} for target in targets],
        "failures": _only(Failed, records),
    }
    document = msgspec.json.format(msgspec.json.encode(whole))
    Path(f"{out}.json").write_bytes(document + b"\n")

    terminal = console(stderr=to_stderr)
    terminal.width = _WIDTH
    for table in (
        _figures(figures),
        _calls(calls),
        _targets(targets),
        _disb(disb),
        _interference(rows),
    ):
        if table.row_count:
            terminal.print(table)
    problems = {row.setup: row.problem for row in rows if row.problem}
    problems |= {f"DISB {row.workload}": row.problem for row in disb if row.problem}
    problems |= {call.name: call.problem for call in calls if call.problem}
    for name, problem in problems.items():
        terminal.print(f"a miss of {name}: {problem}")
    for row in (row for row in rows if row.differing):
        terminal.print(
            f"{row.setup}, {row.background}: {row.differing} results changed for the same input"
        )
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


def _table(title: str, headings: Sequence[str], lines: Iterable[Sequence[str]]) -> Table:
    table = Table(headings[0], title=title, title_justify="left", box=box.SIMPLE_HEAD)
    table.show_edge = False
    table.collapse_padding = True
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    for line in lines:
        table.add_row(*line)
    return table


def _number(*values: float | None, form: str = ".2f") -> str:
    return ", ".join(
        "-" if value is None else format(value, form) if math.isfinite(value) else "missed"
        for value in values
    )


def _interference(rows: Sequence[Row]) -> Table:
    def added(tails: Tails | None) -> float | None:
        return tails.added_p99 if tails else None

    headings = (
        "set-up", "beside", "jobs", "alone\np50, p99", "loaded\np50, p99", "added\np99",
        "95%\ninterval", "alone vs\nalone", "added in\ndaemon", "added on\nway in",
        "misses\nalone, loaded", "solo\njobs/s", "through-\nput",
    )  # fmt: skip
    lines = (
        (
            f"{row.setup} {row.variant or ''}".strip(),
            row.background,
            str(row.jobs),
            _number(row.client.alone_p50, row.client.alone_p99),
            _number(row.client.loaded_p50, row.client.loaded_p99),
            _number(row.client.added_p99),
            _number(*row.interval),
            _number(row.control),
            _number(added(row.in_daemon)),
            _number(added(row.way_in)),
            f"{row.misses_alone}, {row.misses}",
            _number(row.solo_per_s, form=".1f"),
            _number(row.throughput, form=".0%"),
        )
        for row in rows
    )
    return _table("Interference, in ms at the client", headings, lines)


def _disb(rows: Sequence[DisbRow]) -> Table:
    headings = (
        "workload", "jobs", "mean\nalone, loaded", "ratio", "p99\nalone, loaded", "ratio",
        "misses\nalone, loaded", "critical\njobs/s", "all\njobs/s",
    )  # fmt: skip
    lines = (
        (
            row.workload,
            str(row.jobs),
            _number(row.alone_mean, row.loaded_mean),
            _number(row.mean_ratio),
            _number(row.client.alone_p99, row.client.loaded_p99),
            _number(row.p99_ratio),
            f"{row.misses_alone}, {row.misses}",
            _number(row.critical_per_s, form=".0f"),
            _number(row.total_per_s, form=".0f"),
        )
        for row in rows
    )
    return _table("DISB, in ms at the client", headings, lines)


def _calls(calls: Sequence[Call]) -> Table:
    lines = (
        (c.name, str(c.jobs), *map(_number, (c.p50, c.p99, c.in_daemon_p50)), str(c.misses))
        for c in calls
    )
    headings = "call", "jobs", "p50", "p99", "p50 in\ndaemon", "misses"
    return _table("Calls, in ms at the client", headings, lines)


def _figures(figures: Sequence[Figure]) -> Table:
    lines = (
        (each.name, _number(each.value, form=",.0f" if each.value >= 100 else ".2f"), each.unit)
        for each in figures
    )
    return _table("Figures", ("what", "measured", ""), lines)


def _targets(targets: Sequence[Target]) -> Table:
    lines = (
        (
            target.what,
            _number(target.value, form=".3f" if target.unit in ("ms", "x", "s") else ".1f"),
            f"{target.relation} {target.limit:.4g} {target.unit}",
            "met" if target.met else "MISSED",
        )
        for target in targets
    )
    return _table("Targets, as set for an H100", ("what", "measured", "target", ""), lines)
