"""Jobs run to their end in order of arrival. Nothing is protected: this is for comparison."""

from schedd.policies.base import Plan, Rank, Traits, View


class FifoPolicy:
    keeps_ranks = False

    def rank(self, workload: Traits) -> Rank:
        return ()

    def interrupts(self, workload: Traits, other: Traits) -> bool:
        return False

    def wait_ns(self, view: View, workload: Traits) -> int:
        return sum(lane.backlog_ns for lane in view.lanes)

    def plan(self, view: View) -> Plan:
        return Plan([min(view.lanes, key=lambda lane: (not lane.started, lane.head.arrived_ns))])
