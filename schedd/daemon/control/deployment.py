"""The workloads in force, and how their promises stand."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from schedd.admission.schedulability import Schedulability, lateness
from schedd.daemon.control.online import AdmissionResult
from schedd.devices.partitions.layout import Partition
from schedd.scheduler.dispatcher import Dispatcher
from schedd.scheduler.holds import Holds
from schedd.scheduler.terms import terms_of
from schedd.scheduler.workload import Workload


class Deployment:
    def __init__(
        self,
        rehearsed: AdmissionResult,
        dispatcher: Dispatcher,
        before: Mapping[str, Workload],
        is_taken_out: Callable[[Workload], bool],
    ) -> None:
        """Puts the admitted terms in force."""
        admission = self.admission = rehearsed.admission
        self.config = admission.config
        self.is_taken_out = is_taken_out
        self.workloads: dict[str, Workload] = {}
        for name, terms in terms_of(admission).items():
            partition = admission.admitted[name].capacity.partition
            workload = rehearsed.models.get(name) or before.get(name)
            if terms.config.kind == "external" and not (
                workload
                and isinstance(workload.executor, Holds)
                and workload.partition.name == partition.name
            ):
                Holds(dispatcher, workload := Workload(name, partition))
            assert workload is not None
            workload.partition = partition
            workload.adopt(terms)
            if (old := before.get(name)) and old is not workload:
                workload.inherit(old)
            self.workloads[name] = workload

        self._observed_ms: dict[str, float] = {}
        self._take_stock(admission.ledger)

    def relocate(self, partitions: Mapping[str, Partition]) -> None:
        """The same layout, made again."""
        supply = self.admission.supply
        capacities = {n: replace(c, partition=partitions[n]) for n, c in supply.capacities.items()}
        self.admission = replace(self.admission, supply=replace(supply, capacities=capacities))
        for workload in self.workloads.values():
            workload.partition = partitions[workload.partition.name]

    def review(self) -> bool:
        """Redoes the sums with the times that jobs take now. True if a promise broke or mended.

        Headroom is there to be used up, so a promise holds for as long as it would without any.
        """
        demands = self.admission.admitted
        observed_ms = {
            name: typical_ms
            for name, workload in self.workloads.items()
            if (typical_ms := float(f"{workload.typical_ns / 1e6:.2g}"))
            > demands[name].times(contended=False).high_ms * (1 + self.config.admission.headroom)
            and workload.execution
        }
        if observed_ms == self._observed_ms:
            return False
        self._observed_ms, before = observed_ms, self.broken
        now = [replace(d, observed_ms=observed_ms.get(name, 0)) for name, d in demands.items()]
        if observed_ms:
            self._take_stock(Schedulability(self.config, self.admission.supply, now, headroom=0))
        else:
            self._take_stock(self.admission.ledger)
        return self.broken.keys() != before.keys()

    def slowdown(self, workload: Workload) -> float | None:
        """Its recent run time against that which was profiled, alone and at the same pace."""
        if workload.profile is None:
            return None
        config = workload.terms.config
        solo = workload.profile.at_pace(config.period_ms if config.critical else 0, contended=False)
        return workload.typical_ns / 1e6 / solo.typical_ms

    def _take_stock(self, ledger: Schedulability) -> None:
        self.uses = {name: ledger.uses(name) for name in self.admission.supply.capacities}
        responses = [(demand, ledger.response(demand)) for demand in ledger.demands]
        self.predicted_ms = {d.name: response.total_ms for d, response in responses if response}
        self.broken = {d.name: late for d, response in responses if (late := lateness(d, response))}
