"""The workloads that have jobs, and the choice among them, which is each partition's policy's.

Critical and running ones are active, and in every view. Other background ones are queued in an
order that does not change while they wait, and a policy that is `by_share` sees only the front.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from schedd.policies.base import Policy, Rank, View
from schedd.scheduler.workload import Workload

_Entry: TypeAlias = tuple[Rank, float, int, Workload]
_FRONT = 2


class PartitionPolicy(NamedTuple):
    policy: Policy
    threads: int  # that the partition can hold


class RunQueue:
    def __init__(self) -> None:
        self.policies: dict[str, PartitionPolicy] = {}
        self.active: dict[Workload, None] = {}
        self.background: dict[str, list[_Entry]] = {}  # by partition; none is empty
        self._entries: dict[Workload, _Entry] = {}
        self._numbers = itertools.count()

    def __iter__(self) -> Iterator[Workload]:
        return itertools.chain(self.active, self._entries)

    def requeue(self, workload: Workload) -> None:
        """Called after anything about its jobs has changed."""
        job, policy = workload.running, self.policies[workload.partition].policy
        busy = job or workload.waiting.head
        queued = (
            busy
            and not (workload.critical or (job and job.running_since_ns is not None))
            and workload.reservation.confined
            and getattr(policy, "by_share", False)
        )
        if not queued:
            if not busy or workload in self._entries:
                self.remove(workload)
            if busy:
                self.active[workload] = None
        elif workload not in self._entries:
            self.active.pop(workload, None)
            rank = policy.rank(workload.reservation.traits)
            entry = self._entries[workload] = rank, workload.vruntime, next(self._numbers), workload
            bisect.insort(self.background.setdefault(workload.partition, []), entry)

    def reorder(self) -> None:
        """Called after policies or reservations have changed."""
        for workload in list(self):
            self.remove(workload)
            self.requeue(workload)

    def remove(self, workload: Workload) -> None:
        self.active.pop(workload, None)
        if entry := self._entries.pop(workload, None):
            queue = self.background[workload.partition]
            del queue[bisect.bisect_left(queue, entry)]
            if not queue:
                del self.background[workload.partition]

    def pick(self, reserved: set[str], now_ns: int) -> tuple[list[Workload], float]:
        """Who runs, and when to ask again. A `reserved` partition is shown no background work."""
        free: list[Workload] = []
        for workload in self.active:
            if workload.critical or not (workload.partition in reserved or workload.throttled):
                free.append(workload)
        if len(free) > 1:  # an outside program that starts now is in every other partition's way
            free.sort(key=lambda workload: workload.reservation.confined)
        elif free and reserved.issuperset(self.background):  # as on a critical job's way in
            policy, threads = self.policies[free[0].partition]
            plan = policy.plan(View(now_ns, [free[0].lane(now_ns)], threads))
            return free if plan.run else [], plan.wake_ns
        chosen: list[Workload] = []
        wake_ns = math.inf
        names: Collection[str] = self.background
        if free:
            names = dict.fromkeys([w.partition for w in free] + [*names])
        for name in names:
            here = _contenders(name, free, chosen) if free else []
            count = 0 if name in reserved else _FRONT
            while shown := here + (front := self._front(name, count)):
                plan = self.policies[name].policy.plan(self._view(name, shown, now_ns))
                keys = [lane.key for lane in plan.run]
                if count and len(front) == count and id(front[-1]) in keys:  # more may fit
                    count *= 2
                    continue
                chosen += [w for w in shown if id(w) in keys and w.partition == name]
                wake_ns = min(wake_ns, plan.wake_ns)
                break
        return chosen, wake_ns

    def wait_ns(self, workload: Workload, now_ns: int) -> int:
        """The work that is sure to go before a new job of this workload."""
        name = workload.partition
        rivals = _contenders(name, self.active) if self.active else []
        if workload not in rivals and (workload.running or workload.waiting.head):
            rivals.append(workload)
        if not rivals:
            return 0
        view = self._view(name, rivals, now_ns)
        return self.policies[name].policy.wait_ns(view, workload.reservation.traits)

    def rivals_of(self, workload: Workload) -> list[Workload]:
        """The other active ones that may be in its way."""
        name = workload.partition
        return [
            other
            for other in self.active
            if other is not workload and (other.partition == name or not other.reservation.confined)
        ]

    def partitions_of(self, workloads: Collection[Workload]) -> set[str]:
        """Those on which their work runs."""
        names = set()
        for workload in workloads:
            if not workload.reservation.confined:
                return set(self.policies)
            names.add(workload.partition)
        return names

    def _front(self, partition: str, count: int) -> list[Workload]:
        ready: list[Workload] = []
        for _, _, _, workload in self.background.get(partition, ()):
            if len(ready) == count:
                break
            if not workload.throttled:
                ready.append(workload)
        return ready

    def _view(self, partition: str, workloads: Iterable[Workload], now_ns: int) -> View:
        lanes = [workload.lane(now_ns) for workload in workloads]
        return View(now_ns, lanes, self.policies[partition].threads)


def _contenders(
    partition: str, workloads: Iterable[Workload], starting: Collection[Workload] = ()
) -> list[Workload]:
    return [
        workload
        for workload in workloads
        if workload.partition == partition
        or (not workload.reservation.confined and (workload.running or workload in starting))
    ]
