import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from schedd.cli.common import output
from schedd.cli.common.options import AsJson
from schedd.errors import ScheddError

if TYPE_CHECKING:
    from schedd.trials.soak.report import Report


def soak(
    jobs: Annotated[int, typer.Option(min=1, help="Right answers to reach.")] = 200_000,
    rounds: Annotated[int, typer.Option(min=2, help="Leaks are looked for after each.")] = 10,
    clients: Annotated[int, typer.Option(min=1, max=16, help="Client processes.")] = 3,
    seed: Annotated[int, typer.Option(help="For the inputs and the faults.")] = 0,
    minutes: Annotated[float, typer.Option(min=0, help="Give up after this long.")] = 30,
    embedded: Annotated[
        bool, typer.Option("--embedded", help="Use schedd's broker, even if there is Mosquitto.")
    ] = False,
    log: Annotated[Path | None, typer.Option(help="Save the daemon's log here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a throwaway daemon's every answer through kills, timeouts, reloads and new weights."""
    try:
        from schedd.trials.soak import run
    except ModuleNotFoundError as error:
        raise ScheddError(f"{error}: install schedd with its [onnx] extra") from None
    from schedd.trials.broker import trial_broker

    began = time.monotonic()
    with (
        trial_broker("embedded" if embedded else None) as broker,
        output.progress(f"starting a daemon, with {broker.description}") as tell,
    ):
        report = run.soak(
            run.SoakPlan(jobs, rounds, clients, seed, minutes * 60, log), broker, tell
        )
    seconds = round(time.monotonic() - began)
    setting = {"broker": broker.description, "seed": seed, "seconds": seconds}
    output.report(as_json, setting | dataclasses.asdict(report), _text(report, seconds))
    if report.problems:
        raise typer.Exit(1)


def _text(report: "Report", seconds: int) -> str:
    def listed(counts: Mapping[Any, int]) -> str:
        return ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items()) or "none"

    rows = {
        "jobs": f"{report.sent:,} in {seconds} s, {sum(report.right.values()):,} answered right",
        "by": listed(report.right),
        "steps of states": f"{report.steps:,}",
        "timed out on purpose": f"{report.given_up:,}",
        "slowest answer": f"{report.slowest_s:g} s",
        "injected": listed(report.injected),
        "not ok": listed(report.not_ok | {"lost with the broker": report.lost_with_the_broker}),
        "faults": listed(report.faults),
        **{name: " ".join(f"{v:g}" for v in values) for name, values in report.gauges.items()},
    }
    lines = [f"{name.replace('_', ' '):<22}{text}" for name, text in rows.items()]
    return "\n".join([*lines, "", *([f"FAILED: {p}" for p in report.problems] or ["All is well."])])
