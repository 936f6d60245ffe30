import os
import signal
from typing import Annotated

import typer

from schedd.cli.common.options import ConfigPath, using_config
from schedd.cli.common.output import note
from schedd.errors import ScheddError, suggest


def execute(
    config_path: ConfigPath,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    name: Annotated[str, typer.Option("--partition", metavar="NAME", help="Where to run it.")],
) -> None:
    """Start a program on a partition."""
    from schedd.devices.partitions.acquire import find_partitions
    from schedd.devices.partitions.layout import WHOLE, cuda_environment

    with using_config(config_path) as config:
        if name not in (names := config.partitions.keys() or {WHOLE}):
            raise ScheddError(f"no partition is called {name!r}; {suggest(name, names)}")
        partitions = find_partitions(config)
    partition = partitions.get(name) or partitions[WHOLE]
    if partition.kind == "green":
        note(
            "note: green contexts cannot confine another program, so it sees the whole GPU; "
            "its holds pause less urgent work on every partition"
        )
    if partition.cores:
        os.sched_setaffinity(0, partition.cores)
    environment = {
        **os.environ,
        **cuda_environment(config, partition),
        "SCHEDD_NODE": config.node,
        "SCHEDD_BROKER": config.broker.url,
    }
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise ScheddError(f"cannot run {command[0]!r}: {error.strerror}") from None
