"""The latest things that the dispatcher did, kept to explain a late job after the fact."""

from collections import deque
from typing import Literal, TypeAlias

from schedd.protocol.topics import JobId

Step: TypeAlias = Literal[
    "arrive", "start", "pause", "resume", "part", "end",  # "end": it has left the device
    "due",  # entered ahead, with the time of the job's deadline
    "ok", "late", "refused", "expired", "failed",
    "clear", "reopen",  # background work is held for a job that has yet to come
]  # fmt: skip
Entry: TypeAlias = tuple[int, Step, str, JobId | None]  # when, what, which workload and job
Journal: TypeAlias = deque[Entry]
_ENTRIES = 30_000


def new_journal() -> Journal:
    return deque(maxlen=_ENTRIES)
