"""Processes on the device that schedd cannot preempt."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import psutil
from msgspec.structs import replace

from schedd.cli.doctor.results import Finding
from schedd.config import Config
from schedd.devices.finder import HIDDEN, Scope, survey
from schedd.devices.partitions.acquire import find_partitions
from schedd.devices.users import name_of
from schedd.errors import ScheddError
from schedd.protocol.status import Status, UnmanagedProcess

_MEND = "stop it, or run it as a workload: `schedd exec CONFIG --workload NAME -- COMMAND`"


def local_pid(status: Status | None) -> int | None:
    return status.pid if status and status.pid and _is_daemon(status.pid) else None


def check_unmanaged(config: Config, status: Status | None) -> Finding:
    """A daemon has watched for longer, so its word counts, unless it cannot see what we can."""
    assert config.device.gpu_index is not None
    if status and not status.workloads:
        return Finding("unmanaged", "skip", "the daemon is starting")
    roots = [os.getpid()]
    if status and status.device != "cpu":
        if not (status.unmanaged_note and status.pid and _is_daemon(status.pid)):
            return _finding([_named(each) for each in status.unmanaged], status.unmanaged_note)
        roots += [status.pid, *(pid for each in status.workloads.values() for pid in each.pids)]
    try:
        scope = Scope.of(find_partitions(config), roots)
    except ScheddError:
        return Finding("unmanaged", "skip", "the partitions are not in place")
    scan = survey(config.device.gpu_index, scope)
    return _finding(scan.unmanaged, scan.note)


def check_programs(status: Status) -> Iterator[Finding]:
    attached = {name: each for name, each in status.workloads.items() if each.attached}
    if problems := [f"{name}: {each.problem}" for name, each in attached.items() if each.problem]:
        mend = "see what `schedd exec` printed. Until then it takes time slices from critical jobs"
        yield Finding("programs", "warn", "\n".join(problems), mend)
    elif attached:
        yield Finding("programs", "ok", f"attached: {', '.join(attached)}")


def _is_daemon(pid: int) -> bool:
    """Not if it runs in a container, or on another machine."""
    with contextlib.suppress(psutil.Error):
        return "serve" in psutil.Process(pid).cmdline()
    return False


def _named(process: UnmanagedProcess) -> UnmanagedProcess:
    """This user may see what the daemon's sandbox hides."""
    name = process.name == HIDDEN and process.pid and name_of(process.pid)
    return replace(process, name=name) if name else process


def _finding(processes: Sequence[UnmanagedProcess], note: str | None) -> Finding:
    lines = [
        f"{each} is busy, and takes time slices from every job" if each.busy else f"{each} is idle"
        for each in processes
    ] or ["no other process was found on the GPU"]
    detail = "\n".join([*lines, note] if note else lines)
    if any(each.busy for each in processes):
        return Finding("unmanaged", "warn", detail, _MEND)
    return Finding("unmanaged", "ok", detail)
