"""Turns on the device for an outside program. The program does the work; schedd keeps the time."""

import time
from collections.abc import Callable

from schedd.daemon.alarm import Alarm
from schedd.daemon.dispatcher import Dispatcher
from schedd.daemon.job import Job
from schedd.daemon.workload import Workload
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.topics import JobId


class Holds:
    can_pause = False

    def __init__(
        self, dispatcher: Dispatcher, workload: Workload, on_overrun: Callable[[], None]
    ) -> None:
        assert workload.config.run_ms is not None
        self._dispatcher = dispatcher
        self._workload = workload
        self._hold_ms = workload.config.run_ms
        self._on_overrun = on_overrun
        workload.serve_with(self, [round(self._hold_ms * 1e6)])

    def start(self, job: Job) -> None:
        now = time.monotonic_ns()
        self._cut_off = Alarm(now + self._hold_ms * 1e6, lambda: self._overrun(job))
        job.answer(Grant(self._hold_ms, job.timing(now)))

    def set_paused(self, paused: bool) -> None:
        """An outside program has no gate."""

    def release(self, job_id: JobId) -> None:
        """Ends a hold, or gives up waiting for one. After a cut-off it does nothing."""
        if self._workload.running and self._workload.running.id == job_id:
            self._cut_off.cancel()
            self._dispatcher.finish(self._workload, None)
        else:
            cancelled = Failure("refused", Reason.CANCELLED, "it was released before its turn")
            self._dispatcher.withdraw(self._workload, job_id, cancelled)

    def _overrun(self, job: Job) -> None:
        if self._workload.running is job:
            self._on_overrun()
            self._dispatcher.finish(self._workload, None)
