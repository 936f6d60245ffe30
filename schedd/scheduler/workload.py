"""A workload: facts about its model, its reservation, and state that only the scheduler writes."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from schedd.admission.profile import Profile
from schedd.policies.base import Lane
from schedd.protocol.messages import Failure
from schedd.protocol.status import Execution
from schedd.scheduler.bandwidth import TokenBucket
from schedd.scheduler.executor import Executor
from schedd.scheduler.job import Job
from schedd.scheduler.queue import JobQueue
from schedd.scheduler.reservation import for_profiling
from schedd.scheduler.sequences import StateSlots
from schedd.signature import Signature
from schedd.tensors import Specs

_REMEMBERED_RUNS = 21
_USAGE_FADES_NS = 500e6
_BUSY_POLL_BELOW_NS = {True: 5e6, False: 0.5e6}  # by whether it is critical


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a worker found when it loaded the model. An external workload has the defaults."""

    signature: Signature = field(default_factory=Signature)
    outputs: Specs = field(default_factory=dict)
    streams: bool = False
    inner_state: Sequence[str] = ()
    batches: Sequence[int] = (1,)  # ascending
    byte_shares: Sequence[float] = ()  # of each variant, against the largest, if they differ
    slowest: int = 0  # the variant to profile
    quickest_ms: float = math.inf  # of its other shapes, which are not profiled
    longest_ms: float = 0  # of one run or part, at its worst
    new_size_ms: float = 0  # what the first run at a size adds
    can_pause: bool = False
    blocking_ms: float | None = None
    may_busy_poll: bool = False
    chains: bool = False  # whether its worker can go from one job to the next by itself
    not_armed: str | None = None  # why its worker never is
    execution: Execution | None = None
    profile: Profile | None = None  # without times
    worker_pid: int | None = None
    pids: tuple[int, ...] = ()  # of a program under `schedd exec`


@dataclass(slots=True)
class Counters:
    bytes_moved: float = 0
    paused_ns: int = 0
    throttled_ns: int = 0
    parts: int = 0
    predicted: int = 0  # jobs that found the background already preempted
    mispredicted: int = 0  # times that it was preempted and no job came
    armed: int = 0  # jobs that its worker started by itself
    overruns: int = 0  # of holds
    run_ns: int = 0  # the device time of a program under `schedd exec`
    steps: dict[str, tuple[int, int]] = field(default_factory=dict)  # a pipeline's runs and ns


