"""The workloads of one assignment, and the worker that runs them, replaced whenever it is lost."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping

import msgspec

from schedd.config.schema import SupervisionConfig
from schedd.daemon.workers.draining import closed, drain_jobs
from schedd.daemon.workers.process import WorkerProcess
from schedd.daemon.workers.restart_policy import RestartPolicy
from schedd.daemon.workers.specs import WorkerSpec
from schedd.errors import ScheddError
from schedd.protocol.messages import Failure, Reason
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.workload import ModelInfo, Workload
from schedd.system import processes, watchdog
from schedd.transport.spool import Spool
from schedd.worker.manifest import CHANGED, first_changed
from schedd.worker.runner import GatesUnusable

log = logging.getLogger(__name__)
_LOOK_S = 1
_FROZEN_AFTER_LOOKS = 2


class WorkloadError(ScheddError):
    """One workload cannot be served, which says nothing of the others."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name, self.reason = name, message.removeprefix(f"workloads.{name}").lstrip(".: ")


class WorkerSupervisor:
    def __init__(
        self,
        driver: Driver,
        on_change: Callable[[], None],
        assignment: WorkerSpec,
        rules: SupervisionConfig,
    ) -> None:
        self.assignment = assignment
        self.workloads = {
            name: Workload(name, load.partition) for name, load in assignment.loads.items()
        }
        self.parked = False
        self.restarts = Counter[str]()
        self._driver, self._on_change = driver, on_change
        self._manifests = {name: Spool() for name in self.workloads}
        self._strikes = RestartPolicy(self.workloads, rules)
        self._without_gates: str | None = None
        self._worker: WorkerProcess | None = None
        self._keeper: asyncio.Task[None] | None = None

    @property
    def taken_out(self) -> list[Workload]:
        return [self.workloads[name] for name in self._strikes.out]

    async def load(self) -> None:
        aboard = self._aboard
        loads = {
            name: msgspec.structs.replace(
                self.assignment.loads[name], manifest=self._manifests[name].path
            )
            for name in aboard
        }
        if reason := self._without_gates:
            loads = {n: msgspec.structs.replace(x, without_gates=reason) for n, x in loads.items()}
        assignment = self.assignment._replace(loads=loads)
        self._worker = WorkerProcess(assignment, aboard, self._driver)
        try:
            async with self._starting("load"):
                await self._worker.load()
        except GatesUnusable as error:
            self._without_gates = f"the gate self-test failed: {error}"
            log.warning("%s: %s; pausing from the host", ", ".join(aboard), self._without_gates)
            await self._worker.stop()
            await self.load()

    async def warm(self) -> list[str]:
        """Serves them, unless it returns the names of some that are not as they were admitted."""
        assert self._worker is not None
        async with self._starting("warm up"):
            models = await self._worker.warm()
        changed = [w.name for w, m in models.items() if w.model.execution and _differ(w.model, m)]
        if not changed:
            self._worker.attach(models)
        return changed

    async def changed_files(self, names: Iterable[str]) -> dict[str, str]:
        """For each of these models that has one, a file that is no longer as it was admitted."""
        paths = {n: await asyncio.to_thread(first_changed, self._manifests[n].path) for n in names}
        return {name: path for name, path in paths.items() if path}

    def keep(self, rules: SupervisionConfig) -> None:
        """From now on a lost worker is replaced. Call it again when the workloads' terms change."""
        critical = {name for name, w in self.workloads.items() if w.reservation.config.critical}
        self._strikes.rules, self._strikes.critical = rules, critical
        if pid := self._pid:
            processes.set_expendable(pid, expendable=not critical)
        if not (self._keeper or self.parked):
            self._keeper = asyncio.create_task(self._keep_running())

    async def park(self, why: str) -> None:
        """Answers its jobs and gives up its worker, until `resume`."""
        self.parked = True
        await self._wind_down(why, self.stop)

    def resume(self, environment: Mapping[str, str]) -> None:
        environment = {**self.assignment.environment, **environment}
        self.assignment, self.parked = self.assignment._replace(environment=environment), False
        self.keep(self._strikes.rules)

    async def stop(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
            self._keeper = None
        await self._stop_worker()

    @property
    def _aboard(self) -> dict[str, Workload]:
        return {name: w for name, w in self.workloads.items() if name not in self._strikes.out}

    @property
    def _pid(self) -> int | None:
        return next((w.model.worker_pid for w in self.workloads.values() if w.executor), None)

    @contextlib.asynccontextmanager
    async def _starting(self, step: str) -> AsyncIterator[None]:
        """Limits the step's time, and lays a failure to the workload that was at work."""
        load_s, names, worker = self._strikes.rules.load_s, list(self._aboard), self._worker
        assert worker is not None
        try:
            async with watchdog.timeout(load_s * len(names)):
                yield
        except (TimeoutError, ScheddError) as error:
            name = min((workload.name for workload in worker.suspects), default=names[0])
            if isinstance(error, ScheddError):
                raise WorkloadError(name, str(error)) from None
            await worker.stop()
            raise WorkloadError(
                name,
                f"workloads.{name}: it did not {step} within supervision.load_s = {load_s:g}: "
                "mend the model, or raise that",
            ) from None

    async def _keep_running(self) -> None:
        while True:
            try:
                if not self._worker and self._aboard:
                    await self._start_again()
                elif self._worker:
                    await self._see_out(self._worker)
                elif not await self._recall():
                    await asyncio.sleep(_LOOK_S)
            except Exception as error:  # whatever it is, someone must go on trying
                if not isinstance(error, ScheddError | OSError):
                    log.exception("a worker could not be started")
                await self._recover(str(error))

    async def _start_again(self) -> None:
        """Only as what was admitted: clients and budgets rely on that."""
        admitted = list(self._aboard)
        changed = await self.changed_files(admitted)
        if not changed:
            await self.load()
            changed = dict.fromkeys(await self.warm(), "its code")  # which may lie elsewhere
        if changed:
            await self._stop_worker()
            self._take_out_changed(changed)
        else:
            log.info("%s: serving again", ", ".join(admitted))
            self.keep(self._strikes.rules)
        self._on_change()

    async def _see_out(self, worker: WorkerProcess) -> None:
        """Returns when the worker has gone."""
        since, frozen_looks, problem = time.monotonic(), 0, None
        watching = asyncio.create_task(worker.watch())
        freeze = processes.FreezeWatch(pid) if (pid := self._pid) else None
        try:
            while not (await asyncio.wait([watching], timeout=_LOOK_S))[0]:
                paused = any(w.running and w.running.paused for w in self.workloads.values())
                frozen = freeze and freeze.stayed_stopped() and not paused
                frozen_looks = frozen_looks + 1 if frozen else 0
                if frozen_looks >= _FROZEN_AFTER_LOOKS:
                    problem = "its worker was stopped from outside"
                    break
                if await self._recall():
                    why = "its worker restarts to take back a model that was out"
                    await self._wind_down(why, self._stop_worker)
                    return
        finally:
            watching.cancel()
        self._strikes.served(time.monotonic() - since)
        await self._recover(problem)

    async def _recover(self, problem: str | None) -> None:
        worker, aboard = self._worker, self._aboard
        asyncio.get_running_loop().call_soon(self._on_change)  # stopping may take seconds
        ending = await self._stop_worker()
        problem = problem or ending
        suspects = {workload.name for workload in worker.suspects} if worker else set()
        culprit = self._strikes.fail(suspects, time.monotonic())
        self.restarts.update(aboard.keys())
        if culprit:
            self._announce_out(culprit, f"it keeps failing, last because {problem}")
        if others := ", ".join(self._aboard):
            log.error("%s: %s; starting another in %.1f s", others, problem, self._strikes.delay_s)
        self._tell(problem)
        await asyncio.sleep(self._strikes.delay_s)

    async def _recall(self) -> bool:
        """Whether a model has rested enough, and is to be in the next worker."""
        rested = self._strikes.rested(time.monotonic())
        if changed := await self.changed_files(rested):
            self._take_out_changed(changed)
            self._on_change()
        back = [name for name in rested if name not in changed]
        for name in back:
            log.info("%s: giving it another try", name)
            self._strikes.bring_back(name)
        return bool(back)

    def _take_out_changed(self, changed: Mapping[str, str]) -> None:
        for name, what in changed.items():
            self._strikes.take_out(name, time.monotonic())
            self._announce_out(name, f"{what} {CHANGED}")

    async def _wind_down(self, why: str, stop: Callable[[], Awaitable[object]]) -> None:
        with closed(self._driver, [w for w in self.workloads.values() if w.executor], why):
            self._on_change()
            await drain_jobs(self.workloads.values())
            await stop()
        self._tell(why)

    async def _stop_worker(self) -> str:
        ending = await self._worker.stop() if self._worker else "it has no worker"
        self._worker = None
        return ending

    def _announce_out(self, name: str, why: str) -> None:
        rest_s = self._strikes.rest_s(name)
        until = "until a reload" if math.isinf(rest_s) else f"for {rest_s:g} s, or until a reload"
        self._detach(self.workloads[name], problem := f"taken out {until}: {why}")
        log.error("%s: %s", name, problem)

    def _tell(self, problem: str) -> None:
        for workload in self._aboard.values():
            self._detach(workload, problem)
        self._on_change()

    def _detach(self, workload: Workload, why: str) -> None:
        self._driver.post(events.Detached(workload, Failure("failed", Reason.WORKER_LOST, why)))


def _differ(one: ModelInfo, other: ModelInfo) -> bool:
    """Outputs' shapes are left out, since they may depend on the values."""
    was, now = ({name: spec.dtype for name, spec in m.outputs.items()} for m in (one, other))
    return (one.signature, one.inner_state, was) != (other.signature, other.inner_state, now)
