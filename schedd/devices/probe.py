"""Describes a real GPU through a child process, so that the caller stays clear of CUDA."""

import os
import subprocess
import sys
from collections.abc import Mapping

from schedd.devices.catalog import with_published_figures
from schedd.devices.record import DeviceRecord
from schedd.errors import ScheddError
from schedd.processes import describe_exit

TIMEOUT_S = 60


def probe_gpu(environment: Mapping[str, str], *, measure: bool) -> DeviceRecord:
    """Blocks. Describes what is CUDA device 0 with these extra environment variables.

    `measure` times a copy, which takes all of the GPU's bandwidth for a moment.
    """
    command = [sys.executable, "-P", "-m", "schedd.devices.probe_process", str(os.getpid())]
    try:
        child = subprocess.run(
            [*command, "measure" if measure else "describe"],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise _unusable(f"CUDA did not answer within {TIMEOUT_S} s") from None
    if child.returncode > 0 and child.stderr.strip():
        raise _unusable(_last_line(child.stderr))
    if child.returncode:
        raise _unusable(f"the probe {describe_exit(child.returncode)}")
    return with_published_figures(DeviceRecord.model_validate_json(_last_line(child.stdout)))


def _last_line(output: str) -> str:
    """Some drivers print lines of their own first."""
    return output.strip().rpartition("\n")[2]


def _unusable(cause: str) -> ScheddError:
    return ScheddError(
        f"no usable GPU ({cause}): check the driver and the GPU's number, give --record NAME to "
        'plan without a GPU, or set device.id = "cpu"'
    )