class RunTimes:
    """Of one job, one batch, or one part of a stream."""

    def __init__(self, declared_ns: int = 0) -> None:
        self.typical_ns = self.fastest_ns = declared_ns
        self._recent_ns: deque[int] = deque(maxlen=_REMEMBERED_RUNS)

    def add(self, duration_ns: int, *, was_paused: bool) -> None:
        self._recent_ns.append(duration_ns)
        self.typical_ns = max(1, sorted(self._recent_ns)[(len(self._recent_ns) - 1) // 2])
        if not was_paused:  # work goes on for a while after a gate shuts, and that is not timed
            # Only ever lowered: an estimate that refused every job would never be measured again.
            self.fastest_ns = min(self.fastest_ns or duration_ns, duration_ns)


class Workload:
    def __init__(self, name: str, partition: str) -> None:
        self.name, self.partition = name, partition
        self.model = ModelInfo()
        self.reservation = for_profiling(name)
        self.critical = False
        self.buckets: tuple[TokenBucket, ...] = ()

        self.executor: Executor | None = None  # for the driver: the scheduler never calls it
        self.detached_because = "it is loading"
        self.draining_because: str | None = None
        self.inactive: Failure | None = None  # from when a switch begins, if it leaves the mode
        self.waiting = JobQueue()
        self.running: Job | None = None
        self.states = StateSlots()
        self.runs = RunTimes()
        self.counters = Counters()
        self._accounted_ns = self._empty_ns = self._usage_as_of_ns = 0
        self._usage_ns = 0.0

    @property
    def unready_because(self) -> str | None:
        """None while it takes jobs."""
        return self.draining_because or (None if self.executor else self.detached_because)

    @property
    def pausable(self) -> bool:
        return self.model.can_pause and self.reservation.preemptible

    @property
    def throttled(self) -> bool:
        """Work that has started and cannot be paused runs on, and pays afterwards."""
        for bucket in self.buckets:
            if bucket.empty:
                return not self.running or self.running.pausable
        return False

    @property
    def draining_gbps(self) -> float:
        job, typical_ns = self.running, self.runs.typical_ns
        busy = job and job.running_since_ns and job.bytes_remaining and typical_ns
        return self.reservation.job_bytes / typical_ns if busy else 0

    @property
    def blocking_ns(self) -> float:
        """How long it usually runs on after it is preempted."""
        ms = self.model.blocking_ms
        return ms * 1e6 if ms and self.reservation.preemptible else self.runs.typical_ns

    @property
    def busy_poll(self) -> bool:
        """Only for a short job is a quicker answer worth a spinning core."""
        may = self.model.may_busy_poll and not self.model.streams
        return may and self.runs.typical_ns < _BUSY_POLL_BELOW_NS[self.critical]

    @property
    def vruntime(self) -> float:
        """Orders workloads as their usage for their weight does, and stands still as that fades."""
        share = self._usage_ns / self.reservation.traits.weight
        return math.log(share) + self._usage_as_of_ns / _USAGE_FADES_NS if share else -math.inf

    def jobs(self) -> Iterator[Job]:
        yield from self.running.batch if self.running else ()
        yield from self.waiting

    @property
    def fastest_ns(self) -> float:
        """The least that a job may take."""
        return min(self.runs.fastest_ns, self.model.quickest_ms * 1e6)

    @property
    def backlog_per_job_ns(self) -> int:
        """A typical run includes blocking and waking, which only the first of a burst pays. No
        promised job may be refused on that guess, so critical work counts at its least.
        """
        return int(self.fastest_ns) if self.critical else self.runs.typical_ns

    def can_finish(self, job: Job, now_ns: int) -> bool:
        deadline_ns = job.ticket.deadline_ns
        in_time = deadline_ns == math.inf or now_ns + self.fastest_ns <= deadline_ns
        return in_time or self.reservation.runs_late or job.began_ns is not None

    def next_batch(self, now_ns: int) -> list[Job]:
        """The head job, in the largest batch that the waiting jobs fill."""
        sizes = self.model.batches
        if len(sizes) == 1 and self.waiting.head:
            return [self.waiting.head]
        ready = list(itertools.islice(self.waiting, sizes[-1]))
        fit = [job for job in ready if not job.is_profiling and self.can_finish(job, now_ns)]
        fit = [job for job in fit if job.request.options.seed is None]  # a batch draws as one
        fit = fit if fit[:1] == ready[:1] else ready[:1]
        return fit[: max(size for size in sizes if size <= len(fit))]

    def lane(self, now_ns: int) -> Lane:
        job, head = self.running, self.running or self.waiting.head
        assert head is not None
        each_ns = self.backlog_per_job_ns
        waiting = self.waiting.due(now_ns) if self.critical else len(self.waiting)
        left_ns = max(0, each_ns - job.run_ns(now_ns)) if job else 0
        return Lane(
            id(self),
            self.reservation.traits,
            head.ticket,
            job is not None,
            job.pausable if job else self.pausable,
            head.running_since_ns,
            waiting // self.model.batches[-1] * each_ns + left_ns,
            self._usage(now_ns),
        )

    def account(self, now_ns: int) -> None:
        """Books the time since this was last called, through which its jobs did not change."""
        elapsed_ns, self._accounted_ns = now_ns - self._accounted_ns, now_ns
        if not elapsed_ns:
            return
        job = self.running
        if job and job.running_since_ns is None:
            self.counters.paused_ns += elapsed_ns
        elif job:
            self._usage_ns, self._usage_as_of_ns = self._usage(now_ns) + elapsed_ns, now_ns
        if self.buckets or job:
            self.pay(job, elapsed_ns * self.draining_gbps, now_ns)
        if self.buckets:
            before_ns, self._empty_ns = self._empty_ns, sum([b.empty_ns for b in self.buckets])
            if job.pausable if job else self.waiting.head:
                self.counters.throttled_ns += min(elapsed_ns, max(0, self._empty_ns - before_ns))

    def pay(self, job: Job | None, nbytes: float, now_ns: int) -> None:
        """Never more than the job still owes."""
        if job:
            nbytes = min(nbytes, job.bytes_remaining)
            job.bytes_remaining -= nbytes
            self.counters.bytes_moved += nbytes
        for bucket in self.buckets:
            bucket.spend(nbytes, now_ns)

    def _usage(self, now_ns: int) -> float:
        return self._usage_ns * math.exp((self._usage_as_of_ns - now_ns) / _USAGE_FADES_NS)
