"""The arguments by which commands find a running daemon."""

from pathlib import Path
from typing import Annotated

import typer

CONFIG_HELP = "The daemon's config. Default: ./schedd.toml, then /etc/schedd/schedd.toml."
DaemonConfig = Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help=CONFIG_HELP)]
Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="Its broker or socket, or set SCHEDD_BROKER."),
]
Node = Annotated[str | None, typer.Option(metavar="NAME", help="Its node, or set SCHEDD_NODE.")]
Metrics = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Its HTTP address, if not the one that it states."),
]
