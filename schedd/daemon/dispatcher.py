"""Carries out the policy's decisions. Every change in a job's life happens here:

    arrives -> refused
            -> waiting -> running <-> paused -> ok | failed

A waiting, running or paused job is answered `expired` at its deadline. Started work cannot be
taken back, so it still runs to its end, and its result is dropped.
"""

import time
from collections.abc import Iterable, Mapping

from schedd.daemon.alarm import Alarm
from schedd.daemon.job import Job
from schedd.daemon.workload import Workload
from schedd.policies.base import Policy, View
from schedd.protocol.messages import Failure, Reason, Success
from schedd.protocol.topics import JobId
from schedd.tensors import Array


class Dispatcher:
    def __init__(self, policy: Policy, workloads: Iterable[Workload]) -> None:
        self._policy = policy
        self.workloads = {workload.name: workload for workload in workloads}
        self._active: dict[str, Workload] = {}  # those with jobs

    @property
    def idle(self) -> bool:
        return not self._active

    def submit(self, workload: Workload, job: Job) -> None:
        if refusal := self._refusal(workload, job):
            job.answer(refusal)
            return
        workload.waiting[job.id] = job
        self._active[workload.name] = workload
        self._replan()
        if job.respond and job.ticket.has_deadline:
            job.expiry = Alarm(job.ticket.deadline_ns, lambda: self._expire(workload, job))

    def finish(self, workload: Workload, result: Mapping[str, Array] | Failure | None) -> None:
        """The running job has ended. A hold was answered when it began, and has no result."""
        job, workload.running = workload.running, None
        assert job is not None and workload.executor is not None
        now = time.monotonic_ns()
        if job.paused:  # it was past its last gate
            workload.executor.set_paused(False)
        if isinstance(result, Failure):
            job.answer(result)
        elif result is not None:
            late = now > job.ticket.deadline_ns
            job.answer(_expired(job, now) if late else Success(result, job.timing(now)))
            if not job.paused_ns(now):  # work goes on for a while after a gate shuts
                workload.note_run(job.run_ns(now))
        self._replan()

    def withdraw(self, workload: Workload, job_id: JobId, failure: Failure) -> None:
        """Does nothing unless the job is waiting."""
        if job := workload.waiting.pop(job_id, None):
            job.answer(failure)
            self._replan()

    def suspend(self, workload: Workload, failure: Failure) -> None:
        """Answers all the workload's jobs, and refuses new ones until it has an executor again."""
        jobs = [*([workload.running] if workload.running else []), *workload.waiting.values()]
        if workload.executor:
            workload.executor.set_paused(False)
        workload.executor, workload.problem = None, failure.detail
        workload.running = None
        workload.waiting.clear()
        for job in jobs:
            job.answer(failure)
        self._replan()

    def _refusal(self, workload: Workload, job: Job) -> Failure | None:
        if workload.executor is None:
            return not_ready(workload)
        if job.id in workload.waiting:
            return Failure("refused", Reason.BAD_INPUT, "a job with this id is still waiting")
        if len(workload.waiting) >= workload.config.max_queued:
            detail = f"{len(workload.waiting)} jobs are waiting: send fewer, or raise max_queued"
            return Failure("refused", Reason.QUEUE_FULL, detail)
        if not job.ticket.has_deadline:
            return None
        now = time.monotonic_ns()
        wait_ns = self._policy.wait_ns(self._view(workload.partition.name, now), workload.traits)
        left_ns = job.ticket.deadline_ns - now
        if wait_ns + workload.fastest_ns <= left_ns:
            return None
        detail = (
            f"it would wait {wait_ns / 1e6:.2f} ms and run at least "
            f"{workload.fastest_ns / 1e6:.2f} ms, with {left_ns / 1e6:.2f} ms left to its deadline"
        )
        return Failure("refused", Reason.TOO_LATE, detail)

    def _expire(self, workload: Workload, job: Job) -> None:
        job.answer(_expired(job, time.monotonic_ns()))
        if workload.waiting.get(job.id) is job:
            del workload.waiting[job.id]
            self._replan()

    def _replan(self) -> None:
        now = time.monotonic_ns()
        for workload in list(self._active.values()):
            # A job that can no longer be on time is not started. Its alarm answers it.
            while (
                not workload.running
                and (head := workload.head)
                and head.expiry
                and now + workload.fastest_ns > head.ticket.deadline_ns
            ):
                del workload.waiting[head.id]
            if not workload.head:
                del self._active[workload.name]

        chosen: list[Workload] = []
        # Outside programs come first: one that starts now is in every other partition's way.
        for partition in dict.fromkeys(
            w.partition.name for w in sorted(self._active.values(), key=lambda w: w.fenced)
        ):
            plan = self._policy.plan(self._view(partition, now, chosen))
            chosen += (self._active[n] for n in plan if self._active[n].partition.name == partition)

        for workload in self._active.values():  # gates shut before anything starts
            job, executor, pause = workload.running, workload.executor, workload not in chosen
            if job and executor and executor.can_pause and job.paused != pause:
                executor.set_paused(pause)
                job.set_paused(pause, now)
        for workload in chosen:
            if not workload.running and workload.executor:
                _, job = workload.waiting.popitem(last=False)
                workload.running, job.started_ns = job, now
                workload.executor.start(job)

    def _view(self, partition: str, now_ns: int, starting: Iterable[Workload] = ()) -> View:
        lanes = [
            workload.lane(now_ns)
            for workload in self._active.values()
            if workload.partition.name == partition
            or (not workload.fenced and (workload.running or workload in starting))
        ]
        return View(now_ns, lanes)


def not_ready(workload: Workload) -> Failure:
    return Failure("refused", Reason.NOT_READY, f"{workload.name} is not ready: {workload.problem}")


def _expired(job: Job, now_ns: int) -> Failure:
    timing = job.timing(now_ns)
    detail = (
        f"its deadline passed after {timing.queue_ms:.2f} ms waiting, {timing.run_ms:.2f} ms "
        f"running and {timing.paused_ms:.2f} ms paused"
    )
    return Failure("expired", Reason.DEADLINE, detail)
