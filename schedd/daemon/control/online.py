"""Admission on the device: loads each model where it would run, times it there, and decides."""

import asyncio
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import NamedTuple

from msgspec.structs import replace

from schedd.admission.candidates import admit_from, check_image
from schedd.admission.decision import Admission
from schedd.admission.profile import Profile, Times
from schedd.admission.supply import Supply
from schedd.admission.time_slicing import profile_alone
from schedd.config import Config, WorkloadConfig
from schedd.daemon.control.calibration import Calibration
from schedd.daemon.control.discovery import with_sms_seen
from schedd.daemon.control.occupants import Occupants
from schedd.daemon.control.offline import unfit
from schedd.daemon.control.overhead import OverheadMeter
from schedd.daemon.control.profiler import Profiler
from schedd.daemon.workers.manager import WorkerManager
from schedd.daemon.workers.specs import assign
from schedd.daemon.workers.supervisor import WorkloadError
from schedd.devices.finder import Scan, Scope, survey
from schedd.devices.partitions.layout import place
from schedd.errors import ScheddError
from schedd.scheduler.driver import Driver
from schedd.scheduler.workload import Workload

log = logging.getLogger(__name__)
_AGGRESSOR = WorkloadConfig(model="aggressor:memory")
_AGGRESSOR_ON, _TWIN = "(memory traffic on {})", "(a copy of {})"  # no config can have these names
_ROUNDS = 6
_NO_TIME = Times(1e-3, 1e-3)
_ESTIMATED = (
    "%s: it was timed beside unmanaged processes, and fits only by an estimate of its time "
    "without them. `schedd doctor` names them"
)


class AdmissionResult(NamedTuple):
    admission: Admission
    models: Mapping[str, Workload]  # warm, but reserved only for profiling unless they serve


