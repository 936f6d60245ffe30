"""The scheduler: a state machine that takes an event and returns the actions that follow from it.

It reads no clock, does no I/O and calls nothing but the policies. It alone changes jobs and
workloads, and a job starts only when its partition's policy has picked it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from schedd.protocol.hold_encoding import Grant
from schedd.protocol.journal import PIPELINE_STEP
from schedd.protocol.messages import Failure, Reason, Success
from schedd.scheduler import events as e
from schedd.scheduler.admit import enqueue
from schedd.scheduler.arming import Arming
from schedd.scheduler.bandwidth import Regulator, TokenBucket
from schedd.scheduler.chaining import Chaining
from schedd.scheduler.changeover import Changeover, may_leave
from schedd.scheduler.executor import Launch
from schedd.scheduler.job import DeviceMove, Job, Outcome
from schedd.scheduler.journal import Journal
from schedd.scheduler.predictor import Predicted, Predictor, Source
from schedd.scheduler.prewakes import Prewakes
from schedd.scheduler.reservation import Reservation
from schedd.scheduler.run_queue import PartitionPolicy, RunQueue
from schedd.scheduler.unscheduled import UnscheduledWork
from schedd.scheduler.workload import RunTimes, Workload
from schedd.tensors import Arrays

_CANCELLED = Failure("refused", Reason.CANCELLED, "its client cancelled it")
_SUPERSEDED = Failure("refused", Reason.SUPERSEDED, "its source sent a newer job")
_WARMING_NS = 300_000
_REPLAN = e.Post(e.Replan())


class Scheduler:
    def __init__(self, journal_entries: int) -> None:
        self.journal: Journal = deque(maxlen=journal_entries)
        self._queue = RunQueue()
        self._reserved: list[Workload] = []
        self._predictor = Predictor()
        self._arming, self._chaining = Arming(), Chaining()
        self._regulator = Regulator()
        self._buckets: dict[object, TokenBucket] = {}  # by their limits' owners
        self._changeover: Changeover | None = None
        self._unscheduled, self._prewakes = UnscheduledWork(), Prewakes()
        self._polling = e.BusyPoll(0, 0, 0)
        self._wake_ns = math.inf
        self._now, self._actions = 0, list[e.Action]()
        self._handlers: dict[type[e.Event], Callable[[Any], None]] = {
            e.Configured: self._on_configured,
            e.Switched: self._on_switched,
            e.Unscheduled: self._on_unscheduled,
            e.Attached: self._on_attached,
            e.Draining: self._on_draining,
            e.Detached: self._on_detached,
            e.HeaderSeen: self._on_header_seen,
            e.HeaderDropped: lambda event: self._drop_header(event.workload),
            e.Arrived: self._on_arrived,
            e.Queued: self._on_queued,
            e.Launched: self._on_launched,
            e.Idled: self._on_idled,
            e.PartMade: self._on_part_made,
            e.Finished: self._on_finished,
            e.Answered: lambda event: self._end(event.workload, event.run_ns, event.chained),
            e.Claimed: self._on_claimed,
            e.StepSettled: self._on_step_settled,
            e.Cancelled: self._on_cancelled,
            e.Expired: self._on_expired,
            e.Overran: self._on_overran,
            e.Disconnected: lambda event: event.workload.states.disconnect(event.connection),
            e.Replan: lambda _: self._replan(),
            Predicted: self._on_predicted,
        }

    def step(self, event: e.Event, now_ns: int) -> list[e.Action]:
        self._now, self._actions = now_ns, []
        self._handlers[type(event)](event)
        return self._actions

    def serves_critical(self) -> bool:
        return any(w.reservation.config.critical and w.executor for w in self._reserved)

    # Workloads come and go.

    def _on_configured(self, event: e.Configured) -> None:
        self._actions += self._arming.disarm()
        # A partition that has gone keeps its policy, for the jobs that are still draining from it.
        self._set_policies(event, event.supply.capacities)
        if event.reservations:
            self._reserved, self._buckets = list(event.reservations), {}
        for workload, reservation in event.reservations.items():
            if reservation.config != workload.reservation.config:
                workload.waiting.reset_pace()
            self._deactivate(workload, reservation.inactive)
            self._reserve(workload, reservation)
            if hold_ms := reservation.config.run_ms:
                workload.runs = RunTimes(round(hold_ms * 1e6))
        for workload, old in event.replaced.items():
            workload.states.inherit(old.states)
        self._queue.reorder()
        self._replan()

    def _set_policies(self, event: e.Configured | e.Switched, partitions: Iterable[str]) -> None:
        for name in partitions:
            threads = event.supply.capacities[name].threads
            self._queue.policies[name] = PartitionPolicy(event.config.policy_of(name), threads)

    def _reserve(self, workload: Workload, reservation: Reservation) -> None:
        workload.reservation, workload.critical = reservation, reservation.traits.critical
        workload.inactive = reservation.inactive
        for limit in reservation.limits:
            bucket = self._buckets.setdefault(limit.owner, TokenBucket(limit.gbps))
            bucket.set_rate(limit.gbps, self._now)
        workload.buckets = tuple(self._buckets[limit.owner] for limit in reservation.limits)

    def _on_unscheduled(self, event: e.Unscheduled) -> None:
        if event.partition is not None:
            self._unscheduled.partitions[event.executor] = event.partition
            self._replan()
        else:
            self._actions += self._unscheduled.remove(event.executor)

    def _on_attached(self, event: e.Attached) -> None:
        event.workload.model, event.workload.executor = event.model, event.executor

    def _on_draining(self, event: e.Draining) -> None:
        event.workload.draining_because = event.reason
        self._rearm(event.workload)

    def _on_detached(self, event: e.Detached) -> None:
        workload, failure = event.workload, event.failure
        workload.account(self._now)
        if workload.executor:
            self._actions += e.SetPaused(workload.executor, False), e.CancelTimer(workload)
        workload.executor, workload.detached_because = None, failure.detail
        workload.states.lose_all(failure.detail)
        for job in list(workload.jobs()):
            self._answer(workload, job, failure)
            if job.started_ns is None:
                workload.waiting.remove(job, workload.reservation)
            else:
                self._move(workload, job, "end")
                job.batch = ()  # which holds the job itself
        workload.running = None
        self._queue.remove(workload)
        self._arming.forget(workload)
        self._chaining.ended(workload)
        self._actions += self._predictor.forget(workload)
        self._replan()

    # A switch of mode.

    def _on_switched(self, event: e.Switched) -> None:
        assert self._changeover is None
        self._actions += self._arming.disarm()
        self._changeover = changeover = Changeover(event, self._queue.policies, self._now)
        self._actions.append(e.SetTimer(Changeover, changeover.give_up_ns, _REPLAN.event))
        for workload, reservation in event.reservations.items():
            if reservation.inactive and not workload.inactive:
                self._deactivate(workload, reservation.inactive)
                # Background work that the switch waits for goes first, or it could be starved.
                if may_leave(workload, reservation) or not workload.critical:
                    self._switch(workload, reservation)
        self._queue.reorder()
        self._replan()

    def _deactivate(self, workload: Workload, refusal: Failure | None) -> None:
        """A job that has started goes on, unless it is a stream, which has no end of its own."""
        if refusal is None:
            return
        workload.inactive = refusal
        for job in list(workload.jobs()):
            if not job.is_profiling and (job.started_ns is None or workload.model.streams):
                self._withdraw(workload, job, refusal)
        self._stop_predicting(workload)

    def _stop_predicting(self, workload: Workload) -> None:
        self._actions += self._predictor.forget(workload)
        self._actions += self._prewakes.cancel(workload.executor)

    def _switch(self, workload: Workload, new: Reservation) -> None:
        """Its states stay. So do its sources' pace and predictions, unless its rate changes."""
        old = workload.reservation
        workload.account(self._now)
        if (new.period_ns, new.lead_ns) != (old.period_ns, old.lead_ns) or workload.inactive:
            workload.waiting.restart_pace(new, self._now)
        if new.period_ns != old.period_ns:
            self._stop_predicting(workload)
        self._reserve(workload, new)

    def _continue_switch(self, changeover: Changeover) -> None:
        if ready := changeover.take_ready(self._now):
            self._set_policies(changeover.switch, ready)
            for workload, reservation in changeover.switch.reservations.items():
                if workload.partition in ready:
                    self._switch(workload, reservation)
            self._queue.reorder()
        if not changeover.pending:
            self._changeover = None
            self._actions += e.CancelTimer(Changeover), e.EndSwitch(changeover.switch)

    # A job's life.

    def _on_arrived(self, event: e.Arrived) -> None:
        workload, job = event.workload, event.job
        self.journal.append((job.ticket.arrived_ns, "arrive", workload.name, *job.id))
        workload.account(self._now)
        entered = enqueue(workload, job, self._queue, self._now)
        if isinstance(entered, Failure):
            self._answer(workload, job, entered)
            self._drop_header(workload)
            self._rearm(workload)  # it may have cost another client its state
            return
        job.move("queue", self._now)
        self._arming.note(workload, job)
        workload.counters.armed += job.began_ns is not None
        if entered:
            self._answer(workload, entered, _SUPERSEDED)
        if is_next := workload.waiting.head is job:
            self._queue.requeue(workload)
        if is_next and workload.running:
            self._prefetch(workload)
        if workload.critical:
            if not workload.running:  # else it cannot start, and `Queued` is soon enough
                self._dispatch()
            if job.started_ns is None:
                job.began_ns = None  # it has been held back since
            self._actions.append(e.Post(e.Queued(workload, job)))
            return
        if is_next and not workload.running:  # else no head job has changed
            self._replan()
        elif is_next:
            self._delegate()
        self._watch_deadline(workload, job)

    def _on_queued(self, event: e.Queued) -> None:
        workload, job = event.workload, event.job
        if self._outranks_background(workload) and not job.is_profiling:
            self._actions += self._predictor.on_job(workload, job)
        self._replan()
        self._watch_deadline(workload, job)

    def _watch_deadline(self, workload: Workload, job: Job) -> None:
        if job.ticket.has_deadline:
            self.journal.append((int(job.ticket.deadline_ns), "due", workload.name, *job.id))
            if job.is_open and not workload.reservation.runs_late:
                self._actions.append(_expiry(workload, job))

    def _start(self, workload: Workload, *, preempting: bool, chained: Job | None = None) -> None:
        executor, now, model = workload.executor, self._now, workload.model
        assert executor is not None
        self._actions += self._prewakes.cancel_all(but=executor)
        self._arming.started(workload)
        workload.account(now)
        batch = [chained] if chained else workload.next_batch(now)
        for each in batch:
            if workload.waiting.get(each.id) is each:
                workload.waiting.remove(each, workload.reservation)
            self._move(workload, each, "start", each.began_ns)
        job = workload.running = batch[0]
        job.batch, job.pausable = batch, workload.pausable
        job.variant = model.batches.index(len(batch)) if len(batch) > 1 else job.request.variant
        share = model.byte_shares[job.variant] if model.byte_shares else 1
        job.bytes_remaining = workload.reservation.job_bytes * share
        job.parts = 0 if model.streams and not job.is_profiling else None
        if workload.critical:
            job.preempted_another = preempting or workload.partition in self._queue.background
        else:
            self._queue.requeue(workload)
        if hold_ms := workload.reservation.config.run_ms:  # admission charged it that and no more
            self._delegate()  # or a job could ring in between the grant and the disarming
            self._answer(workload, job, Grant(hold_ms, job.timing(now)))
            cut_off = e.SetTimer(workload, now + hold_ms * 1e6, e.Overran(workload), "exact")
            self._actions.append(cut_off)
        elif workload.reservation.config.kind == "external":
            job.move("answer", now)  # nobody waits for one
            self._launch(workload, job)
        elif chained:
            self._prefetch(workload)
        elif not (job.state and job.state.pending):  # else it waits to see which state to read
            self._launch(workload, job)

    def _launch(self, workload: Workload, job: Job) -> None:
        executor, state = workload.executor, job.state
        assert executor is not None
        read = state.place if state and state.steps and not job.request.options.reset else None
        write = state.spare if state else None
        launch = Launch(job.batch, job.variant, workload.busy_poll, read, write)
        self._actions.append(e.Start(executor, launch))
        self._prefetch(workload)

    def _prefetch(self, workload: Workload) -> None:
        if workload.waiting.head and workload.executor:
            self._actions.append(e.Prefetch(workload.executor, workload.waiting.head))

    def _go_on_to(self, workload: Workload, chained: e.Chained, *, paused: bool) -> None:
        job = chained.job
        if was_withdrawn := job.phase != "waiting":  # just then, so another must stand for the run
            job = Job(job.id._replace(job="withdrawn"), job.ticket, job.request, job.respond)
            job.move("queue", self._now)
        job.began_ns = max(chained.began_ns, job.ticket.arrived_ns)
        self._start(workload, preempting=False, chained=job)
        if was_withdrawn:
            job.move("answer", self._now)
        if paused:
            self._move(workload, job, "pause")

    def _set_paused(self, workload: Workload, paused: bool) -> None:
        assert workload.running is not None and workload.executor is not None
        self._actions.append(e.SetPaused(workload.executor, paused))
        workload.account(self._now)
        for job in workload.running.batch:
            self._move(workload, job, "pause" if paused else "resume")
        self._queue.requeue(workload)

    def _on_launched(self, event: e.Launched) -> None:
        event.workload.counters.run_ns += event.work_ns
        for partition in self._queue.partitions_of([event.workload]):
            self._predictor.note_background(event.workload, partition, self._now)

    def _on_idled(self, event: e.Idled) -> None:
        workload = event.workload
        if workload.running:
            self._end(workload)
        elif job := workload.waiting.head:
            workload.waiting.remove(job, workload.reservation)
            job.move("answer", self._now)
            self.journal.append((self._now, "end", workload.name, *job.id))
            self._queue.requeue(workload)

    def _on_part_made(self, event: e.PartMade) -> None:
        workload, job, now = event.workload, event.workload.running, self._now
        assert job is not None
        workload.account(now)
        workload.pay(job, math.inf, now)
        run_ns = job.run_ns(now)
        workload.runs.add(run_ns - job.progress_ns, was_paused=job.paused_ns(now) > 0)
        workload.counters.parts += 1
        job.bytes_remaining = workload.reservation.job_bytes
        job.progress_ns, job.parts = run_ns, (job.parts or 0) + 1
        if job.parts == 1:
            job.first_part_ms = round((now - job.ticket.arrived_ns) / 1e6, 3)
        self.journal.append((now, "part", workload.name, *job.id))
        if job.is_open:
            self._actions.append(e.SendPart(job, event.payload))
        self._actions.append(_REPLAN)

    def _on_finished(self, event: e.Finished) -> None:
        workload, job, now = event.workload, event.workload.running, self._now
        assert job is not None
        if event.steps_ns and not job.is_profiling:
            self._note_steps(workload, job, event.steps_ns)
        for each, result in zip(job.batch, event.results, strict=True):
            if each.is_open:
                self._answer(workload, each, self._outcome(workload, each, result))
        timed = job.parts is None and not isinstance(event.results[0], Failure)
        run_ns = job.run_ns(now) if timed else None
        self._actions.append(e.Post(e.Answered(workload, run_ns, event.chained)))

    def _note_steps(self, workload: Workload, job: Job, steps_ns: Mapping[str, int]) -> None:
        """The device tells only how long each took, so they are laid back from now."""
        at_ns, totals = self._now - sum(steps_ns.values()), workload.counters.steps
        for name, ns in steps_ns.items():
            self.journal.append((at_ns, PIPELINE_STEP + name, workload.name, *job.id))
            runs, total_ns = totals.get(name, (0, 0))
            at_ns, totals[name] = at_ns + ns, (runs + 1, total_ns + ns)
        self.journal.append((at_ns, PIPELINE_STEP, workload.name, *job.id))

    def _end(
        self, workload: Workload, run_ns: int | None = None, chained: e.Chained | None = None
    ) -> None:
        job, now = workload.running, self._now
        assert job is not None and workload.executor is not None
        workload.account(now)
        self._chaining.ended(workload)
        if (paused := job.paused) and not chained:  # it was past its last gate
            self._actions.append(e.SetPaused(workload.executor, False))
        for each in job.batch:
            self._move(workload, each, "end", chained.began_ns if chained else None)
        workload.running, job.batch = None, ()
        if job.parts is None:  # a stream has paid for each of its parts
            workload.pay(job, math.inf, now)
        if run_ns is not None:
            workload.runs.add(run_ns, was_paused=job.paused_ns(now) > 0)
        if chained:
            self._go_on_to(workload, chained, paused=paused)
        if workload.critical:
            self._predictor.expect_overdue(workload, now)
        self._regulator.follow(workload.buckets)
        self._queue.requeue(workload)
        self._replan()
        if run_ns is not None and job.preempted_another:
            lost_s = max(0, run_ns - workload.reservation.solo_ns) / 1e9
            self._actions.append(e.RecordPreemption(workload, lost_s))

    def _outcome(self, workload: Workload, job: Job, result: Arrays | Failure) -> Outcome:
        if isinstance(result, Failure):
            return result
        late = self._now > job.ticket.deadline_ns
        if late and not workload.reservation.runs_late:
            return workload.inactive or job.expired(self._now)
        if job.state and (loss := job.state.prepare(reset=job.request.options.reset)):
            return loss
        return Success(result, job.timing(self._now, late=late))

    def _on_claimed(self, event: e.Claimed) -> None:
        self.journal.append((self._now, "ok", event.workload.name, *event.job))
        state = event.permit.state
        if state and state.steps == event.permit.steps and not state.pending:
            state.pending = state.steps + 1
            state.settle(sent=True)
            self._rearm(event.workload)

    def _on_step_settled(self, event: e.StepSettled) -> None:
        state, running = event.job.state, event.workload.running
        assert state is not None
        state.settle(event.sent)
        if running and running is not event.job and running.state is state:
            self._launch(event.workload, running)
        elif not running:
            self._rearm(event.workload)

    def _on_cancelled(self, event: e.Cancelled) -> None:
        workload, running = event.workload, event.workload.running
        if job := workload.waiting.get(event.job):
            self._withdraw(workload, job, _CANCELLED)
        elif running and running.id == event.job:
            if workload.reservation.config.kind == "external":
                self._actions.append(e.CancelTimer(workload))
                self._end(workload)
            elif workload.model.streams or running.state:
                self._withdraw(workload, running, _CANCELLED)

    def _on_expired(self, event: e.Expired) -> None:
        workload, job = event.workload, event.job
        self._withdraw(workload, job, workload.inactive or job.expired(self._now))

    def _on_overran(self, event: e.Overran) -> None:
        event.workload.counters.overruns += 1
        self._end(event.workload)

    def _withdraw(self, workload: Workload, job: Job, failure: Failure) -> None:
        if job.phase == "waiting":
            workload.waiting.remove(job, workload.reservation)
            self._queue.requeue(workload)
            self._actions.append(_REPLAN)
        elif job is workload.running and workload.model.streams and workload.executor:
            self._actions.append(e.StopStream(workload.executor))
        self._answer(workload, job, failure)

    def _answer(self, workload: Workload, job: Job, outcome: Outcome) -> None:
        """Does nothing for a job that has had its answer."""
        if not job.is_open:
            return
        job.move("answer", self._now)
        self._actions.append(e.Reply(workload, job, outcome))
        if job.ticket.has_deadline:
            self._actions.append(e.CancelTimer(job))
        if isinstance(outcome, Failure):
            self.journal.append((self._now, outcome.status, workload.name, *job.id))
        else:
            late = outcome.timing.late
            self.journal.append((self._now, "late" if late else "ok", workload.name, *job.id))

    def _move(
        self, workload: Workload, job: Job, move: DeviceMove, at_ns: int | None = None
    ) -> None:
        job.move(move, at_ns or self._now)
        self.journal.append((at_ns or self._now, move, workload.name, *job.id))

    def _rearm(self, workload: Workload) -> None:
        self._actions += self._arming.disarm([workload])
        self._delegate()

    def _delegate(self) -> None:
        """Tells the workers which jobs they may start by themselves."""
        allowed = not self._changeover
        self._actions += self._arming.update(self._queue, allowed=allowed)
        self._actions += self._chaining.update(
            self._queue, self._predictor, self._now, allowed=allowed
        )

    # Preemption ahead of a critical job.

    def _outranks_background(self, workload: Workload) -> bool:
        return workload.critical and self._queue.policies[workload.partition].policy.keeps_ranks

    def _on_header_seen(self, event: e.HeaderSeen) -> None:
        workload = event.workload
        preempts = workload.executor and self._outranks_background(workload)
        if preempts and (source := self._predictor.on_header(workload, self._now)):
            self._preempt_for(source)

    def _drop_header(self, workload: Workload) -> None:
        if actions := self._predictor.drop_header(workload):
            self._actions += actions
            self._reopen(workload)

    def _on_predicted(self, event: Predicted) -> None:
        source = event.source
        if event.stage == "approach":
            preempt = Predicted(source, "preempt")
            self._actions.append(e.SetTimer(source, source.preempt_ns, preempt, "poll"))
            self._actions += self._prewakes.wake(source, None, self._queue.active)
            is_worth_it = not source.rings and self._now < source.preempt_ns - _WARMING_NS
            if is_worth_it and not any(workload.critical for workload in self._queue.active):
                self._actions.append(e.WarmCaches())
                if source.via_broker:
                    self._actions.append(e.WarmBroker())
        elif event.stage == "preempt":
            self._preempt_for(source)
        else:
            self._actions += self._predictor.on_miss(source, self._now)
            self._reopen(source.workload)

    def _preempt_for(self, source: Source) -> None:
        self.journal.append((self._now, "clear", source.workload.name))
        timer = self._predictor.expect(source)
        if not source.workload.running:  # else its last job still keeps the background off
            self._dispatch()  # alone, so that the gates shut before the rest is worked out
            self._actions.append(_REPLAN)
        self._actions += self._prewakes.wake(source, source.spin_ns, self._queue.active)
        self._actions += timer

    def _reopen(self, workload: Workload) -> None:
        self.journal.append((self._now, "reopen", workload.name))
        self._actions += self._prewakes.cancel_all()
        self._replan()

    # Carrying out the policies' plans.

    def _replan(self) -> None:
        if self._changeover:  # before a job starts that would end an idle instant
            self._continue_switch(self._changeover)
        chosen, wake_ns = self._dispatch()
        self._delegate()
        wake_ns = min(wake_ns, self._now + self._regulator.changes_in_ns(self._queue.active))
        if self._wake_ns <= self._now:
            self._wake_ns = math.inf
        if wake_ns < self._wake_ns:  # a timer that is too early does no harm, and costs less
            self._wake_ns = wake_ns
            self._actions.append(e.SetTimer(self, wake_ns, _REPLAN.event))
        if (polling := self._predictor.polling(chosen)) != self._polling:
            self._polling = polling
            self._actions.append(polling)

    def _dispatch(self) -> tuple[list[Workload], float]:
        queue, now = self._queue, self._now
        for workload in queue.active:
            workload.account(now)
            if workload.buckets:
                self._regulator.follow(workload.buckets)
        self._regulator.refill(now)

        reserved = queue.partitions_of(self._predictor.expected.values())
        chosen, wake_ns = queue.pick(reserved, now)
        while self._drop_hopeless(chosen):
            chosen, wake_ns = queue.pick(reserved, now)

        if self._unscheduled.partitions:
            chosen, actions = self._unscheduled.make_way(chosen, reserved, queue)
            self._actions += actions
        preempting = False
        for workload in list(queue.active):  # before any start
            if (
                (job := workload.running)
                and job.pausable
                and not (workload in chosen or job.paused)
            ):
                self._set_paused(workload, preempting := True)
        for workload in chosen:
            if not workload.running:
                self._start(workload, preempting=preempting)
            elif workload.running.paused:
                self._set_paused(workload, False)
            if not workload.critical:
                self._predictor.note_background(workload, workload.partition, now)
        return chosen, wake_ns

    def _drop_hopeless(self, chosen: list[Workload]) -> bool:
        for workload in chosen:
            head = workload.waiting.head
            if head and not workload.running and not workload.can_finish(head, self._now):
                workload.waiting.remove(head, workload.reservation)
                head.move("drop", self._now)
                self._actions.append(_expiry(workload, head))
                self._queue.requeue(workload)
                return True
        return False


def _expiry(workload: Workload, job: Job) -> e.SetTimer:
    return e.SetTimer(job, int(job.ticket.deadline_ns) + 1, e.Expired(workload, job))
