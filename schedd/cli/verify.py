from typing import Annotated

import typer

from schedd.cli.common.options import AsJson, ConfigPath, using_config
from schedd.cli.common.output import console, say_json


def verify(
    config_path: ConfigPath,
    seconds: Annotated[float, typer.Option(min=0.5, max=600, help="Length of each trial.")] = 5,
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="Go through it, not an embedded one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure each critical workload beside aggressors. Exits 1 if a promise broke."""
    from schedd.trials import verify as verifying

    with using_config(config_path) as config:
        trials = verifying.verify(config, seconds, broker, console(stderr=True))
    if as_json:
        say_json([trial._asdict() for trial in trials])
    else:
        console().print(verifying.table(trials))
    raise typer.Exit(0 if all(trial.kept for trial in trials) else 1)
