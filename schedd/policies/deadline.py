"""The most urgent job runs, and everything less urgent pauses.

Urgency is the deadline in the config, shortest first, with background work last. It is fixed per
workload so that no request can raise its own, and so that a response-time test can bound it.
"""

import math

from schedd.policies.base import Lane, Traits, View


class DeadlinePolicy:
    def rank(self, workload: Traits) -> float:
        return workload.deadline_ns if workload.critical and workload.deadline_ns else math.inf

    def wait_ns(self, view: View, workload: Traits) -> int:
        rank = self.rank(workload)
        return sum(lane.backlog_ns for lane in view.lanes if self.rank(lane.workload) <= rank)

    def plan(self, view: View) -> frozenset[str]:
        if not view.lanes:
            return frozenset()
        return frozenset({min(view.lanes, key=self._order).workload.name})

    def _order(self, lane: Lane) -> tuple[float, bool, int]:
        # Equals take turns by arrival and never interrupt each other.
        return self.rank(lane.workload), not lane.started, lane.head.arrived_ns
