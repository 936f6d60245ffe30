from typing import Annotated

import typer

from schedd.cli.common.options import AsJson
from schedd.cli.common.output import console, say_json


def demo(
    device: Annotated[
        str | None, typer.Option(help='"cpu" or "cuda:N". Default: a GPU if there is one.')
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, max=600, help="Length of each round.")] = 15,
    as_json: AsJson = False,
) -> None:
    """Show deadlines kept beside a heavy model.

    It also shows them missed without schedd's policy.
    """
    from schedd.trials.demo import Demo, table

    rows = Demo(device, seconds, console(stderr=as_json)).run()
    if as_json:
        say_json([row._asdict() for row in rows])
    else:
        console().print(table(rows))
