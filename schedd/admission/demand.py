"""What a workload asks of the partition that it is put on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import msgspec

from schedd.admission.profile import CONTEXT_BYTES, GATED_BLOCKING_MS, MIB, Profile, Times
from schedd.admission.residency import resident_threads
from schedd.admission.supply import Capacity, Supply
from schedd.config import WorkloadConfig
from schedd.devices.partitions.layout import process_of

DISPATCH_MS = 0.3  # to hand a job to a worker and back, which a measured time includes
# Outside the mode a workload only keeps its memory, or else may also finish a job that has started.
Role: TypeAlias = Literal["active", "finishing", "loaded"]


@dataclass(frozen=True)
class Demand:
    name: str
    config: WorkloadConfig
    supply: Supply
    partition: str
    profile: Profile
    observed_ms: float = 0  # what its jobs take now, which counts if it is more
    observed_overhead_ms: float = 0  # likewise, for their way in and out
    role: Role = "active"

    @property
    def capacity(self) -> Capacity:
        return self.supply.capacities[self.partition]

    @property
    def process(self) -> object:
        return process_of(self.name, self.config, self.capacity.partition)

    @property
    def jobs_per_s(self) -> float:
        """Background work reserves nothing."""
        return self.config.sources * (self.config.rate_hz or 0) * self.config.critical

    def times(self, *, contended: bool, idle: bool = True) -> Times:
        period_ms = self.config.period_ms if self.config.critical and idle else 0
        times = self.profile.at_pace(period_ms, contended=contended)
        return Times(times.typical_ms, max(times.high_ms, self.observed_ms))

    @property
    def job_bytes(self) -> float:
        """The estimate, unless that is more than could have been moved in a measured run."""
        bandwidth, profile = self.capacity.domain.bandwidth_gbps, self.profile
        most = bandwidth.value * 1e6 * profile.back_to_back.typical_ms if bandwidth else math.inf
        return min(profile.off_chip_bytes, most)

    @property
    def reserved_gbps(self) -> float:
        if self.config.kind == "external":
            return self.config.bandwidth_gbps or 0
        return self.jobs_per_s * self.job_bytes / 1e9

    @cached_property
    def residency(self) -> tuple[int, float]:
        """The most threads that it has resident, and their mean over a run. Unknown means all."""
        gpu, capacity = self.supply.gpu, self.capacity
        if gpu is None or self.profile.threads or not self.profile.kernels:
            threads = min(self.profile.threads or capacity.threads, capacity.threads)
            return threads, threads
        kernels = [(resident_threads(gpu, capacity.units, k), ms) for k, ms in self.profile.kernels]
        peak, total_ms = max(threads for threads, _ in kernels), sum(ms for _, ms in kernels)
        return peak, sum(threads * ms for threads, ms in kernels) / total_ms if total_ms else peak

    def with_config(self, **changes: object) -> "Demand":
        return replace(self, config=self.config.model_copy(update=changes))


def declared_profile(
    config: WorkloadConfig, capacity: Capacity, known: Profile | None
) -> Profile | None:
    """What the config declares, over whatever else is `known`."""
    if config.kind == "external":
        return Profile(
            origin="declared",
            back_to_back=Times(config.run_ms or 0, config.run_ms or 0),
            blocking_ms=GATED_BLOCKING_MS if config.is_program else None,
            memory_bytes=round((config.memory_mib or 0) * MIB),
        )
    if (declared := config.profile) is None:
        return known
    traffic = round((declared.traffic_mib or 0) * MIB)
    bandwidth = capacity.domain.bandwidth_gbps
    roofline_ms = traffic / (bandwidth.value * 1e6) if bandwidth else 0
    run_ms = max(declared.run_ms, roofline_ms) + DISPATCH_MS
    base = known or Profile(
        origin="declared",
        back_to_back=Times(0, 0),
        blocking_ms=GATED_BLOCKING_MS,
        context_bytes=CONTEXT_BYTES if capacity.threads else 0,
    )
    return msgspec.structs.replace(
        base,
        origin="declared",
        back_to_back=Times(run_ms, run_ms),
        after_idle={},
        contended=None,
        rivals=0,
        # No declaration gives gates to a model that was found to have none.
        blocking_ms=base.blocking_ms and (declared.blocking_ms or base.blocking_ms),
        threads=declared.threads,
        requested_bytes=traffic or base.requested_bytes,
        off_chip_bytes=traffic or base.off_chip_bytes,
        flops=round(declared.gflop * 1e9) if declared.gflop else base.flops,
        memory_bytes=round((declared.memory_mib or 0) * MIB) or base.memory_bytes,
    )
