"""Bandwidth limits, as token buckets of bytes. GB/s are bytes a nanosecond."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

# In time at the limit's rate. Timers are up to 1 ms late, and what overflows the bucket is lost.
DEPTH_NS = 8e6
RESUME_NS = 3e6
_LEAST_GBPS = 1e-6


@dataclass(frozen=True)
class Limit:
    """Limits with the same owner share a bucket, also from one mode to the next."""

    gbps: float
    owner: object  # a workload's name, or a memory domain


class TokenBucket:
    def __init__(self, gbps: float) -> None:
        self.gbps = max(gbps, _LEAST_GBPS)
        self.empty = False  # from when it runs dry until there is enough to be worth resuming for
        self.empty_ns = 0
        self._level = DEPTH_NS * self.gbps
        self._as_of_ns: int | None = None

    def spend(self, nbytes: float, now_ns: int) -> None:
        """An overdraft is paid back, so lateness never raises the mean rate."""
        elapsed_ns = 0 if self._as_of_ns is None else now_ns - self._as_of_ns
        level, full = self._level + elapsed_ns * self.gbps - nbytes, DEPTH_NS * self.gbps
        self._level, self._as_of_ns = level if level < full else full, now_ns
        self.empty_ns += elapsed_ns * self.empty
        self.empty = self._level < (RESUME_NS * self.gbps if self.empty else 0)

    def set_rate(self, gbps: float, now_ns: int) -> None:
        """It keeps its level, or each switch of mode would forgive an overdraft."""
        self.spend(0, now_ns)
        self.gbps = max(gbps, _LEAST_GBPS)

    def changes_in_ns(self, draining_gbps: float) -> float:
        if self.empty:
            return (RESUME_NS * self.gbps - self._level) / self.gbps + 1
        excess = draining_gbps - self.gbps
        return self._level / excess + 1 if excess > 0 else math.inf


class Spender(Protocol):
    buckets: tuple[TokenBucket, ...]

    @property
    def draining_gbps(self) -> float: ...


class Regulator:
    """Follows the empty buckets, whose workloads may all be idle, until they have refilled."""

    def __init__(self) -> None:
        self._empty: set[TokenBucket] = set()

    def follow(self, buckets: Iterable[TokenBucket]) -> None:
        for bucket in buckets:
            if bucket.empty:
                self._empty.add(bucket)

    def refill(self, now_ns: int) -> None:
        for bucket in list(self._empty):
            bucket.spend(0, now_ns)
            if not bucket.empty:
                self._empty.remove(bucket)

    def changes_in_ns(self, spenders: Iterable[Spender]) -> float:
        totals, soonest_ns = dict.fromkeys(self._empty, 0.0), math.inf
        for spender in spenders:
            for bucket in spender.buckets:
                totals[bucket] = totals.get(bucket, 0) + spender.draining_gbps
        for bucket, gbps in totals.items():
            soonest_ns = min(soonest_ns, bucket.changes_in_ns(gbps))
        return soonest_ns
