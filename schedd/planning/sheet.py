"""An admission, laid out for people and as JSON. Pure."""

from collections.abc import Iterator
from typing import Any

import msgspec

from schedd.budgets.admission import Admission
from schedd.budgets.demand import Demand
from schedd.budgets.ledger import Use, explain
from schedd.budgets.profile import MIB

_BAR = 20


def as_json(admission: Admission) -> dict[str, Any]:
    config, ledger = admission.config, admission.ledger
    partitions = {
        name: {
            "kind": capacity.partition.kind,
            "cores" if capacity.partition.cores else "sms": capacity.units,
            "policy": config.policy_name(name),
            "isolates": capacity.partition.isolates,
            "spare_bandwidth_gbps": ledger.spare_gbps(name),
            "budgets": {
                use.budget: {**use._asdict(), "terms": dict(use.terms)} for use in ledger.uses(name)
            },
        }
        for name, capacity in admission.supply.capacities.items()
    }

    def verdict(name: str) -> dict[str, Any]:
        if refusal := admission.refused.get(name):
            return {"admitted": False, "reason": refusal.reason, "ways_out": refusal.ways_out}
        demand = admission.admitted[name]
        response = ledger.response(demand)
        return {
            "admitted": True,
            "partition": demand.partition,
            "predicted_ms": response and response.total_ms,
            "arithmetic": response and explain(response),
            "resident_threads": demand.residency[0],
            "profile": msgspec.to_builtins(demand.profile),
        }

    return {
        "ok": not admission.blocked,
        "device": admission.supply.device_name,
        "partitions": partitions,
        "workloads": {name: verdict(name) for name in config.workloads},
    }


def as_text(admission: Admission) -> Iterator[str]:
    config, ledger = admission.config, admission.ledger
    yield f"{admission.supply.device_name}, headroom {config.admission.headroom:.0%}"
    for name, capacity in admission.supply.capacities.items():
        partition = capacity.partition
        facts = [
            partition.instance.profile if partition.instance else partition.kind,
            f"{capacity.units} {'cores' if partition.cores else 'SMs'}",
            f"policy {config.policy_name(name)}",
            *([f"isolates {', '.join(partition.isolates)}"] if partition.isolates else []),
        ]
        yield f"\npartition {name}: {'; '.join(facts)}"
        pooled = ("bandwidth", "memory") if admission.supply.neighbours(name) else ()
        for use in ledger.uses(name):
            yield _bar(use) + (", shared" if use.budget in pooled else "")
    for name, workload in config.workloads.items():
        if refusal := admission.refused.get(name):
            yield f"\n{name}: {'REFUSED' if workload.required else 'left out'}\n  {refusal.reason}"
            yield from (f"  would pass with {way}" for way in refusal.ways_out)
            continue
        demand = admission.admitted[name]
        yield f"\n{name}: admitted on {demand.partition}, {workload.class_}\n  {_cost(demand)}"
        if response := ledger.response(demand):
            yield f"  worst latency {explain(response)}, due in {workload.deadline_ms:g} ms"
        elif workload.critical:
            yield f"  the {config.policy_name(demand.partition)} policy promises no latency"
        elif caps := [
            n for n in (workload.bandwidth_gbps, ledger.spare_gbps(demand.partition)) if n
        ]:
            yield f"  may use {min(caps):.4g} GB/s"


def _bar(use: Use) -> str:
    filled = round(_BAR * use.used / use.limit)
    amounts = f"{use.used:,.1f} of {use.limit:,.1f} {use.unit}"
    origin = "" if use.budget == "time" else f" ({use.origin})"
    return f"  {use.budget:10}[{'#' * filled:.<{_BAR}}] {amounts}{origin}"


def _cost(demand: Demand) -> str:
    profile = demand.profile
    parts = [f"{profile.back_to_back.typical_ms:.3g} ms a job"]
    if profile.after_idle:
        parts.append(f"{max(t.typical_ms for t in profile.after_idle.values()):.3g} after idling")
    if profile.contended:
        parts.append(f"{profile.contended.typical_ms:.3g} beside memory traffic")
    parts.append(
        f"pauses in {profile.blocking_ms:.3g} ms" if profile.blocking_ms else "cannot pause"
    )
    if profile.off_chip_bytes:
        parts.append(f"about {profile.off_chip_bytes / MIB:,.1f} MiB off chip")
    if profile.flops:
        parts.append(f"{profile.flops / 1e9:.3g} GFLOP")
    scaled = profile.origin == "estimate"
    return f"{'ESTIMATE, scaled from elsewhere' if scaled else profile.origin}: {', '.join(parts)}"
