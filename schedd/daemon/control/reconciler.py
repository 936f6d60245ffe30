"""Puts a config in force, or leaves the old one serving. Start-up is a reload from nothing."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import psutil

from schedd.admission.profile import Profile
from schedd.admission.supply import Supply
from schedd.config import Config
from schedd.daemon.control.deployment import Deployment
from schedd.daemon.control.discovery import rediscover
from schedd.daemon.control.online import AdmissionResult, OnlineAdmission
from schedd.daemon.control.overhead import OverheadMeter
from schedd.daemon.frontend.frontends import Frontends
from schedd.daemon.programs.program import NO_PROGRAM
from schedd.daemon.telemetry.metrics import Metrics
from schedd.daemon.workers.draining import DRAIN_S, drain_jobs
from schedd.daemon.workers.manager import WorkerManager
from schedd.daemon.workers.specs import assign
from schedd.devices.mig.gpu import Gpu
from schedd.devices.mig.live import Change, LocalMigApplier, MigApplier, diff_layout
from schedd.devices.partitions.acquire import find_partitions
from schedd.devices.partitions.layout import Partition, cuda_environment, place
from schedd.errors import ScheddError
from schedd.protocol.messages import Failure, Reason
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.executor import Executor
from schedd.scheduler.reservation import Reservation, reservations_by_mode
from schedd.scheduler.workload import ModelInfo, Workload

log = logging.getLogger(__name__)
_REMOVED = Failure("refused", Reason.DRAINING, "its workload is no longer served")


class _Mode(NamedTuple):
    deployment: Deployment
    reservations: Mapping[Workload, Reservation]


class Reconciler:
    def __init__(
        self,
        driver: Driver,
        frontends: Frontends,
        metrics: Metrics,
        on_change: Callable[[], None],
    ) -> None:
        self.deployment: Deployment | None = None
        self._modes: dict[str | None, _Mode] = {}  # a config without any has one, as None
        self._changeover = asyncio.Lock()  # the scheduler takes no other rules during one
        self._driver = driver
        self._frontends = frontends
        self._metrics = metrics
        self._workers = WorkerManager(driver, on_change=on_change)
        self._profiles = weakref.WeakKeyDictionary[Workload, Profile]()
        self._meter = OverheadMeter(times_broker=True)
        self._external: set[Workload] = set()  # those with no supervisor to drain them

    @property
    def serving(self) -> Mapping[str, Workload]:
        return self.deployment.workloads if self.deployment else {}

    async def expect(self, config: Config, partitions: Mapping[str, Partition]) -> None:
        """Starts the imports for the first `deploy`, which says what is wrong with a config."""
        with contextlib.suppress(ScheddError):
            homes = place(config, partitions, {})
            models = {n: (w, homes[n]) for n, w in config.workloads.items() if w.model}
            await self._workers.expect(assign(config, partitions, models))

    async def deploy(self, config: Config, supply: Supply) -> None:
        """Changes nothing that serves until the whole config is warm and admitted."""
        # Profiling needs rules for the new partitions, while those that serve keep the old ones.
        async with self._changeover:
            rules = self.deployment.config if self.deployment else config.in_mode(config.mode)
            self._driver.post(events.Configured(rules, supply))
        try:
            online = OnlineAdmission(
                config,
                supply,
                self._driver,
                self._workers,
                self.serving,
                self._profiles,
                self._frontends.programs.pausable_pids,
                self.deployment.occupants if self.deployment else None,
                self._meter,
            )
            with self._frontends.programs.profiling():
                result = await online.run()
            if result.admission.blocked:
                raise ScheddError(result.admission.blocked)
            await self._frontends.handler.prepare_for(config, result.models)
        except Exception:
            async with self._changeover:
                if old := self.deployment:
                    self._driver.post(events.Configured(old.config, old.admission.supply))
            await self.garbage_collect()
            raise

        async with self._changeover:
            deployment = self._adopt(result)
            self._workers.supervise(config.supervision)
            self._metrics.apply_deployment(deployment)
            self._frontends.apply_deployment(deployment)
            self.deployment = deployment

    async def switch(self, name: str) -> bool:
        """Returns once that mode is in force. False if it was already."""
        async with self._changeover:
            old = self.deployment
            assert old is not None
            if why := old.config.why_not_a_mode(name):
                raise ScheddError(why)
            if name == old.config.mode:
                return False
            (new, reservations), in_force = self._modes[name], asyncio.Event()
            supply = new.admission.supply
            self._driver.post(events.Switched(new.config, supply, reservations, in_force.set))
            await in_force.wait()
            self.deployment, new.occupants = new, old.occupants
            self._frontends.programs.apply_deployment(new)
            self._metrics.switched(name)
        log.info("mode %s is in force", name)
        return True

    def _adopt(self, result: AdmissionResult) -> Deployment:
        admission, before, workloads = result.admission, self.serving, {}
        for name, demand in admission.admitted.items():
            workload = result.models.get(name) or before.get(name)
            stays = (
                workload in self._external
                and workload
                and workload.partition == demand.partition
                and workload.reservation.config.is_program == demand.config.is_program
            )
            if demand.config.kind == "external" and not stays:
                self._external.add(workload := Workload(name, demand.partition))
                self._driver.post(
                    events.Detached(workload, NO_PROGRAM)
                    if demand.config.is_program
                    else events.Attached(workload, ModelInfo(), Executor())
                )
            assert workload is not None
            workloads[name] = workload
        admissions = admission.by_mode()
        self._modes = {
            mode: _Mode(
                Deployment(admissions[mode], workloads, self._profiles, self._workers),
                {workloads[name]: each for name, each in own.items()},
            )
            for mode, own in reservations_by_mode(admissions).items()
        }
        current = self.deployment.config.mode if self.deployment else None
        new, reservations = self._modes.get(current) or self._modes[admission.config.mode]
        replaced = {w: before[n] for n, w in workloads.items() if before.get(n, w) is not w}
        self._driver.post(events.Configured(new.config, admission.supply, reservations, replaced))
        return new

    async def reload(self, config: Config, applier: MigApplier | None = None) -> None:
        """`applier` has the right to change MIG, should the daemon lack it."""
        assert self.deployment is not None
        self.deployment.config.check_reloadable(config)
        config.check_has_workloads()
        if applier:
            applier.check(config.partitions)
        if config.device.split == "mig" and config.device.gpu_index is not None:
            gpu, ours = Gpu.of(config), {child.pid for child in psutil.Process().children(True)}
            if change := await asyncio.to_thread(diff_layout, gpu, config.partitions, ours):
                applier = applier or LocalMigApplier(gpu, change.before, config.partitions)
                applier.check(config.partitions)
                await self._change_mig(config, change, applier)
                return
        await self._deploy_in_place(config)

    async def garbage_collect(self) -> None:
        """Lets go of all that is not in force, once it has answered its jobs."""
        await self._keep_only(set(self.serving.values()), DRAIN_S)

    async def close(self) -> None:
        self._frontends.programs.close()
        await self._keep_only(set(), drain_s=0)

    async def _keep_only(self, workloads: set[Workload], drain_s: float) -> None:
        gone = self._external - workloads
        await asyncio.gather(self._workers.keep_only(workloads, drain_s), drain_jobs(gone, drain_s))
        for workload in gone:
            self._driver.post(events.Detached(workload, _REMOVED))
        self._external -= gone

    async def _deploy_in_place(self, config: Config) -> None:
        """Cores and green contexts can be used twice over, so new workers warm beside the old."""
        assert self.deployment is not None
        before = self.deployment.admission.supply
        partitions = await asyncio.to_thread(find_partitions, config)
        await self.deploy(config, await asyncio.to_thread(rediscover, config, partitions, before))

    async def _change_mig(self, config: Config, change: Change, applier: MigApplier) -> None:
        assert self.deployment is not None
        touched = [
            name
            for name, partition in self.deployment.admission.supply.partitions.items()
            if partition.instance and partition.instance.uuid in change.disturbed
        ]
        log.info("the MIG layout changes; draining %s", ", ".join(touched) or "nothing")
        await self._workers.drain(touched, "its partition is being changed")
        applied = False
        try:
            await applier.apply()
            applied = True
            await self._deploy_in_place(config)
        except Exception as error:
            try:
                if applied:
                    await applier.undo()
                await self._uncordon(self.deployment)
            except ScheddError as stuck:
                raise ScheddError(
                    f"{error}\nThe old layout is not back, so nothing runs on "
                    f"{', '.join(touched)} until a reload succeeds: {stuck}"
                ) from None
            raise

    async def _uncordon(self, deployment: Deployment) -> None:
        """Instances that were made again may have other UUIDs."""
        config = deployment.config
        partitions = await asyncio.to_thread(find_partitions, config)
        for mode in self._modes.values():
            mode.deployment.relocate(partitions)
        self._workers.uncordon({n: cuda_environment(config, p) for n, p in partitions.items()})
