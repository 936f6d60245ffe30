"""One worker process, from its start to its end."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from schedd.daemon.workers.executor import WorkerExecutor
from schedd.daemon.workers.fork_servers import Fork, ForkServer
from schedd.daemon.workers.specs import WorkerSpec
from schedd.errors import ScheddError
from schedd.protocol.messages import Failure, Reason
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.executor import Executor
from schedd.scheduler.job import Job
from schedd.scheduler.workload import ModelInfo, Workload
from schedd.system import processes
from schedd.system.host import has_cores_to_spare
from schedd.worker.messages import Answer, Failed, GatesBroken, Load, Ready, Warm, WorkerSetup
from schedd.worker.runner import GatesUnusable

_STOP_GRACE_S = 3.0
_WATCH_S = 0.25
_CRASHES = (signal.SIGFPE, signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)


class WorkerProcess(Executor):
    def __init__(self, spec: WorkerSpec, workloads: Mapping[str, Workload], driver: Driver) -> None:
        self._spec = spec
        self._driver = driver
        self._process: processes.Process | None = None
        self._pause_server: Callable[[bool], None] | None = None
        self._lost: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._executors: Mapping[Workload, WorkerExecutor] = {
            w: WorkerExecutor(w, driver, self._lose, self._send_signal) for w in workloads.values()
        }
        self.suspects: set[Workload] = set()  # those at work when it was lost

    async def fork_from(self, server: ForkServer) -> None:
        pairs = [(e.far_end.fileno(), e.slot_descriptor) for e in self._executors.values()]
        fork = Fork(WorkerSetup(pairs, self._spec.cores, self._spec.green))
        self._pause_server = lambda paused: server.set_paused(fork, paused)
        try:
            with self._unscheduled(next(iter(self._executors))):
                self._process = await server.fork(fork)
        finally:
            self._pause_server = None
        self._exit_watch = asyncio.create_task(self._notice_exit(self._process))
        for executor in self._executors.values():
            executor.far_end.close()

    async def load(self) -> None:
        for workload in self._executors:
            await self._ask(workload, self._spec.loads[workload.name])

    async def warm(self) -> dict[Workload, ModelInfo]:
        return {w: self._describe(w, await self._ask(w, Warm())) for w in self._executors}

    def attach(self, models: Mapping[Workload, ModelInfo]) -> None:
        """All at once, when all are warm: a capture would disturb its neighbour's jobs."""
        for workload, model in models.items():
            self._driver.post(events.Attached(workload, model, self._executors[workload]))

    async def watch(self) -> None:
        """Returns once the process is of no more use, with its jobs answered."""
        excused: dict[Job, float] = {}  # how much of its run time is not held against it
        while not self._lost.done():
            due_ns = time.monotonic_ns() + _WATCH_S * 1e9
            await asyncio.wait([self._lost], timeout=_WATCH_S)
            excused = self._look_for_hangs(excused, away_ns=max(0, time.monotonic_ns() - due_ns))

    async def stop(self) -> str:
        """Ends the process, and says what became of it."""
        self._lose("was stopped")
        cause = self._lost.result()
        if self._process:
            if cause is None:  # it is on its way out, and a signal would hide why
                await asyncio.wait([asyncio.create_task(self._process.wait())], timeout=1)
            await self._process.stop(_STOP_GRACE_S)
            cause = cause or processes.describe_exit(await self._process.wait())
        for executor in self._executors.values():
            executor.close()
        self._executors = {}
        return f"its worker {cause}"

    def _describe(self, workload: Workload, ready: Answer) -> ModelInfo:
        assert isinstance(ready, Ready) and self._process is not None
        batches = self._spec.loads[workload.name].batches
        self._executors[workload].attach(ready, batches[-1])
        return ModelInfo(
            ready.signature,
            ready.outputs,
            streams=ready.profile.streams,
            inner_state=ready.inner_state,
            batches=batches,
            byte_shares=ready.byte_shares,
            slowest=ready.slowest,
            quickest_ms=ready.run_ms[0] or math.inf,
            longest_ms=max(ready.run_ms[1], ready.longest_part_ms),
            new_size_ms=ready.new_size_ms,
            can_pause=ready.execution.pausing in ("gates", "host", "signal"),
            blocking_ms=ready.usual_blocking_ms or ready.execution.blocking_ms,
            may_busy_poll=not self._spec.cores and has_cores_to_spare(),
            chains=bool(ready.layout.aside),
            not_armed=ready.not_armed,
            execution=ready.execution,
            profile=ready.profile,
            worker_pid=self._process.pid,
        )

    async def _ask(self, workload: Workload, command: Load | Warm) -> Answer:
        command = msgspec.structs.replace(command, preemptible=self._driver.serves_critical())
        asking = asyncio.ensure_future(self._executors[workload].ask(command))
        either: list[asyncio.Future[Any]] = [asking, self._lost]
        self.suspects = {workload}
        try:
            with self._unscheduled(workload):
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
        answer = await self._loss_at_load() if self._lost.done() else asking.result()
        if isinstance(answer, GatesBroken):
            raise GatesUnusable(answer.detail)
        if isinstance(answer, Failed):
            model = self._spec.loads[workload.name].source.model
            raise ScheddError(f"workloads.{workload.name}: {model}: {answer.detail}")
        self.suspects = set()
        return answer

    async def _loss_at_load(self) -> Failed:
        """Native code that divides or indexes by an input dies of it, and raises nothing."""
        cause = await self.stop()
        if self._process and -await self._process.wait() in _CRASHES:
            cause += (
                ". Made-up values in its trial runs may be the cause, if an input is a size, an "
                'index or a divisor: give those of a real job, as in example = "inputs.npz"'
            )
        return Failed(cause)

    @contextlib.contextmanager
    def _unscheduled(self, workload: Workload) -> Iterator[None]:
        """Meanwhile the scheduler calls `set_paused` around its partition's critical jobs."""
        self._driver.post(events.Unscheduled(self, workload.partition))
        try:
            yield
        finally:
            self._driver.post(events.Unscheduled(self, None))

    def _look_for_hangs(self, before: Mapping[Job, float], away_ns: float) -> dict[Job, float]:
        """While the daemon was away it could read no answer, so that time is excused too."""
        excused, now = {}, time.monotonic_ns()
        for workload in self._executors:
            if job := workload.running:
                run_ns, limit_s = job.run_ns(now), _hang_limit_s(workload)
                excused[job] = min(max(before.get(job, 0), job.progress_ns) + away_ns, run_ns)
                if run_ns - excused[job] > limit_s * 1e9:
                    cause = f"hung: a job of {workload.name} ran past hang_s = {limit_s:g}"
                    self._lose(cause, workload)
        return excused

    async def _notice_exit(self, process: processes.Process) -> None:
        """Its sockets do not tell, if a fork that has left its process group holds them open."""
        await process.wait()
        await asyncio.wait([self._lost], timeout=_WATCH_S)  # its last answers come first
        self._lose(None)

    def set_paused(self, paused: bool) -> None:
        """While it loads."""
        if self._spec.cores and self._pause_server:
            self._pause_server(paused)
        elif self._spec.cores:
            self._send_signal(signal.SIGSTOP if paused else signal.SIGCONT)
        else:
            for executor in self._executors.values():
                executor.set_paused(paused)

    def _lose(self, cause: str | None, culprit: Workload | None = None) -> None:
        if self._lost.done():
            return
        at_work = {workload for workload in self._executors if workload.running}
        self.suspects |= {culprit} if culprit else at_work
        self._lost.set_result(cause)
        failure = Failure("failed", Reason.WORKER_LOST, f"its worker {cause or 'ended'}")
        for workload, executor in self._executors.items():
            executor.stop_listening()
            self._driver.post(events.Detached(workload, failure))

    def _send_signal(self, number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(number)


def _hang_limit_s(workload: Workload) -> float:
    """A hung critical job keeps others' gates shut, so it is given up on sooner."""
    floor_s = 5 if workload.reservation.config.critical else 60
    longest_s = max(workload.runs.typical_ns / 1e9, workload.model.longest_ms / 1e3)
    return workload.reservation.config.hang_s or max(floor_s, 20 * longest_s)
