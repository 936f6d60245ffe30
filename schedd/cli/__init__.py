"""The `schedd` command. Each command imports what it needs when it runs, to keep --help quick."""

import signal
import sys

# Before the slow imports, or a reload that is asked for during them would end the daemon.
if sys.argv[1:2] == ["serve"]:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

from typing import Annotated

import typer

from schedd.cli import (
    bench,
    demo,
    device,
    doctor,
    init,
    partition,
    plan,
    reload,
    schema,
    serve,
    soak,
    submit,
    top,
    trace,
    verify,
)
from schedd.cli.exec import execute
from schedd.cli.output import note, say
from schedd.errors import ScheddError

app = typer.Typer(
    help="Lets a robot's models share one GPU and keep their deadlines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(init.init)
app.command()(doctor.doctor)
app.command()(plan.plan)
app.command()(serve.serve)
app.command()(submit.submit)
app.command()(top.top)
app.command()(trace.trace)
app.command()(reload.reload)
app.command()(schema.schema)
app.command()(demo.demo)
app.command()(verify.verify)
app.command()(soak.soak)
app.command()(device.device)
app.command("exec")(execute)
app.add_typer(partition.app, name="partition")
app.add_typer(bench.bench, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"schedd {version('schedd')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    try:
        app(prog_name="schedd")
    except (ScheddError, OSError, UnicodeError) as error:
        note(f"error: {error}")
        sys.exit(1)
