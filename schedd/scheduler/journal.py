"""The scheduler's journal, kept as flat tuples, which the garbage collector learns to ignore."""

from collections import deque
from typing import TypeAlias, cast

from schedd.protocol.journal import Entry
from schedd.protocol.topics import JobId

# When, what and which workload, and then the three parts of a job's id if it is about one.
Row: TypeAlias = tuple[int, str, str, *tuple[str, ...]]
Journal: TypeAlias = deque[Row]


def entry_of(row: Row) -> Entry:
    """For encoding, where a plain tuple is as good as a `JobId`, and is quicker to make."""
    return row[0], row[1], row[2], cast(JobId, row[3:]) or None
