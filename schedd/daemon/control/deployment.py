"""The workloads in force, and how their promises stand in one mode."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec

from schedd.admission.decision import Admission
from schedd.admission.demand import Demand
from schedd.admission.profile import Profile
from schedd.admission.response_time import Response
from schedd.admission.schedulability import Schedulability, lateness
from schedd.admission.time_slicing import alone_ms, profile_alone
from schedd.daemon.control.occupants import Occupants
from schedd.daemon.workers.manager import WorkerManager
from schedd.devices.partitions.layout import Partition
from schedd.scheduler.workload import Workload

log = logging.getLogger(__name__)
_WORTH_A_STATUS = 0.1  # a change in a prediction, as a share of it
_Responses = list[tuple[Demand, Response | None]]


class _Conditions(NamedTuple):
    """How things differ from what was admitted."""

    observed_ms: dict[str, float]  # run times that have outgrown their profiles
    blocking_ms: dict[str, float | None]  # of attached programs
    unmanaged: dict[str, int]  # busy processes, by partition
    rivals: dict[str, int]  # those, and programs that cannot be preempted
    over_mqtt: set[str]  # workloads that were promised that way, or whose jobs come by it
    overhead_ms: dict[str, float]  # of those whose jobs come too slowly for their promise


class Deployment:
    def __init__(
        self,
        admission: Admission,
        workloads: Mapping[str, Workload],
        profiles: Mapping[Workload, Profile],
        workers: WorkerManager,
    ) -> None:
        self.admission, self.config, self.workloads = admission, admission.config, workloads
        self.is_quarantined, self.restarts = workers.is_quarantined, workers.restarts
        self._profiles = {w: profiles[w] for w in workloads.values() if w in profiles}
        self.occupants = Occupants()
        self._conditions = _Conditions({}, {}, {}, {}, set(), {})
        self.promises: dict[str, Response] = {}  # as they were made
        analysis, responses = self._analyse(self._conditions)
        self._adopt(analysis, responses)
        self.promises = {d.name: response for d, response in responses if response}
        self.socket_only = {
            d.name: why
            for d, response in responses
            if (why := analysis.why_socket_only(d, response))
        }
        self._announced_ms = self.predicted_ms

    def relocate(self, partitions: Mapping[str, Partition]) -> None:
        """The same layout, made again."""
        supply = self.admission.supply
        capacities = {n: replace(c, partition=partitions[n]) for n, c in supply.capacities.items()}
        self.admission = replace(self.admission, supply=replace(supply, capacities=capacities))

    async def recheck_admission(self, occupants: Occupants) -> bool:
        """Repeats the analysis for what jobs, programs and unmanaged processes take now.

        True if the status should say so.
        """
        shown, broken = self.occupants.shown, self.violations.keys()
        before, now = self._conditions, self._conditions_beside(occupants)
        if now != before:
            self._adopt(*await asyncio.to_thread(self._analyse, now))
        self._conditions, self.occupants = now, occupants
        if self.violations.keys() != broken:
            log.warning("%s", "; ".join(self.violations.values()) or "every promise holds again")
        elif (
            shown == occupants.shown
            and (now.blocking_ms, now.unmanaged) == (before.blocking_ms, before.unmanaged)
            and all(  # run times wander, and each status goes to every client
                math.isclose(ms, self._announced_ms[name], rel_tol=_WORTH_A_STATUS)
                for name, ms in self.predicted_ms.items()
            )
        ):
            return False
        self._announced_ms = self.predicted_ms
        return True

    def slowdown(self, workload: Workload) -> float | None:
        """Its recent run time against that which was profiled, alone and at the same pace."""
        if workload not in self._profiles:
            return None
        config = workload.reservation.config
        solo = self._profiles[workload].at_pace(
            config.period_ms if config.critical else 0, contended=False
        )
        return workload.runs.typical_ns / 1e6 / solo.typical_ms

    def _conditions_beside(self, occupants: Occupants) -> _Conditions:
        demands, partitions = self.admission.admitted, self.admission.supply.capacities
        blocking_ms = {
            name: workload.model.execution.blocking_ms
            for name, workload in self.workloads.items()
            if demands[name].config.is_program and workload.executor and workload.model.execution
        }
        unmanaged = {name: busy for name in partitions if (busy := occupants.busy_on(name))}
        rivals = Counter(unmanaged)
        if unpausable := {name for name, ms in blocking_ms.items() if ms is None}:
            for partition in partitions:
                here = self.admission.analysis.interferers(partition)
                rivals[partition] += sum(demand.name in unpausable for demand in here)
        observed_ms = {}
        for name, workload in self.workloads.items():
            # Its runs include the time slices, which the analysis adds.
            typical_ms = alone_ms(workload.runs.typical_ns / 1e6, rivals[workload.partition])
            profiled_ms = _as_charged(demands[name], rivals).times(contended=False).high_ms
            allowed_ms = profiled_ms * (1 + self.config.admission.headroom)
            counts = demands[name].config.model and demands[name].role == "active"
            if counts and (rounded := float(f"{typical_ms:.2g}")) > allowed_ms:
                observed_ms[name] = rounded
        return _Conditions(observed_ms, blocking_ms, unmanaged, +rivals, *self._ways_in())

    def _ways_in(self) -> tuple[set[str], dict[str, float]]:
        over_mqtt, overhead_ms, overheads = set(), {}, self.admission.supply.overheads
        for name, response in self.promises.items():
            arrivals = self.workloads[name].waiting.arrivals
            if "mqtt" in (way := arrivals.slowest_way, response.way):
                over_mqtt.add(name)
            # The way back cannot be seen from here, and is taken to be as it was measured.
            seen_ms = float(f"{arrivals.typical_ms + overheads[way].value / 2:.2g}")
            spare_ms = (self.config.workloads[name].deadline_ms or 0) - response.total_ms
            if seen_ms > max(overheads[response.way].value + spare_ms, overheads[way].value):
                overhead_ms[name] = seen_ms
        return over_mqtt, overhead_ms

    def _analyse(self, now: _Conditions) -> tuple[Schedulability, _Responses]:
        """Headroom is there to be used up, so a promise holds as long as it would without any."""
        demands = []
        for name, demand in self.admission.admitted.items():
            profile = _as_charged(demand, now.rivals).profile
            if name in now.blocking_ms:
                profile = msgspec.structs.replace(profile, blocking_ms=now.blocking_ms[name])
            demands.append(
                replace(
                    demand.with_config(via="mqtt") if name in now.over_mqtt else demand,
                    profile=profile,
                    observed_ms=now.observed_ms.get(name, 0),
                    observed_overhead_ms=now.overhead_ms.get(name, 0),
                )
            )
        config, supply = self.config, self.admission.supply
        for headroom in [0] if now.observed_ms else [config.admission.headroom, 0]:
            analysis = Schedulability(config, supply, demands, headroom, now.unmanaged)
            responses = [(demand, analysis.response(demand)) for demand in demands]
            if not any(lateness(*each) for each in responses):
                break
        return analysis, responses

    def _adopt(self, analysis: Schedulability, responses: _Responses) -> None:
        self.uses = {name: analysis.uses(name) for name in self.admission.supply.capacities}
        self.predicted_ms = {d.name: response.total_ms for d, response in responses if response}
        self.violations = {
            d.name: late for d, response in responses if (late := lateness(d, response))
        }


def _as_charged(demand: Demand, rivals: Mapping[str, int]) -> Demand:
    """Time slices that are in its profile must not count twice."""
    if demand.profile.rivals and rivals.get(demand.partition):
        return replace(demand, profile=profile_alone(demand.profile))
    return demand
