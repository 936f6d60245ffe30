"""Carries out the policies' decisions. Every change in a job's life happens here:

    arrives -> refused
            -> waiting -> running <-> paused -> ok | failed

A waiting, running or paused job is answered `expired` at its deadline, unless its workload runs
late jobs. Started work cannot be taken back, so it still runs to its end, and its result is
dropped. A stream is the exception: it stops after its next part.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from schedd.admission.supply import Supply
from schedd.config import Config
from schedd.protocol.messages import Failure, Reason, Success
from schedd.protocol.topics import JobId
from schedd.scheduler.choice import Rule, choose
from schedd.scheduler.clock import Alarm, Clock
from schedd.scheduler.entry import enqueue
from schedd.scheduler.foresight import READY_NS, Expected, Foresight
from schedd.scheduler.hush import Hush
from schedd.scheduler.job import Job, Outcome
from schedd.scheduler.journal import new_journal
from schedd.scheduler.loading import Loading, SetPaused
from schedd.scheduler.roster import Roster
from schedd.scheduler.throttle import Throttle
from schedd.scheduler.workload import Workload
from schedd.tensors import Arrays

_CANCELLED = Failure("refused", Reason.CANCELLED, "its client cancelled it")
_SUPERSEDED = Failure("refused", Reason.SUPERSEDED, "its source sent a newer job")


class Dispatcher:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.journal = new_journal()
        self.hush = Hush(clock)
        self.rehearse: Callable[[], object] = lambda: None  # called shortly before a periodic job
        self._rules: dict[str, Rule] = {}
        self._roster = Roster()
        self._foresight = Foresight(clock, self._get_ready, self._clear_way, self._reopen)
        self._standing_by: list[Workload] = []
        self._loading = Loading()
        self._throttle = Throttle()
        self._wake: Alarm | None = None
        self._wake_ns = math.inf

    def configure(self, config: Config, supply: Supply) -> None:
        # A partition that has gone keeps its rule, for the jobs that are still draining from it.
        self._rules |= {
            name: Rule(config.policy_of(name), capacity.threads)
            for name, capacity in supply.capacities.items()
        }
        for workload in list(self._roster):
            self._roster.remove(workload)
            self._file(workload)
        self._replan()

    def sight(self, workload: Workload) -> None:
        """A job for it is being read. This lasts until `submit` or `lose_sight`, or a few ms."""
        if workload.executor and self._outranks_background(workload):
            for other in self._roster.watched:  # at once; the plan that follows agrees
                job, beside = other.running, other.partition.name == workload.partition.name
                if job and job.pausable and beside and not other.critical and other.executor:
                    other.executor.set_paused(True)
            self._foresight.sight(workload)

    def lose_sight(self, workload: Workload) -> None:
        """What was sighted did not become a job."""
        if self._foresight.lose_sight(workload):
            self._reopen(workload)

    def submit(self, workload: Workload, job: Job) -> None:
        now = self.clock.now_ns()
        self.journal.append((job.ticket.arrived_ns, "arrive", workload.name, job.id))
        workload.account(now)
        rule, watched = self._rules[workload.partition.name], self._roster.watched
        entered = enqueue(workload, job, rule, watched, now)
        if isinstance(entered, Failure):
            self.answer(job, entered)
            self.lose_sight(workload)
            return
        if entered:
            self.answer(entered, _SUPERSEDED)
        if not watched and self._foresight.expects(workload):
            self._start(workload, now, interrupted=False)  # the plan below agrees, but later
        self._file(workload)
        foreseeable = self._outranks_background(workload) and not job.trial
        if foreseeable:
            self._foresight.arrived(workload, job.id.client)
        is_next = workload.waiting.head is job
        if workload.running and workload.executor and is_next:
            workload.executor.look_ahead(job)
        if workload.critical or (is_next and not workload.running):  # else it changes no choice
            self._replan()
        if job.ticket.has_deadline:
            deadline_ns = int(job.ticket.deadline_ns)
            self.journal.append((deadline_ns, "due", workload.name, job.id))
            if job.respond and not workload.terms.config.runs_late:
                job.expiry = self.clock.alarm(deadline_ns + 1, lambda: self._expire(workload, job))
        if foreseeable:
            self._foresight.learn(workload, job.id.client, job.ticket.arrived_ns)

    def part(self, workload: Workload, payload: bytes) -> None:
        """The running stream has made one."""
        now, job = self.clock.now_ns(), workload.running
        assert job is not None
        workload.note_part(job, now)
        self.journal.append((now, "part", workload.name, job.id))
        if job.respond and job.on_part:
            job.on_part(payload)
        self._replan()

    def finish(self, workload: Workload, *results: Arrays | Failure) -> None:
        """The running job and its riders have ended. A hold was answered when it began."""
        now, job = self.clock.now_ns(), workload.running
        assert job is not None and workload.executor is not None
        workload.account(now)
        workload.running = None
        for each, result in zip((job, *job.riders), results, strict=False):
            self.answer(each, self._outcome(workload, each, result, now))
        for each in (job, *job.riders):
            self.journal.append((now, "end", workload.name, each.id))
        if job.paused:  # it was past its last gate
            workload.executor.set_paused(False)
        workload.note_end(job, now, ok=bool(results) and not isinstance(results[0], Failure))
        self._throttle.note(workload)
        self._file(workload)
        self._replan()

    def answer(self, job: Job, outcome: Outcome) -> None:
        if job.answer(outcome):
            now = self.clock.now_ns()
            if isinstance(outcome, Failure):
                self.journal.append((now, outcome.status, job.id.workload, job.id))
            else:
                late = outcome.timing.late
                self.journal.append((now, "late" if late else "ok", job.id.workload, job.id))

    def cancel(self, workload: Workload, job_id: JobId, failure: Failure = _CANCELLED) -> None:
        """Answers a waiting job, or a running stream or step, at once. Any other is left to end."""
        running = workload.running
        if job := workload.waiting.get(job_id):
            workload.waiting.remove(job, workload.terms)
            self.answer(job, failure)
            self._file(workload)
            self._replan()
        elif running and running.id == job_id and (workload.streams or running.state):
            if workload.streams and workload.executor:
                workload.executor.cancel()
            self.answer(running, failure)

    def suspend(self, workload: Workload, failure: Failure) -> None:
        """Answers all the workload's jobs, and refuses new ones until it has an executor again."""
        now = self.clock.now_ns()
        workload.account(now)
        if workload.executor:
            workload.executor.set_paused(False)
        workload.executor, workload.problem = None, failure.detail
        workload.states.lose_all(failure.detail)
        jobs = [workload.running, *workload.running.riders] if workload.running else []
        self.journal.extend((now, "end", workload.name, job.id) for job in jobs)
        workload.running = None
        for job in list(workload.waiting):
            workload.waiting.remove(job, workload.terms)
            jobs.append(job)
        self._roster.remove(workload)
        self._foresight.forget(workload)
        for job in jobs:
            self.answer(job, failure)
        self._replan()

    @contextlib.contextmanager
    def loading(self, partition: str, set_paused: SetPaused) -> Iterator[None]:
        """Inside, a worker that is loading there is paused for critical work."""
        self._loading.add(partition, set_paused)
        try:
            self._replan()
            yield
        finally:
            self._loading.remove(set_paused)

    def _outcome(
        self, workload: Workload, job: Job, result: Arrays | Failure, now_ns: int
    ) -> Outcome:
        if isinstance(result, Failure):
            return result
        late = now_ns > job.ticket.deadline_ns
        if late and not workload.terms.config.runs_late:
            return job.expired(now_ns)
        state = job.state if job.respond else None  # a cancelled step is not committed
        if state and (loss := state.prepare(reset=job.request.options.reset)):
            return loss
        return Success(result, job.timing(now_ns, late=late), state.settle if state else None)

    def _expire(self, workload: Workload, job: Job) -> None:
        failure = job.expired(self.clock.now_ns())
        self.cancel(workload, job.id, failure)
        self.answer(job, failure)

    def _outranks_background(self, workload: Workload) -> bool:
        return workload.critical and self._rules[workload.partition.name].policy.keeps_ranks

    def _get_ready(self, expected: Expected, clear_ns: float) -> None:
        in_time = self.clock.now_ns() < clear_ns - READY_NS / 2
        self.hush.keep_free_for(clear_ns)
        self._stand_by(expected)
        if in_time and not any(workload.critical for workload in self._roster.watched):
            self.rehearse()

    def _clear_way(self, expected: Expected) -> None:
        self.journal.append((self.clock.now_ns(), "clear", expected.workload.name, None))
        self._replan()
        self._stand_by(expected)

    def _stand_by(self, expected: Expected) -> None:
        workload, spin_at_ns, until_ns = expected
        if workload.executor and not workload.running:
            # A spinning context would take the device from one that has real work.
            in_use = any(w.running and not w.running.paused for w in self._roster.watched)
            workload.executor.stand_by(None if in_use else spin_at_ns, until_ns)
            self._standing_by.append(workload)

    def _reopen(self, workload: Workload) -> None:
        self.journal.append((self.clock.now_ns(), "reopen", workload.name, None))
        self._stand_down()
        self._replan()

    def _stand_down(self, but: Workload | None = None) -> None:
        while self._standing_by:
            if (workload := self._standing_by.pop()) is not but and workload.executor:
                workload.executor.stand_down()

    def _file(self, workload: Workload) -> None:
        self._roster.file(workload, self._rules[workload.partition.name].policy)

    def _replan(self) -> None:
        now, watched = self.clock.now_ns(), self._roster.watched
        for workload in watched:
            workload.account(now)
            self._throttle.note(workload)
        self._throttle.refill(now)

        expected = self._foresight.expected.values()
        cleared = self._partitions_of([each.workload for each in expected]) if expected else ()
        chosen, wake_ns = choose(self._roster, self._rules, cleared, now)
        while self._drop_hopeless(chosen, now):
            chosen, wake_ns = choose(self._roster, self._rules, cleared, now)

        interrupted = False
        for workload in [w for w in watched if w not in chosen]:  # gates shut before any start
            if (job := workload.running) and job.pausable and not job.paused:
                self._set_paused(workload, True, now)
                interrupted = True
        if self._loading:
            self._loading.pause_on(
                {*cleared, *self._partitions_of([w for w in chosen if w.critical])}
            )
        for workload in chosen:
            if not workload.running:
                self._start(workload, now, interrupted)
            elif workload.running.paused:
                self._set_paused(workload, False, now)
            if not workload.critical:
                self._foresight.note_background(workload, now)

        self._set_alarm(min(wake_ns, now + self._throttle.changes_in_ns(watched)))
        self.hush.follow(expected, chosen)

    def _partitions_of(self, workloads: list[Workload]) -> set[str]:
        if all(workload.fenced for workload in workloads):
            return {workload.partition.name for workload in workloads}
        return set(self._rules)

    def _drop_hopeless(self, chosen: list[Workload], now_ns: int) -> bool:
        """A job that can no longer be on time is not started. Its alarm answers it."""
        for workload in chosen:
            head = workload.waiting.head
            if head and not workload.running and not workload.can_finish(head, now_ns):
                workload.waiting.remove(head, workload.terms)
                self._file(workload)
                return True
        return False

    def _start(self, workload: Workload, now_ns: int, interrupted: bool) -> None:
        executor = workload.executor
        assert executor is not None
        self._stand_down(but=workload)
        job = workload.take_next(now_ns)
        executor.start(job)
        behind = interrupted or workload.partition.name in self._roster.lines
        job.interrupted_another = behind and workload.critical
        self._file(workload)
        self.journal.extend((now_ns, "start", workload.name, j.id) for j in (job, *job.riders))
        if workload.waiting.head:
            executor.look_ahead(workload.waiting.head)

    def _set_paused(self, workload: Workload, paused: bool, now_ns: int) -> None:
        job, executor = workload.running, workload.executor
        assert job is not None and executor is not None
        executor.set_paused(paused)
        workload.account(now_ns)
        for each in (job, *job.riders):
            each.set_paused(paused, now_ns)
            self.journal.append((now_ns, "pause" if paused else "resume", workload.name, each.id))
        self._file(workload)

    def _set_alarm(self, at_ns: float) -> None:
        """An alarm that is too early does no harm, and is cheaper than setting one each time."""
        if at_ns < self._wake_ns:
            if self._wake:
                self._wake.cancel()
            self._wake_ns, self._wake = at_ns, self.clock.alarm(at_ns, self._on_alarm)

    def _on_alarm(self) -> None:
        self._wake_ns, self._wake = math.inf, None
        self._replan()
