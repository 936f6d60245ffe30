"""Asks each partition's policy who should run. It changes nothing."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from schedd.policies.base import Policy, View
from schedd.scheduler.roster import Roster
from schedd.scheduler.workload import Workload

_FRONT = 2


class Rule(NamedTuple):
    policy: Policy
    threads: int


def choose(
    roster: Roster, rules: Mapping[str, Rule], cleared: Collection[str], now_ns: int
) -> tuple[list[Workload], float]:
    """Who runs, and when to ask again. No background work does on a `cleared` partition."""
    free = [
        workload
        for workload in roster.watched
        if (workload.critical or workload.partition.name not in cleared) and not workload.throttled
    ]
    # Outside programs come first: one that starts now is in every other partition's way.
    free.sort(key=lambda workload: workload.fenced)
    chosen: list[Workload] = []
    wake_ns = math.inf
    for name in dict.fromkeys([*(workload.partition.name for workload in free), *roster.lines]):
        rule, count = rules[name], _FRONT
        here = in_the_way(name, free, chosen)
        no_turn = name in cleared or (rule.policy.keeps_ranks and any(w.critical for w in here))
        if no_turn and len(here) == 1 and here[0].partition.name == name and here[0].critical:
            chosen += here  # the usual case on a job's way in, and nothing to ask
            continue
        while shown := here + (front := [] if no_turn else roster.front(name, count)):
            plan = rule.policy.plan(view(rule, shown, now_ns))
            keys = [lane.key for lane in plan.run]
            if len(front) == count and id(front[-1]) in keys:  # there may be room for more
                count *= 2
                continue
            chosen += (w for w in shown if id(w) in keys and w.partition.name == name)
            wake_ns = min(wake_ns, plan.wake_ns)
            break
    return chosen, wake_ns


def in_the_way(
    partition: str, workloads: Iterable[Workload], starting: Collection[Workload] = ()
) -> list[Workload]:
    return [
        workload
        for workload in workloads
        if workload.partition.name == partition
        or (not workload.fenced and (workload.running or workload in starting))
    ]


def view(rule: Rule, workloads: Iterable[Workload], now_ns: int) -> View:
    return View(now_ns, [workload.lane(now_ns) for workload in workloads], rule.threads)
