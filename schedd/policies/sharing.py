"""How equals share a partition: by turns, and side by side where their threads fit."""

import math
from collections.abc import Sequence

from schedd.policies.base import Lane, Plan, View

TURN_NS = 10_000_000


def by_weight(view: View, lanes: Sequence[Lane]) -> Plan:
    """Whoever has had the least time for its weight goes next, for a turn or until its job ends."""

    def order(lane: Lane) -> tuple[bool, float, int]:
        since = lane.running_since_ns
        keeps_turn = since is not None and (view.now_ns - since < TURN_NS or not lane.pausable)
        return not keeps_turn, lane.usage_ns / lane.workload.weight, lane.head.arrived_ns

    run = side_by_side(view, sorted(lanes, key=order))
    if len(run) == len(lanes):
        return Plan(run)
    elapsed_ns = view.now_ns - (run[0].running_since_ns or view.now_ns)
    return Plan(run, view.now_ns + TURN_NS - elapsed_ns % TURN_NS)


def side_by_side(view: View, ordered: Sequence[Lane]) -> list[Lane]:
    """The first lane, and each later one of its process whose threads still fit."""
    first, *others = ordered
    run, free = [first], view.threads - (first.workload.threads or math.inf)
    for lane in others:
        threads = lane.workload.threads or math.inf
        if lane.workload.process == first.workload.process and threads <= free:
            run.append(lane)
            free -= threads
    return run
