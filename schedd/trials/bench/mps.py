"""A private MPS control daemon. The GPU's compute mode is left alone, so other contexts work on."""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import time
from collections.abc import AsyncIterator
from pathlib import Path

from schedd.errors import ScheddError
from schedd.system.processes import tie_to_parent

PROGRAM = "nvidia-cuda-mps-control"
_WAIT_S = 10


def mps_environment(folder: str) -> dict[str, str]:
    """Only processes that are given this become its clients."""
    return {"CUDA_MPS_PIPE_DIRECTORY": f"{folder}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"{folder}/log"}


class Control:
    def __init__(self, program: str) -> None:
        self._program = program

    def order(self, command: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [self._program], input=f"{command}\n", capture_output=True, text=True, timeout=_WAIT_S
        )

    async def check_in_use(self) -> None:
        """A client that cannot reach MPS goes on without it, and says nothing."""
        if not any(word.isdigit() for word in self.order("get_server_list").stdout.split()):
            raise ScheddError("the clients started no MPS server")


@contextlib.asynccontextmanager
async def control() -> AsyncIterator[Control]:
    """For a `Remote` with `mps_environment`, which leaves this block however its parent ends."""
    program = shutil.which(PROGRAM) or shutil.which(PROGRAM, path="/usr/local/nvidia/bin")
    if program is None:
        raise ScheddError(f"{PROGRAM} is not installed")
    for name in mps_environment(""):
        Path(os.environ[name]).mkdir()
    daemon, give_up = Control(program), time.monotonic() + _WAIT_S
    process = subprocess.Popen(
        [program, "-f"],
        env=os.environ | {"PATH": f"{Path(program).parent}:{os.defpath}"},  # for its server
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=functools.partial(tie_to_parent, os.getpid(), signal.SIGTERM),
    )
    try:
        pipes = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
        while not (pipes / "control").exists() or daemon.order("get_server_list").returncode:
            if process.poll() is not None or time.monotonic() > give_up:
                logs = Path(os.environ["CUDA_MPS_LOG_DIRECTORY"]).iterdir()
                said = "".join(log.read_text(errors="replace") for log in logs)
                raise ScheddError(f"{PROGRAM} did not start: {said[-500:]}")
            await asyncio.sleep(0.05)
        yield daemon
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.order("quit -t 3")
            process.wait(2)
        process.terminate()
