"""Job ids seen lately, so that a message delivered twice runs once."""

from collections import OrderedDict

from schedd.protocol.topics import JobId

REMEMBER_NS = 60 * 10**9
MAX_REMEMBERED = 20_000


class DedupCache:
    """An id is kept while its job is open, and for a bounded time and number after."""

    def __init__(self) -> None:
        self._open: set[JobId] = set()
        self._closed: OrderedDict[int, int] = OrderedDict()  # hashes: ids may be long

    def open(self, job: JobId, now_ns: int) -> bool:
        """False for a copy."""
        while self._closed and next(iter(self._closed.values())) < now_ns - REMEMBER_NS:
            self._closed.popitem(last=False)
        if job in self._open or hash(job) in self._closed:
            return False
        self._open.add(job)
        return True

    def close(self, job: JobId, now_ns: int, *, remember: bool) -> None:
        self._open.remove(job)
        if remember:
            self._closed[hash(job)] = now_ns
            if len(self._closed) > MAX_REMEMBERED:
                self._closed.popitem(last=False)

    @property
    def open_jobs(self) -> int:
        return len(self._open)
