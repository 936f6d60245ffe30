"""What a policy sees and what it answers.

A policy is pure: time is an argument, it does no I/O and keeps no state. So the daemon, a
simulator and a unit test get the same decisions from the same views. One view covers one partition.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

Rank: TypeAlias = tuple[float, ...]


class Traits(NamedTuple):
    """What the config and the profile say of a workload."""

    name: str
    critical: bool
    deadline_ns: int | None = None
    priority: int = 0
    weight: float = 1
    process: int | None = None  # only work from one process can run side by side
    threads: int | None = None  # the most that its kernels have resident, if known


class Ticket(NamedTuple):
    """A job, without its data."""

    arrived_ns: int
    turn_ns: int  # later than its arrival, if it came ahead of its source's rate
    deadline_ns: float = math.inf  # absolute

    @property
    def has_deadline(self) -> bool:
        return self.deadline_ns != math.inf


class Lane(NamedTuple):
    """A workload's jobs, which run one at a time."""

    key: int
    workload: Traits
    head: Ticket  # the started job, else the next to start
    started: bool
    pausable: bool
    running_since_ns: int | None  # its last start or resumption; None unless it is running
    backlog_ns: int  # the device time that its jobs still need, early ones left out
    usage_ns: float  # the device time that it has had lately


class View(NamedTuple):
    now_ns: int
    lanes: Sequence[Lane]  # only those with jobs, so a decision's cost ignores idle workloads
    threads: int = 0  # that the partition can hold


class Plan(NamedTuple):
    """The daemon starts or resumes the head jobs of `run`, and pauses every other started job."""

    run: Sequence[Lane] = ()
    wake_ns: float = math.inf  # ask again by then, even if nothing happens


class Policy(Protocol):
    """One that takes waiting background lanes by rank, then by least usage for their weight, may
    say `by_share = True`. It is then shown only the first few, however many there are.
    """

    # True only if a critical job never waits for one of a later rank that could be paused.
    # Admission predicts latencies for such a policy, and for no other.
    keeps_ranks: bool

    def rank(self, workload: Traits) -> Rank:
        """Lower goes first."""

    def interrupts(self, workload: Traits, other: Traits) -> bool:
        """Whether `other` can ever be paused for `workload`. If none can, it runs ungated."""

    def wait_ns(self, view: View, workload: Traits) -> int:
        """Asked on arrival: the work that is sure to go before a new job."""

    def plan(self, view: View) -> Plan:
        """Asked when a head job changes, with at least one lane in the view."""
