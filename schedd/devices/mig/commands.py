"""Runs the system's own programs: nvidia-smi, systemctl and systemd-run."""

import shlex
import subprocess
from collections.abc import Container

from schedd.errors import ScheddError

# Above the 90 s that systemd gives a service to stop.
_TIMEOUT_S = 120


class CommandError(ScheddError):
    def __init__(self, command: tuple[str, ...], output: str, status: int | None = None) -> None:
        super().__init__(f"`{shlex.join(command)}` failed: {' '.join(output.split())}")
        self.status = status


def run(*command: str, accept: Container[int] = (0,)) -> str:
    try:
        # In a session of its own, so that Ctrl-C does not cut a step short.
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CommandError(command, str(error)) from None
    if done.returncode not in accept:
        raise CommandError(command, done.stdout + done.stderr, done.returncode)
    return done.stdout
