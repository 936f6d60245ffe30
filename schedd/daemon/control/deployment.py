"""The workloads in force, and how their promises stand."""

from collections.abc import Mapping
from dataclasses import replace

from schedd.admission.decision import Admission
from schedd.admission.profile import Profile
from schedd.admission.schedulability import Schedulability, lateness
from schedd.daemon.workers.manager import WorkerManager
from schedd.devices.partitions.layout import Partition
from schedd.scheduler.workload import Workload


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
        self._observed_ms: dict[str, float] = {}
        self._recompute(admission.analysis)

    def relocate(self, partitions: Mapping[str, Partition]) -> None:
        """The same layout, made again."""
        supply = self.admission.supply
        capacities = {n: replace(c, partition=partitions[n]) for n, c in supply.capacities.items()}
        self.admission = replace(self.admission, supply=replace(supply, capacities=capacities))

    def recheck_admission(self) -> bool:
        """Repeats the analysis with the times that jobs take now. True if `violations` changed.

        Headroom is there to be used up, so a promise holds for as long as it would without any.
        """
        demands = self.admission.admitted
        observed_ms = {
            name: typical_ms
            for name, workload in self.workloads.items()
            if (typical_ms := float(f"{workload.runs.typical_ns / 1e6:.2g}"))
            > demands[name].times(contended=False).high_ms * (1 + self.config.admission.headroom)
            and workload.model.execution
        }
        if observed_ms == self._observed_ms:
            return False
        self._observed_ms, before = observed_ms, self.violations
        now = [replace(d, observed_ms=observed_ms.get(name, 0)) for name, d in demands.items()]
        if observed_ms:
            self._recompute(Schedulability(self.config, self.admission.supply, now, headroom=0))
        else:
            self._recompute(self.admission.analysis)
        return self.violations.keys() != before.keys()

    def slowdown(self, workload: Workload) -> float | None:
        """Its recent run time against that which was profiled, alone and at the same pace."""
        if workload not in self._profiles:
            return None
        config = workload.reservation.config
        solo = self._profiles[workload].at_pace(
            config.period_ms if config.critical else 0, contended=False
        )
        return workload.runs.typical_ns / 1e6 / solo.typical_ms

    def _recompute(self, analysis: Schedulability) -> None:
        self.uses = {name: analysis.uses(name) for name in self.admission.supply.capacities}
        responses = [(demand, analysis.response(demand)) for demand in analysis.demands]
        self.predicted_ms = {d.name: response.total_ms for d, response in responses if response}
        self.violations = {
            d.name: late for d, response in responses if (late := lateness(d, response))
        }
