from typing import Annotated

import typer


def demo(
    device: Annotated[
        str | None, typer.Option(help='"cpu" or "cuda:N". Default: a GPU if there is one.')
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, max=600, help="Length of each round.")] = 15,
) -> None:
    """Show deadlines kept beside a heavy model, and missed without schedd's policy."""
    from schedd.trials.demo import Demo

    Demo(device, seconds).run()
