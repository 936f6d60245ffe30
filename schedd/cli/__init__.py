"""The `schedd` command. Each command imports what it needs when it runs, to keep --help quick."""

import sys

import typer

from schedd.cli import demo, device, partition, plan, serve, verify
from schedd.cli.exec import execute
from schedd.errors import ScheddError

app = typer.Typer(
    help="Lets a robot's models share one GPU and keep their deadlines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.serve)
app.command()(demo.demo)
app.command()(plan.plan)
app.command()(verify.verify)
app.command()(device.device)
app.command("exec")(execute)
app.add_typer(partition.app, name="partition")


def main() -> None:
    try:
        app(prog_name="schedd")
    except ScheddError as error:
        sys.exit(f"error: {error}")
