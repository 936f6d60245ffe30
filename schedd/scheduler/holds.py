"""Turns on the device for an outside program. The program does the work; schedd keeps the time."""

from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.topics import JobId
from schedd.scheduler.dispatcher import Dispatcher
from schedd.scheduler.executor import Executor
from schedd.scheduler.job import Job
from schedd.scheduler.workload import Workload


class Holds(Executor):
    def __init__(self, dispatcher: Dispatcher, workload: Workload) -> None:
        self._dispatcher = dispatcher
        self._workload = workload
        self.overruns = 0
        workload.executor, workload.problem = self, None

    def start(self, job: Job) -> None:
        clock, hold_ms = self._dispatcher.clock, self._workload.terms.config.run_ms
        assert hold_ms is not None
        now = clock.now_ns()
        # Admission charges a hold its declared time and no more.
        self._cut_off = clock.alarm(now + hold_ms * 1e6, lambda: self._overrun(job), exact=True)
        self._dispatcher.answer(job, Grant(hold_ms, job.timing(now)))

    def release(self, job_id: JobId) -> None:
        """Ends a hold, or gives up waiting for one. After a cut-off it does nothing."""
        if self._workload.running and self._workload.running.id == job_id:
            self._cut_off.cancel()
            self._dispatcher.finish(self._workload)
        else:
            cancelled = Failure("refused", Reason.CANCELLED, "it was released before its turn")
            self._dispatcher.cancel(self._workload, job_id, cancelled)

    def _overrun(self, job: Job) -> None:
        if self._workload.running is job:
            self.overruns += 1
            self._dispatcher.finish(self._workload)
