"""A workload as the dispatcher sees it: its jobs, what they have used, and what runs them."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from schedd.admission.profile import Profile
from schedd.devices.partitions.layout import Partition, is_fenced
from schedd.policies.base import Lane
from schedd.protocol.messages import Failure
from schedd.protocol.status import Execution
from schedd.scheduler.executor import Executor
from schedd.scheduler.job import Job
from schedd.scheduler.period import Window
from schedd.scheduler.queue import JobQueue
from schedd.scheduler.sequences import StateSlots
from schedd.scheduler.terms import Terms, trial_terms
from schedd.tensors import Signature, Specs

_REMEMBERED_RUNS = 21
_USAGE_FADES_NS = 500e6
_ENDING_NS = 400_000
_BRIEF_NS = {True: 5e6, False: 0.5e6}  # by whether it is critical


class Workload:
    def __init__(self, name: str, partition: Partition) -> None:
        self.name = name
        self.partition = partition

        self.executor: Executor | None = None  # None while it cannot serve, for this reason:
        self.problem: str | None = "it is loading"
        self.closed: Failure | None = None  # the answer to new jobs while it drains
        self.signature = Signature()
        self.outputs: Specs = {}
        self.streams = False
        self.inner_state: Sequence[str] = ()
        self.batches: Sequence[int] = (1,)  # ascending
        self.byte_shares: Sequence[float] = (1,)  # of each variant, against the profiled one
        self.slowest: tuple[int, Specs] = 0, {}  # the variant to profile, and its inputs
        self.blocking_ms: float | None = None
        self.polls = False  # whether cores may spin for it
        self.execution: Execution | None = None
        self.profile: Profile | None = None
        self.worker_pid: int | None = None
        self.restarts = 0

        self.waiting = JobQueue()
        self.running: Job | None = None
        self.states = StateSlots()
        self._recent_ns: deque[int] = deque(maxlen=_REMEMBERED_RUNS)
        self.typical_ns = 0  # of a run: one job, one batch, or one part of a stream
        self.fastest_ns = 0

        self._accounted_ns = 0
        self._usage_ns, self._usage_as_of_ns = 0.0, 0
        self._spent_ns = 0
        self.bytes_moved = 0.0
        self.paused_ns = 0
        self.throttled_ns = 0
        self.parts = 0
        self.foreseen = 0  # jobs that found their way cleared
        self.no_shows = 0  # times that it was cleared and none came
        self.on_pause_latency: Callable[[float], None] = lambda seconds: None

        self.terms = trial_terms(name)
        self.adopt(self.terms)

    def adopt(self, terms: Terms) -> None:
        if terms.config != self.terms.config:
            self.waiting.reset_pace()
        self.terms = terms
        self.critical = terms.config.critical
        self.fenced = is_fenced(terms.config, self.partition)
        if hold_ms := terms.config.run_ms:
            self.typical_ns = self.fastest_ns = round(hold_ms * 1e6)

    def inherit(self, old: "Workload") -> None:
        """Takes the place of one that another worker ran."""
        self.states.inherit(old.states)

    @property
    def inputs(self) -> Specs:
        return self.signature.inputs

    @property
    def throttled(self) -> bool:
        """Work that has started and cannot be paused runs on, and pays afterwards."""
        for allowance in self.terms.allowances:
            if allowance.spent:
                return not self.running or self.running.pausable
        return False

    @property
    def draining_gbps(self) -> float:
        job = self.running
        busy = job and job.running_since_ns and job.unpaid_bytes and self.typical_ns
        return self.terms.job_bytes / self.typical_ns if busy else 0

    @property
    def blocking_ns(self) -> float:
        """How long it usually runs on after it is told to pause."""
        return self.blocking_ms * 1e6 if self.blocking_ms and self.terms.gated else self.typical_ns

    @property
    def brief(self) -> bool:
        """Only then is a quicker answer worth a spinning core."""
        return self.polls and not self.streams and self.typical_ns < _BRIEF_NS[self.critical]

    def ending(self) -> Window | None:
        """When its running job should end, if that is worth polling for."""
        since = self.running.running_since_ns if self.running and self.brief else None
        if since is None:
            return None
        return Window(
            since + self.typical_ns - _ENDING_NS, since + 2 * self.typical_ns + _ENDING_NS
        )

    @property
    def standing(self) -> float:
        """Orders workloads as their usage for their weight does, and stands still as that fades."""
        share = self._usage_ns / self.terms.traits.weight
        return math.log(share) + self._usage_as_of_ns / _USAGE_FADES_NS if share else -math.inf

    def can_finish(self, job: Job, now_ns: int) -> bool:
        return now_ns + self.fastest_ns <= job.ticket.deadline_ns or self.terms.config.runs_late

    def take_next(self, now_ns: int) -> Job:
        """Starts the head job, in the largest batch that the waiting jobs fill."""
        assert self.executor is not None
        self.account(now_ns)
        ready = self.waiting.first(self.batches[-1])
        if len(ready) > 1:
            fit = [job for job in ready if not job.trial and self.can_finish(job, now_ns)]
            fit = fit if fit[:1] == ready[:1] else ready[:1]
            ready = fit[: max(size for size in self.batches if size <= len(fit))]
        pausable = self.executor.can_pause and self.terms.gated
        for each in ready:
            self.waiting.remove(each, self.terms)
            each.started_ns = each.running_since_ns = now_ns
            each.pausable = pausable
        job = self.running = ready[0]
        job.riders = ready[1:]
        job.unpaid_bytes = self.terms.job_bytes * self.byte_shares[self.variant_of(job)]
        job.parts = 0 if self.streams and not job.trial else None
        return job

    def variant_of(self, job: Job) -> int:
        return self.batches.index(1 + len(job.riders)) if job.riders else job.request.variant

    def note_part(self, job: Job, now_ns: int) -> None:
        self.account(now_ns)
        self._pay(job, math.inf, now_ns)
        job.unpaid_bytes = self.terms.job_bytes
        run_ns = job.run_ns(now_ns)
        self.note_run(run_ns - job.progress_ns, was_paused=job.paused_ns(now_ns) > 0)
        job.progress_ns, job.parts = run_ns, (job.parts or 0) + 1
        self.parts += 1
        if job.parts == 1:
            job.first_part_ms = round((now_ns - job.ticket.arrived_ns) / 1e6, 3)

    def note_end(self, job: Job, now_ns: int, *, ok: bool) -> None:
        if job.parts is not None:  # each has been paid for
            return
        self._pay(job, math.inf, now_ns)
        if ok:
            run_ns = job.run_ns(now_ns)
            self.note_run(run_ns, was_paused=job.paused_ns(now_ns) > 0)
            if job.interrupted_another:
                self.on_pause_latency(max(0, run_ns - self.terms.solo_ns) / 1e9)

    def note_run(self, duration_ns: int, *, was_paused: bool) -> None:
        self._recent_ns.append(duration_ns)
        self.typical_ns = max(1, sorted(self._recent_ns)[(len(self._recent_ns) - 1) // 2])
        if not was_paused:  # work goes on for a while after a gate shuts, and that is not timed
            # Only ever lowered: an estimate that refused every job would never be measured again.
            self.fastest_ns = min(self.fastest_ns or duration_ns, duration_ns)

    def account(self, now_ns: int) -> None:
        """Books the time since this was last called, through which its jobs did not change."""
        elapsed_ns, self._accounted_ns = now_ns - self._accounted_ns, now_ns
        if not elapsed_ns:
            return
        job = self.running
        if job and job.running_since_ns is None:
            self.paused_ns += elapsed_ns
        elif job:
            self._usage_ns, self._usage_as_of_ns = self._usage(now_ns) + elapsed_ns, now_ns
        self._pay(job, elapsed_ns * self.draining_gbps, now_ns)
        if allowances := self.terms.allowances:
            before_ns, self._spent_ns = self._spent_ns, sum([each.spent_ns for each in allowances])
            if job.pausable if job else self.waiting.head:
                self.throttled_ns += min(elapsed_ns, max(0, self._spent_ns - before_ns))

    def lane(self, now_ns: int) -> Lane:
        job, head = self.running, self.running or self.waiting.head
        assert head is not None and self.executor is not None
        waiting = self.waiting.due(now_ns) if self.critical else len(self.waiting)
        left_ns = max(0, self.typical_ns - job.run_ns(now_ns)) if job else 0
        return Lane(
            id(self),
            self.terms.traits,
            head.ticket,
            job is not None,
            job.pausable if job else self.executor.can_pause and self.terms.gated,
            head.running_since_ns,
            waiting // self.batches[-1] * self.typical_ns + left_ns,
            self._usage(now_ns),
        )

    def _pay(self, job: Job | None, nbytes: float, now_ns: int) -> None:
        """Never more than the job still owes."""
        if job:
            nbytes = min(nbytes, job.unpaid_bytes)
            job.unpaid_bytes -= nbytes
            self.bytes_moved += nbytes
        for allowance in self.terms.allowances:
            allowance.spend(nbytes, now_ns)

    def _usage(self, now_ns: int) -> float:
        return self._usage_ns * math.exp((self._usage_as_of_ns - now_ns) / _USAGE_FADES_NS)
