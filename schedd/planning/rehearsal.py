"""Admission on the device: loads each model where it would run, times it there, and decides."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from schedd.budgets.admission import Admission
from schedd.budgets.options import admit_from
from schedd.budgets.profile import Profile, Times
from schedd.budgets.supply import Supply
from schedd.config import Config, WorkloadConfig
from schedd.devices.readings import power_mode
from schedd.errors import ScheddError
from schedd.fleet.assignments import assign
from schedd.fleet.fleet import Fleet
from schedd.partitions.layout import place
from schedd.planning.desk import model_keys, unfit
from schedd.planning.profiler import Profiler
from schedd.planning.store import ProfileStore
from schedd.planning.survey import with_sms_seen
from schedd.scheduling.dispatcher import Dispatcher
from schedd.scheduling.workload import Workload

log = logging.getLogger(__name__)
_AGGRESSOR = WorkloadConfig(model="aggressor:memory")
_STILL_TRUE = 0.15  # a saved profile is used if the model still runs within this share of it
_ROUNDS = 6


class Rehearsed(NamedTuple):
    admission: Admission
    models: Mapping[str, Workload]  # warm, and on their trial terms unless they already serve


class Rehearsal:
    """Leaves `serving` as it is. The caller adopts the result, or has the fleet drop it."""

    def __init__(
        self,
        config: Config,
        supply: Supply,
        dispatcher: Dispatcher,
        fleet: Fleet,
        serving: Mapping[str, Workload],
    ) -> None:
        self._config = config
        self._supply = supply
        self._fleet = fleet
        self._serving = serving.values()
        self._profiler = Profiler(dispatcher)
        self._store = ProfileStore(config)
        self._measured: dict[str, list[Profile]] = {}

    async def run(self) -> Rehearsed:
        with contextlib.closing(self._profiler):
            return await self._settle()

    async def _settle(self) -> Rehearsed:
        config = self._config
        self._keys = await asyncio.to_thread(model_keys, config)
        refused = await asyncio.to_thread(unfit, config, self._supply)
        partitions = self._supply.partitions
        settled = {w.name: home for w in self._serving if (home := w.partition.name) in partitions}
        first = place(config, partitions, settled)
        placement = {name: partition for name, partition in first.items() if name not in refused}
        # A move rests on an estimate, so the model is loaded and timed again where it went.
        for _ in range(_ROUNDS):
            models = await self._load(placement)
            seen = {
                w.partition.name: n
                for w in models.values()
                if w.execution and (n := w.execution.sms)
            }
            self._supply = with_sms_seen(self._supply, seen)
            for name in filter(models.__contains__, placement):
                profile = await self._profile(models[name], placement)
                self._measured.setdefault(name, []).insert(0, profile)
            found = _with_inner_states(config, models)
            admission = await asyncio.to_thread(
                admit_from, found, self._supply, first | placement, self._measured, refused
            )
            if admission.placement == placement or admission.blocked:
                admitted = {name: models[name] for name in admission.admitted if name in models}
                return Rehearsed(admission, admitted)
            placement = admission.placement
        raise ScheddError("workloads: no placement settles: give each one a partition")

    async def _load(
        self, placement: Mapping[str, str], aggressors: Collection[str] = (), twin: str = ""
    ) -> dict[str, Workload]:
        config, partitions = self._config, self._supply.partitions
        if any(partition.want for partition in partitions.values()):
            aggressors = partitions  # they cannot join the one green process later
        models = {n: (config.workloads[n], p) for n, p in placement.items() if n in self._keys}
        models |= {_aggressor_on(partition): (_AGGRESSOR, partition) for partition in aggressors}
        if twin:
            alone = config.workloads[twin].model_copy(update={"group": None})
            models[_twin_of(twin)] = alone, placement[twin]
        assignments = assign(config, partitions, models, self._keys)
        return await self._fleet.ensure(assignments, partitions, config.supervision, self._serving)

    async def _profile(self, workload: Workload, placement: Mapping[str, str]) -> Profile:
        name, partition, profile = workload.name, workload.partition.name, workload.profile
        config, ground = self._config.workloads[name], self._supply.ground(partition)
        assert profile is not None and workload.execution is not None and config.model is not None
        neighbours = self._supply.neighbours(partition)
        if profile.ground and (profile.after_idle or not config.critical):
            if config.critical and neighbours and not profile.contended:
                # A new layout gave it neighbours. Trial jobs would cost it deadlines of its own.
                contended = await self._contended(name, placement, as_twin=True)
                workload.profile = profile = replace(profile, contended=contended)
            return profile

        gpu, index = self._supply.gpu, self._config.device.gpu_index
        setting: dict[str, object] = {
            "device": ground.device,
            "partition": [workload.partition.kind, ground.units],
            "neighbours": sorted(self._supply.capacities[other].units for other in neighbours),
            "driver": gpu and gpu.driver_version,
            "power_mode": None if index is None else await asyncio.to_thread(power_mode, index),
            "mechanism": [workload.execution.launch, workload.execution.pausing],
        }
        times = await self._profiler.back_to_back(workload)
        profile = replace(profile, ground=ground, back_to_back=times)
        saved = await asyncio.to_thread(self._store.find, self._keys[name], setting)
        if saved and saved.after_idle and _still_true(saved, profile):
            log.info("%s: using its saved profile", name)
            profile = replace(profile, after_idle=saved.after_idle, contended=saved.contended)
        elif config.critical:
            log.info("%s: profiling", name)
            profile = replace(profile, after_idle=await self._profiler.after_idle(workload))
            if neighbours:
                profile = replace(profile, contended=await self._contended(name, placement))
        await asyncio.to_thread(self._store.save, self._keys[name], config.model, setting, profile)
        workload.profile = profile
        return profile

    async def _contended(
        self, name: str, placement: Mapping[str, str], *, as_twin: bool = False
    ) -> Times:
        neighbours = self._supply.neighbours(placement[name])
        loaded = await self._load(placement, neighbours, twin=name if as_twin else "")
        aggressors = [loaded[_aggressor_on(other)] for other in neighbours]
        return await self._profiler.beside(loaded[_twin_of(name) if as_twin else name], aggressors)


def _with_inner_states(config: Config, models: Mapping[str, Workload]) -> Config:
    """What a run changes in a model is served as `state` is."""
    workloads = dict(config.workloads)
    for name in workloads.keys() & models.keys():
        try:
            workloads[name] = workloads[name].with_inner_state(inner := models[name].inner_state)
        except ValueError as error:
            raise ScheddError(
                f"workloads.{name}: it keeps a state in {', '.join(inner)}, and {error}"
            ) from None
    return config.model_copy(update={"workloads": workloads})


def _twin_of(name: str) -> str:
    return f"(a copy of {name})"


def _aggressor_on(partition: str) -> str:
    return f"(memory traffic on {partition})"


def _still_true(saved: Profile, fresh: Profile) -> bool:
    then_ms, now_ms = saved.back_to_back.typical_ms, fresh.back_to_back.typical_ms
    return (
        saved.fingerprint == fresh.fingerprint
        and abs(now_ms - then_ms) <= _STILL_TRUE * then_ms + 0.1
    )
