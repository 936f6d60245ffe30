"""A workload as the daemon sees it: its jobs, how long they take, and what runs them."""

import statistics
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Protocol

from schedd.config import WorkloadConfig
from schedd.daemon.job import Job
from schedd.partitions.layout import Partition
from schedd.policies.base import Lane, Traits
from schedd.protocol.status import Execution
from schedd.protocol.topics import JobId
from schedd.tensors import Specs

_REMEMBERED_RUNS = 15


class Executor(Protocol):
    """Runs one job at a time, and tells the dispatcher when it has finished."""

    can_pause: bool

    def start(self, job: Job) -> None: ...

    def set_paused(self, paused: bool) -> None: ...


class Workload:
    def __init__(self, name: str, config: WorkloadConfig, partition: Partition) -> None:
        self.name = name
        self.config = config
        self.partition = partition
        deadline_ns = round(config.deadline_ms * 1e6) if config.deadline_ms else None
        self.traits = Traits(name, config.critical, deadline_ns)

        self.executor: Executor | None = None  # None while it cannot serve, for this reason:
        self.problem: str | None = "it is loading"
        self.inputs: Specs = {}
        self.outputs: Specs = {}
        self.execution: Execution | None = None
        self.worker_pid: int | None = None

        self.waiting: OrderedDict[JobId, Job] = OrderedDict()
        self.running: Job | None = None
        self._recent_ns: deque[int] = deque(maxlen=_REMEMBERED_RUNS)
        self.typical_ns = 0
        self.fastest_ns = 0

    @property
    def fenced(self) -> bool:
        """Green contexts bind only schedd's own process. An outside program takes the whole GPU."""
        return not (self.config.kind == "external" and self.partition.kind == "green")

    def serve_with(self, executor: Executor, run_ns: Iterable[int]) -> None:
        self.executor, self.problem = executor, None
        self._recent_ns.clear()
        self.fastest_ns = 0
        for duration in run_ns:
            self.note_run(duration)

    def note_run(self, duration_ns: int) -> None:
        self._recent_ns.append(duration_ns)
        self.typical_ns = statistics.median_low(self._recent_ns)
        # Only ever lowered: an estimate that refused every job would never be measured again.
        self.fastest_ns = min(self.fastest_ns or duration_ns, duration_ns)

    @property
    def head(self) -> Job | None:
        return self.running or next(iter(self.waiting.values()), None)

    def lane(self, now_ns: int) -> Lane:
        head = self.head
        assert head is not None
        started = self.running is not None
        jobs = len(self.waiting) + started
        return Lane(self.traits, head.ticket, started, jobs, head.run_ns(now_ns), self.typical_ns)
