"""The workloads that have jobs, kept so that a decision need not look at them all.

Critical and running ones are in every view. Other background ones stand in line, in an order that
does not change while they wait, and a policy is shown only the front.
"""

import bisect
import itertools
from typing import TypeAlias

from schedd.policies.base import Policy, Rank
from schedd.scheduler.workload import Workload

_Place: TypeAlias = tuple[Rank, float, int, Workload]


class Roster:
    def __init__(self) -> None:
        self.watched: dict[Workload, None] = {}
        self.lines: dict[str, list[_Place]] = {}  # by partition; none is empty
        self._places: dict[Workload, _Place] = {}
        self._numbers = itertools.count()

    def __iter__(self) -> "itertools.chain[Workload]":
        return itertools.chain(self.watched, self._places)

    def file(self, workload: Workload, policy: Policy) -> None:
        """Called after anything about its jobs has changed."""
        job, traits, partition = workload.running, workload.terms.traits, workload.partition.name
        busy = bool(job or workload.waiting.head)
        in_line = (
            busy
            and not (traits.critical or (job and not job.paused))
            and workload.fenced
            and getattr(policy, "by_share", False)
        )
        if not in_line:
            self.remove(workload)
            if busy:
                self.watched[workload] = None
        elif workload not in self._places:
            self.watched.pop(workload, None)
            place = policy.rank(traits), workload.standing, next(self._numbers), workload
            self._places[workload] = place
            bisect.insort(self.lines.setdefault(partition, []), place)

    def remove(self, workload: Workload) -> None:
        self.watched.pop(workload, None)
        if place := self._places.pop(workload, None):
            line = self.lines[workload.partition.name]
            del line[bisect.bisect_left(line, place)]
            if not line:
                del self.lines[workload.partition.name]

    def front(self, partition: str, count: int) -> list[Workload]:
        free = (place[-1] for place in self.lines.get(partition, ()) if not place[-1].throttled)
        return list(itertools.islice(free, count))
