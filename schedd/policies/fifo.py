"""Jobs run to their end in order of arrival. Nothing is protected: this is for comparison."""

from schedd.policies.base import Traits, View


class FifoPolicy:
    def rank(self, workload: Traits) -> float:
        return 0

    def wait_ns(self, view: View, workload: Traits) -> int:
        return sum(lane.backlog_ns for lane in view.lanes)

    def plan(self, view: View) -> frozenset[str]:
        if not view.lanes:
            return frozenset()
        first = min(view.lanes, key=lambda lane: (not lane.started, lane.head.arrived_ns))
        return frozenset({first.workload.name})
