import contextlib
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schedd.cli.common.options import AsJson
from schedd.cli.common.output import say_json
from schedd.errors import ScheddError, suggest

if TYPE_CHECKING:
    from schedd.trials.bench.session import Session

_DEFAULT_OUT = "bench-%Y%m%d-%H%M%S"
bench = typer.Typer(rich_markup_mode=None)

Device = Annotated[str, typer.Option(help='"cuda:N", or "cpu" to try it out on small stand-ins.')]
Broker = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help='Or "embedded". Default: its own Mosquitto, if that is installed.'
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="NAME", help="Write NAME.json, .png and .jsonl (raw). Default: bench-TIME."
    ),
]


@bench.callback(invoke_without_command=True)
def interference(
    context: typer.Context,
    setups: Annotated[
        str,
        typer.Option(
            metavar="NAME[=JOBS],...",
            help="socket or mqtt, each also with -poisson, -group or -host; policy; processes, "
            "processes-poisson, streams, mps, green; detr, whisper, distilbert, gpt2; "
            "or the families schedd, alternatives, untuned and all (the first two).",
        ),
    ] = "all",
    backgrounds: Annotated[str, typer.Option(metavar="NAME,...")] = "vit,decode,gemm",
    jobs: Annotated[int, typer.Option(min=2, help="For each row of socket and mqtt.")] = 3000,
    other_jobs: Annotated[int, typer.Option(min=2, help="For each other row.")] = 1000,
    round_jobs: Annotated[int, typer.Option(min=2, help="Counted in a round.")] = 100,
    settle_jobs: Annotated[int, typer.Option(min=1, help="Not counted, at its start.")] = 8,
    device: Device = "cuda:0",
    broker: Broker = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Measure schedd beside the other ways to share a GPU. Stop your own daemon first."""
    if context.invoked_subcommand:
        if any(context.params[p.name] != p.default for p in context.command.params if p.name):
            raise ScheddError(f"write the options after {context.invoked_subcommand}")
        return
    from schedd.trials.bench import interference
    from schedd.trials.bench.plan import InterferencePlan
    from schedd.trials.bench.setups import BACKGROUNDS, choose, with_references

    chosen = with_references(choose(setups.split(","), jobs, other_jobs))
    plan = InterferencePlan(
        chosen, _among(backgrounds.split(","), BACKGROUNDS), round_jobs, settle_jobs
    )
    with _reported(device, broker, out, as_json) as session:
        interference.measure(session, plan)


@bench.command()
def disb(
    workloads: Annotated[str, typer.Option(metavar="NAME,...")] = "A,C,D,E,REAL",
    seconds: Annotated[
        float, typer.Option(min=0.2, max=600, help="Of each, alone and again loaded.")
    ] = 10,
    door: Annotated[str, typer.Option(metavar="socket|mqtt")] = "socket",
    device: Device = "cuda:0",
    broker: Broker = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Play DISB's workloads, against the same arrivals with no background."""
    from schedd.trials.bench import disb, disb_workloads
    from schedd.trials.bench.setups import TRANSPORTS

    names = _among(workloads.split(","), disb_workloads.BACKGROUNDS)
    _among([door], TRANSPORTS)
    with _reported(device, broker, out, as_json) as session:
        disb.measure(session, names, seconds, door)


@bench.command()
def overhead(
    parts: Annotated[
        str, typer.Option(metavar="NAME,...")
    ] = "calls,small-jobs,gains,compile,footprint",
    seconds: Annotated[float, typer.Option(min=0.05, max=600, help="For each figure.")] = 1,
    device: Device = "cuda:0",
    broker: Broker = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Measure schedd's own time, throughput and footprint, and what its options gain."""
    from schedd.trials.bench import overhead

    names = _among(parts.split(","), overhead.PARTS)
    with _reported(device, broker, out, as_json) as session:
        overhead.measure(session, names, seconds)


@bench.command()
def preemption(
    rows: Annotated[
        str,
        typer.Option(
            metavar="NAME,...",
            help="programs (vit-eager, decode-graph, generate, train, cublas); untuned (cupy, "
            "compiled, streams, update); workers (detector, rt-detr, vit, decode, gemm, llama); "
            "timed (uncaptured, denoise, first-token); or all.",
        ),
    ] = "all",
    jobs: Annotated[int, typer.Option(min=2, help="Periodic, beside each background.")] = 2000,
    poisson_jobs: Annotated[int, typer.Option(min=2, help="Beside each background.")] = 1500,
    seconds: Annotated[
        float, typer.Option(min=0.05, max=600, help="For each rate, and each timed call.")
    ] = 4,
    short: Annotated[
        bool, typer.Option("--short", help="At most 500 jobs, 300 Poisson jobs and 1.2 seconds.")
    ] = False,
    device: Device = "cuda:0",
    broker: Broker = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Measure preemption of outside programs and uncaptured models, and their blocking times."""
    from schedd.trials.bench import preemption
    from schedd.trials.bench.plan import InterferencePlan
    from schedd.trials.bench.setups import ROW_FAMILIES

    words = _among(rows.split(","), [*ROW_FAMILIES, *ROW_FAMILIES["all"]])
    names = dict.fromkeys(name for word in words for name in ROW_FAMILIES.get(word, [word]))
    if short:
        jobs, poisson_jobs, seconds = min(jobs, 500), min(poisson_jobs, 300), min(seconds, 1.2)
    plan = InterferencePlan({"socket": jobs, "socket-poisson": poisson_jobs}, list(names))
    with _reported(device, broker, out, as_json) as session:
        preemption.measure(session, plan, seconds)


@bench.command()
def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE.jsonl...")],
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Make the tables, JSON and plot again from raw files, pooling them. Needs no GPU."""
    _show(files, out or Path(time.strftime(_DEFAULT_OUT)), as_json)


def _show(files: list[Path], out: Path, as_json: bool) -> bool:
    """Whether anything failed."""
    from schedd.trials.bench import records, report

    document = report.report(records.read(files), out, to_stderr=as_json)
    if as_json:
        say_json(document)
    return bool(document["failures"])


def _among(words: Iterable[str], known: Iterable[str]) -> list[str]:
    chosen = list(dict.fromkeys(words))
    for word in set(chosen).difference(known):
        raise ScheddError(f"there is no {word!r}; {suggest(word, known)}")
    return chosen


@contextlib.contextmanager
def _reported(
    device: str, broker: str | None, out: Path | None, as_json: bool
) -> Iterator["Session"]:
    """Whatever was measured is reported, even after Ctrl-C or SIGTERM. A failure exits 1."""
    from schedd.trials.bench.session import open_session

    out = out or Path(time.strftime(_DEFAULT_OUT))
    raw = Path(f"{out}.jsonl")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with open_session(device, broker, raw) as session:
        try:
            with session.attempt("the run"):
                yield session
        finally:
            failed = _show([raw], out, as_json)
            session.say(f"wrote {out}.json, and the raw figures in {raw}")
    raise typer.Exit(int(failed))
