"""The most urgent job runs, and everything less urgent pauses.

Urgency is fixed per workload, so that no request can raise its own and a response-time test can
bound it. Critical work always goes before background work.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from schedd.policies.base import Lane, Plan, Policy, Rank, Traits, View
from schedd.policies.sharing import by_weight, side_by_side


class RankedPolicy(ABC):
    keeps_ranks = True
    by_share = True

    @abstractmethod
    def level(self, workload: Traits) -> float:
        """Within a class, lower goes first."""

    def rank(self, workload: Traits) -> Rank:
        return not workload.critical, self.level(workload)

    def interrupts(self, workload: Traits, other: Traits) -> bool:
        ours, theirs = self.rank(workload), self.rank(other)
        return ours < theirs or (ours == theirs and not other.critical)

    def wait_ns(self, view: View, workload: Traits) -> int:
        return sum(
            lane.backlog_ns
            for lane in view.lanes
            if lane.workload.name == workload.name or not self.interrupts(workload, lane.workload)
        )

    def plan(self, view: View) -> Plan:
        if len(view.lanes) == 1:  # as it usually is on a critical job's way in
            return Plan(view.lanes)
        critical = [lane for lane in view.lanes if lane.workload.critical]
        if not critical:
            return by_weight(view, self._best(view.lanes))
        # A job that is ahead of its rate may use spare time, but no other critical job's.
        due = [lane for lane in critical if lane.started or lane.head.turn_ns <= view.now_ns]
        equals = self._best(due or critical)
        equals.sort(key=lambda lane: (not lane.started, lane.head.turn_ns))
        run = side_by_side(view, equals)
        early = [lane.head.turn_ns for lane in critical if lane not in due and lane not in run]
        return Plan(run, min(early)) if early else Plan(run)

    def _best(self, lanes: Sequence[Lane]) -> list[Lane]:
        by_rank: dict[Rank, list[Lane]] = {}
        for lane in lanes:
            by_rank.setdefault(self.rank(lane.workload), []).append(lane)
        return by_rank[min(by_rank)]


def is_foreseeable(policy: Policy) -> bool:
    """Whether what it will plan for a job is known before it is asked."""
    return getattr(policy.plan, "__func__", None) is RankedPolicy.plan


class DeadlinePolicy(RankedPolicy):
    """The shortest deadline in the config goes first. Background workloads are equals."""

    def level(self, workload: Traits) -> float:
        return (workload.critical and workload.deadline_ns) or 0


class PriorityPolicy(RankedPolicy):
    """The highest `priority` goes first."""

    def level(self, workload: Traits) -> float:
        return -workload.priority
