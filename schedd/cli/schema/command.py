from typing import Annotated

import typer

from schedd.cli.common.output import say_json


def schema(_: Annotated[bool, typer.Option("--json", help="It is JSON anyway.")] = False) -> None:
    """Print the config's JSON Schema."""
    from schedd.cli.schema.generate import config_schema

    say_json(config_schema())
