"""A bandwidth budget, as a bucket of bytes that fills at its rate. GB/s are bytes a nanosecond."""

import math

# In time at the budget's rate. Timers are up to 1 ms late, and what overflows the bucket is lost.
DEPTH_NS = 8e6
RESUME_NS = 3e6
_LEAST_GBPS = 1e-6


class Allowance:
    def __init__(self, gbps: float) -> None:
        self.gbps = max(gbps, _LEAST_GBPS)
        self.spent = False  # from when it runs dry until there is enough to be worth resuming for
        self.spent_ns = 0
        self._level = DEPTH_NS * self.gbps
        self._as_of_ns: int | None = None

    def spend(self, nbytes: float, now_ns: int) -> None:
        """An overdraft is paid back, so lateness never raises the mean rate."""
        elapsed_ns = 0 if self._as_of_ns is None else now_ns - self._as_of_ns
        self._level = min(self._level + elapsed_ns * self.gbps - nbytes, DEPTH_NS * self.gbps)
        self._as_of_ns = now_ns
        self.spent_ns += elapsed_ns * self.spent
        self.spent = self._level < (RESUME_NS * self.gbps if self.spent else 0)

    def changes_in_ns(self, draining_gbps: float) -> float:
        if self.spent:
            return (RESUME_NS * self.gbps - self._level) / self.gbps + 1
        excess = draining_gbps - self.gbps
        return self._level / excess + 1 if excess > 0 else math.inf
