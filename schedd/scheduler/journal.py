"""The scheduler's journal, kept in a form that the garbage collector can ignore."""

from collections import deque
from typing import cast

from msgspec import Struct

from schedd.protocol.journal import Entry


class _Id(Struct, gc=False, array_like=True):
    """It is encoded as a `JobId` is, which the collector would follow for as long as it lasts."""

    workload: str
    client: str
    job: str


class Journal(deque[Entry]):
    def append(self, entry: Entry) -> None:
        at_ns, step, workload, job = entry
        deque.append(self, cast(Entry, (at_ns, step, workload, job and _Id(*job))))
