"""Whether the daemon's limits let it keep other processes and the disk out of a job's way."""

import re
from pathlib import Path

from schedd.cli.doctor.results import Finding
from schedd.system.real_time import OWN_PRIORITY

_NEEDS = {
    "realtime priority": (OWN_PRIORITY, "real-time priority, so a busy CPU delays jobs"),
    # The limit counts a library's whole mapping, and not only what is resident.
    "locked memory": (1 << 30, "locked memory, so a job may wait for the disk when RAM is short"),
}
_CAP_IPC_LOCK = 14
_MEND = (
    f"run it from the shipped unit, or give it the limits `ulimit -r {OWN_PRIORITY} -l unlimited`, "
    "as in /etc/security/limits.conf or Docker's --ulimit"
)


def check_priority(daemon_pid: int | None) -> Finding:
    """Without a daemon, this process's limits stand for those of one that is started from here."""
    who = "the daemon" if daemon_pid else "a daemon started from here"
    files = (Path(f"/proc/{daemon_pid or 'self'}/{name}") for name in ("limits", "status"))
    return judge_limits("".join(file.read_text(errors="replace") for file in files), who)


def judge_limits(text: str, who: str) -> Finding:
    limits = dict(re.findall(r"^Max ([a-z ]+?) +([0-9]+) ", text, re.MULTILINE))
    if any(int(caps, 16) >> _CAP_IPC_LOCK & 1 for caps in re.findall(r"CapEff:\s(\w+)", text)):
        limits.pop("locked memory", None)
    lacks = [
        f"{who} lacks {what}"
        for name, (least, what) in _NEEDS.items()
        if int(limits.get(name, least)) < least
    ]
    if lacks:
        return Finding("priority", "warn", "\n".join(lacks), _MEND)
    return Finding("priority", "ok", f"{who} may have real-time priority and lock memory")
