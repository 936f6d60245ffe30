"""What a policy sees and what it answers.

A policy is pure: time is an argument, it does no I/O and keeps no state. So the daemon, a
simulator and a unit test get the same decisions from the same views. One view covers one partition.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Traits(NamedTuple):
    """What the config says of a workload's urgency."""

    name: str
    critical: bool
    deadline_ns: int | None


class Ticket(NamedTuple):
    """A job, without its data."""

    arrived_ns: int
    deadline_ns: float = math.inf  # absolute

    @property
    def has_deadline(self) -> bool:
        return self.deadline_ns != math.inf


class Lane(NamedTuple):
    """A workload's jobs, which run one at a time in order of arrival."""

    workload: Traits
    head: Ticket  # the started job, else the first that waits
    started: bool
    jobs: int  # started and waiting
    done_ns: int  # how long the started job has run, pauses left out
    typical_ns: int  # a run's usual length

    @property
    def backlog_ns(self) -> int:
        """The device time that its jobs still need."""
        return self.jobs * self.typical_ns - min(self.done_ns, self.typical_ns)


class View(NamedTuple):
    now_ns: int
    lanes: Sequence[Lane]  # only those with jobs, so a decision's cost ignores idle workloads


class Policy(Protocol):
    def rank(self, workload: Traits) -> float:
        """Asked at start. A workload gets a gate if another on its partition ranks lower."""

    def wait_ns(self, view: View, workload: Traits) -> int:
        """Asked on arrival: the work that would go before a new job, as far as is known now."""

    def plan(self, view: View) -> frozenset[str]:
        """Asked after every change: the workloads that may use the partition now.

        The daemon starts or resumes their head jobs, and pauses every other started job.
        """
