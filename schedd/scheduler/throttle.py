"""Follows the bandwidth allowances that are being drained, or that have to recover."""

import math
from collections.abc import Iterable

from schedd.scheduler.allowance import Allowance
from schedd.scheduler.workload import Workload


class Throttle:
    def __init__(self) -> None:
        self._spent: set[Allowance] = set()

    def note(self, workload: Workload) -> None:
        """Called after it has paid."""
        for allowance in workload.terms.allowances:
            if allowance.spent:
                self._spent.add(allowance)

    def refill(self, now_ns: int) -> None:
        for allowance in list(self._spent):
            allowance.spend(0, now_ns)
            if not allowance.spent:
                self._spent.remove(allowance)

    def changes_in_ns(self, running: Iterable[Workload]) -> float:
        drains = dict.fromkeys(self._spent, 0.0)
        for workload in running:
            for allowance in workload.terms.allowances:
                drains[allowance] = drains.get(allowance, 0) + workload.draining_gbps
        return min([math.inf, *(each.changes_in_ns(gbps) for each, gbps in drains.items())])
