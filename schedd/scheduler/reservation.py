"""What admission granted a workload, in the form in which the scheduler enforces it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from schedd.admission.decision import Admission
from schedd.config import WorkloadConfig
from schedd.devices.partitions.layout import is_confined
from schedd.policies.base import Traits
from schedd.protocol.messages import Failure, Reason
from schedd.scheduler.bandwidth import Limit

_WORTH_GATES_NS = 5e6  # a switch of mode can wait for a critical job that is shorter


@dataclass(frozen=True, slots=True)
class Reservation:
    config: WorkloadConfig
    traits: Traits
    confined: bool = True  # to its partition, which an outside program may not be
    preemptible: bool = True
    slack_ns: float = 0  # how long a job may wait for its release time, and still be on time
    solo_ns: float = 0
    job_bytes: float = 0
    limits: tuple[Limit, ...] = ()
    inactive: Failure | None = None  # for its jobs, if it is outside the mode
    may_finish: bool = False  # outside the mode, a job that has started may go on
    # From the config, which works them out at each use.
    runs_late: bool = field(init=False)
    period_ns: float = field(init=False)  # 0 unless it is critical
    lead_ns: float = field(init=False)

    def __post_init__(self) -> None:
        config = self.config
        object.__setattr__(self, "runs_late", config.runs_late)
        object.__setattr__(self, "period_ns", config.period_ms * 1e6 if config.critical else 0)
        object.__setattr__(self, "lead_ns", config.lead_ms * 1e6 if config.critical else 0)


def for_profiling(name: str) -> Reservation:
    """It goes after critical work and before the rest."""
    config = WorkloadConfig.model_construct(priority=2**62, weight=1e9)
    return Reservation(config, config.traits(f"{name} (trial)"))


def reservations_of(admission: Admission) -> dict[str, Reservation]:
    analysis, demands = admission.analysis, admission.admitted
    domains = {
        capacity.domain: Limit(spare, capacity.domain)
        for name, capacity in admission.supply.capacities.items()
        if (spare := analysis.spare_gbps(name)) is not None
    }
    traits = {
        name: demand.config.traits(name)._replace(
            process=hash(demand.process), threads=demand.residency[0] or None
        )
        for name, demand in demands.items()
    }
    reservations = {}
    for name, demand in demands.items():
        workload = demand.config
        limits = []
        if workload.kind == "model" and not workload.critical:
            limits += [Limit(workload.bandwidth_gbps, name)] if workload.bandwidth_gbps else []
            limits += [domains[demand.capacity.domain]] if demand.capacity.domain in domains else []
        solo_ms = demand.times(contended=False).typical_ms
        response = analysis.response(demand)
        # A job that looks early because the one before it was held up has used no overhead.
        needs_ms = response.total_ms - response.overhead_ms if response else solo_ms
        # A domain alone is worth gates only if this workload could drain it.
        drains = any(demand.job_bytes / (solo_ms * 1e6) > each.gbps for each in limits)
        is_active = demand.role == "active"
        detail = f"{name} is not in mode {admission.config.mode}"
        reservations[name] = Reservation(
            workload if is_active else admission.config.workloads[name],
            traits[name],
            confined=is_confined(workload, demand.capacity.partition),
            preemptible=analysis.is_outranked(demand) or drains,
            slack_ns=max(0, (workload.deadline_ms or 0) - needs_ms) * 1e6,
            solo_ns=solo_ms * 1e6,
            job_bytes=demand.job_bytes,
            limits=tuple(limits),
            inactive=None if is_active else Failure("refused", Reason.INACTIVE, detail),
            may_finish=demand.role == "finishing",
        )
    return reservations


def reservations_by_mode(
    admissions: Mapping[str | None, Admission],
) -> dict[str | None, dict[str, Reservation]]:
    """A job has gates or not from its start, so it gets them if any mode may preempt it."""
    modes = {mode: reservations_of(admission) for mode, admission in admissions.items()}
    gated = {
        name
        for reservations in modes.values()
        for name, each in reservations.items()
        if each.preemptible and (not each.config.critical or each.solo_ns > _WORTH_GATES_NS)
    }
    return {
        mode: {n: replace(r, preemptible=r.preemptible or n in gated) for n, r in own.items()}
        for mode, own in modes.items()
    }
