"""What admission granted a workload, in the form in which the dispatcher enforces it."""

from dataclasses import dataclass

from schedd.admission.decision import Admission
from schedd.config import WorkloadConfig
from schedd.policies.base import Traits
from schedd.scheduler.allowance import Allowance


@dataclass(frozen=True)
class Terms:
    config: WorkloadConfig
    traits: Traits
    gated: bool = True
    slack_ns: float = 0  # how long a job may wait for its turn, and still be on time
    solo_ns: float = 0
    job_bytes: float = 0
    allowances: tuple[Allowance, ...] = ()


def trial_terms(name: str) -> Terms:
    """While it is profiled, a workload goes after critical work and before the rest."""
    config = WorkloadConfig.model_construct(priority=2**62, weight=1e9)
    return Terms(config, config.traits(f"{name} (trial)"))


def terms_of(admission: Admission) -> dict[str, Terms]:
    config, ledger, demands = admission.config, admission.ledger, admission.admitted
    pools = {
        capacity.pool: Allowance(spare)
        for name, capacity in admission.supply.capacities.items()
        if (spare := ledger.spare_gbps(name)) is not None
    }
    traits = {
        name: demand.config.traits(name)._replace(
            process=hash(demand.process), threads=demand.residency[0] or None
        )
        for name, demand in demands.items()
    }
    terms = {}
    for name, demand in demands.items():
        workload, policy = demand.config, config.policy_of(demand.partition)
        allowances = []
        if workload.kind == "model" and not workload.critical:
            allowances += [Allowance(workload.bandwidth_gbps)] if workload.bandwidth_gbps else []
            allowances += [pools[demand.capacity.pool]] if demand.capacity.pool in pools else []
        interrupted = any(
            policy.interrupts(traits[rival.name], traits[name])
            for rival in ledger.rivals(demand.partition)
            if rival.name != name
        )
        solo_ms = demand.times(contended=False).typical_ms
        response = ledger.response(demand)
        # A job that looks early because the one before it was held up has used no overhead.
        needs_ms = response.total_ms - ledger.overhead_ms if response else solo_ms
        slack_ms = (workload.deadline_ms or 0) - needs_ms
        # A pool alone is worth gates only if this workload could drain it.
        drains = any(demand.job_bytes / (solo_ms * 1e6) > each.gbps for each in allowances)
        terms[name] = Terms(
            workload,
            traits[name],
            gated=interrupted or drains,
            slack_ns=max(0, slack_ms) * 1e6,
            solo_ns=solo_ms * 1e6,
            job_bytes=demand.job_bytes,
            allowances=tuple(allowances),
        )
    return terms