class OnlineAdmission:
    """Leaves `serving` as it is. The caller adopts the result, or stops its workers."""

    def __init__(
        self,
        config: Config,
        supply: Supply,
        driver: Driver,
        workers: WorkerManager,
        serving: Mapping[str, Workload],
        profiles: MutableMapping[Workload, Profile],
        pausable_pids: Callable[[], Collection[int]] = tuple,
        occupants: Occupants | None = None,
        meter: OverheadMeter | None = None,
    ) -> None:
        """`pausable_pids` and `occupants` tell which programs take turns with the trial runs."""
        self._meter = meter or OverheadMeter()
        self._pausable_pids = pausable_pids
        self._occupants = occupants or Occupants()
        self._config = config
        self._supply = supply
        self._workers = workers
        self._profiles = profiles  # as measured, which outlast this for the workloads that do
        self._serving = serving.values()
        self._profiler = Profiler(driver)
        self._measured: dict[str, list[Profile]] = {}
        self._repeated: set[Workload] = set()
        self._unfit: dict[str, str] = {}  # why each cannot run, whatever the budgets
        self._optional = {name for name, w in config.workloads.items() if not w.required}

    async def run(self) -> AdmissionResult:
        config = self._config
        self._unfit = await asyncio.to_thread(unfit, config, self._supply)
        partitions = self._supply.partitions
        current = {w.name: home for w in self._serving if (home := w.partition) in partitions}
        placement = first = place(config, partitions, current)
        # A move rests on an estimate, so the model is loaded and timed again where it went.
        for _ in range(_ROUNDS + len(config.workloads)):
            placement = {name: home for name, home in placement.items() if name not in self._unfit}
            try:
                models, failures = await self._load(placement)
                if failures:  # the rest of a group must start again
                    self._unfit |= {failure.name: failure.reason for failure in failures}
                    continue
                admission = await self._admit(models, placement, first | placement)
            except WorkloadError as failure:
                if failure.name not in self._optional:
                    raise
                self._unfit[failure.name] = failure.reason
                continue
            if admission.placement == placement or admission.blocked:
                admitted = {name: models[name] for name in admission.admitted if name in models}
                return AdmissionResult(admission, admitted)
            placement = admission.placement
        raise ScheddError("workloads: no placement settles: give each one a partition")

    async def _admit(
        self,
        models: Mapping[str, Workload],
        placement: Mapping[str, str],
        preferred: Mapping[str, str],
    ) -> Admission:
        workloads = [models[name] for name in placement if name in models]
        found = {w.name: _as_loaded(self._config.workloads[w.name], w) for w in workloads}
        config = self._config.model_copy(update={"workloads": self._config.workloads | found})
        seen = {
            w.partition: n
            for w in models.values()
            if w.model.execution and (n := w.model.execution.sms)
        }
        self._supply = with_sms_seen(self._supply, seen)
        stage = functools.partial(self._stage, placement)
        calibration = Calibration(self._config, self._supply, self._profiler, stage)

        profiles = self._profiles

        def in_no_time(workload: Workload) -> Profile:
            return replace(profiles[workload], back_to_back=_NO_TIME, after_idle={}, contended=None)

        async def admit(instead: Mapping[Workload, Profile] = {}) -> Admission:
            known = self._measured | {w.name: [profile] for w, profile in instead.items()}
            return await asyncio.to_thread(
                admit_from, config, self._supply, preferred, known, self._unfit
            )

        fresh = [workload for workload in workloads if workload not in profiles]
        for workload in workloads:
            known = profiles.get(workload) or workload.model.profile
            assert known is not None
            self._note(workload, await calibration.complete(workload, known))
        if fresh:
            await self._note_rivals(fresh)
        await self._note_overheads()
        admission = await admit()
        # One slow moment must not refuse anything. Those that serve cost the most to time again.
        if admission.refused.keys() - self._unfit.keys() and not self._serving:
            await self._note_overheads(again=True)
            admission = await admit()
        doubted = [w for w in workloads if w not in self._repeated]
        doubted.sort(key=lambda w: (w in self._serving, w.name not in admission.refused))
        while doubted and (refused := admission.refused.keys() - self._unfit.keys()):
            if refused <= (await admit({w: in_no_time(w) for w in doubted})).refused.keys():
                break
            self._repeated.add(workload := doubted.pop(0))
            profile = await calibration.repeat(
                workload, profiles[workload], serving=workload in self._serving
            )
            self._note(workload, profile)
            admission = await admit()
        # Nor must a process that schedd cannot preempt. The running daemon charges for that.
        alone = {w: profile_alone(profiles[w]) for w in workloads if profiles[w].rivals}
        if alone and (refused := admission.refused.keys() - self._unfit.keys()):
            estimated = await admit(alone)
            if not refused <= estimated.refused.keys():
                for workload, profile in alone.items():
                    log.warning(_ESTIMATED, workload.name)
                    self._note(workload, profile)
                return estimated
        return admission

    async def _note_overheads(self, *, again: bool = False) -> None:
        found = await self._meter.overheads(self._config, self._supply.device_name, again=again)
        self._supply = dataclasses.replace(self._supply, overheads=found)

    async def _note_rivals(self, just_timed: Collection[Workload]) -> None:
        roots = [os.getpid(), *self._pausable_pids(), *(pid for _, pid in self._occupants.holders)]
        scan = await asyncio.to_thread(_survey, self._config, self._supply, roots)
        occupants = dataclasses.replace(self._occupants, scan=scan)
        for workload in just_timed:
            if rivals := occupants.busy_on(workload.partition):
                self._note(workload, replace(self._profiles[workload], rivals=rivals))

    def _note(self, workload: Workload, profile: Profile) -> None:
        self._profiles[workload] = profile
        self._measured.setdefault(workload.name, []).insert(0, profile)

    async def _stage(
        self, placement: Mapping[str, str], name: str, beside: Collection[str], as_twin: bool
    ) -> tuple[Workload, list[Workload]]:
        loaded, failures = await self._load(placement, beside, twin=name if as_twin else "")
        if failures:
            raise failures[0]
        timed = loaded[_TWIN.format(name) if as_twin else name]
        return timed, [loaded[_AGGRESSOR_ON.format(partition)] for partition in beside]

    async def _load(
        self, placement: Mapping[str, str], aggressors: Collection[str] = (), twin: str = ""
    ) -> tuple[dict[str, Workload], list[WorkloadError]]:
        config, partitions = self._config, self._supply.partitions
        if any(partition.sm_request for partition in partitions.values()):
            aggressors = partitions  # they cannot join the one green process later
        models = {
            n: (config.workloads[n], p) for n, p in placement.items() if config.workloads[n].model
        }
        models |= {
            _AGGRESSOR_ON.format(partition): (_AGGRESSOR, partition) for partition in aggressors
        }
        if twin:
            alone = config.workloads[twin].model_copy(update={"group": None})
            models[_TWIN.format(twin)] = alone, placement[twin]
        specs = assign(config, partitions, models)
        return await self._workers.ensure(specs, config.supervision, self._serving, self._optional)


def _as_loaded(config: WorkloadConfig, workload: Workload) -> WorkloadConfig:
    """Checks the config against the model. What a run changes in it is served as `state` is."""
    name, inner = workload.name, workload.model.inner_state
    try:
        check_image(name, config, workload.model.signature)
        return config.with_inner_state(inner)
    except ScheddError as error:
        raise WorkloadError(name, str(error)) from None
    except ValueError as error:
        problem = f"workloads.{name}: it keeps a state in {', '.join(inner)}, and {error}"
        raise WorkloadError(name, problem) from None


def _survey(config: Config, supply: Supply, roots: Collection[int]) -> Scan | None:
    index = config.device.gpu_index
    return None if index is None else survey(index, Scope.of(supply.partitions, roots))
