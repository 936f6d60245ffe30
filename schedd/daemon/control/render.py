"""An admission, laid out for people and as JSON. Pure."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from schedd.admission.decision import Admission
from schedd.admission.demand import Demand
from schedd.admission.overhead import BY
from schedd.admission.profile import CONTEXT_BYTES, MIB
from schedd.admission.schedulability import BudgetUsage, explain
from schedd.daemon.control import render_estimate

_BAR = 20
_SCALED = "ESTIMATE, scaled from elsewhere"
_WHILE_INACTIVE = {
    "finishing": "it keeps its memory, and a job that has started may finish in the background",
    "loaded": "it keeps its memory, and a switch to this mode waits for a job that has started",
    "program": "it keeps its memory, and its program is paused",
}


def as_json(admission: Admission, warnings: Sequence[str] = ()) -> dict[str, Any]:
    """With modes, the budgets and verdicts at the top are those of the mode at start."""
    modes = {mode: _mode_as_json(each) for mode, each in admission.by_mode().items()}
    start = admission.config.mode
    return {
        "ok": not admission.blocked,
        "device": admission.supply.device_name,
        "overhead_ms": {way: ms._asdict() for way, ms in admission.supply.overheads.items()},
        "estimated": list(admission.estimates),
        "warnings": [*warnings, *render_estimate.caveat(admission)],
        **modes[start],
        **({"mode": start, "modes": modes} if start else {}),
    }


def _mode_as_json(admission: Admission) -> dict[str, Any]:
    config, analysis = admission.config, admission.analysis
    partitions = {
        name: {
            "kind": capacity.partition.kind,
            "cores" if capacity.partition.cores else "sms": capacity.units,
            "policy": config.policy_name(name),
            "isolates": capacity.partition.isolates,
            "spare_bandwidth_gbps": analysis.spare_gbps(name),
            "budgets": {
                use.budget: {**use._asdict(), "terms": dict(use.terms)}
                for use in analysis.uses(name)
            },
        }
        for name, capacity in admission.supply.capacities.items()
    }

    def verdict(name: str) -> dict[str, Any]:
        if name in admission.estimates:
            return render_estimate.as_json(admission, name)
        if refusal := admission.refused.get(name):
            return {"admitted": False, "reason": refusal.reason, "ways_out": refusal.suggestions}
        demand = admission.admitted[name]
        response = analysis.response(demand)
        return {
            "admitted": True,
            "partition": demand.partition,
            "predicted_ms": response and response.total_ms,
            "promised_via": response and response.way,
            "arithmetic": response and explain(response),
            "resident_threads": demand.residency[0],
            "profile": msgspec.to_builtins(demand.profile),
            "origins": {figure: origin for figure, (origin, _) in _costs(demand).items()},
        }

    verdicts = {
        name: verdict(name) | ({} if config.is_active(name) else {"inactive": True})
        for name in config.workloads
    }
    return {"partitions": partitions, "workloads": verdicts}


def as_text(admission: Admission, warnings: Sequence[str] = ()) -> Iterator[str]:
    config = admission.config
    yield f"{admission.supply.device_name}, headroom {config.admission.headroom:.0%}"
    if any(workload.critical for workload in config.workloads.values()):
        overheads = admission.supply.overheads.items()
        each_way = (f"{ms:.3g} ms {BY[way]} ({origin})" for way, (ms, origin) in overheads)
        yield f"overhead {', '.join(each_way)}"
    for mode, each in admission.by_mode().items():
        if mode:
            yield f"\n== mode {mode}{', the one at start' * (mode == config.mode)} =="
        yield from _mode_as_text(each)
    for warning in (*warnings, *render_estimate.caveat(admission)):
        yield f"\nwarning: {warning}"


def _mode_as_text(admission: Admission) -> Iterator[str]:
    config, analysis = admission.config, admission.analysis
    for name, capacity in admission.supply.capacities.items():
        partition = capacity.partition
        facts = [
            partition.instance.profile if partition.instance else partition.kind,
            f"{capacity.units} {'cores' if partition.cores else 'SMs'}",
            f"policy {config.policy_name(name)}",
            *([f"isolates {', '.join(partition.isolates)}"] if partition.isolates else []),
        ]
        yield f"\npartition {name}: {'; '.join(facts)}"
        sharing = ("bandwidth", "memory") if admission.supply.neighbours(name) else ()
        for use in analysis.uses(name):
            yield _bar(use) + (", shared" if use.budget in sharing else "")
    for name, workload in config.workloads.items():
        if not config.is_active(name) and name in admission.admitted:
            yield f"\n{name}: inactive\n  {_WHILE_INACTIVE[_role_of(admission.admitted[name])]}"
            continue
        if name in admission.estimates:
            yield from render_estimate.as_text(admission, name)
            continue
        if refusal := admission.refused.get(name):
            yield f"\n{name}: {'REFUSED' if workload.required else 'left out'}\n  {refusal.reason}"
            yield from (f"  would pass with {change}" for change in refusal.suggestions)
            continue
        demand = admission.admitted[name]
        yield f"\n{name}: admitted on {demand.partition}, {workload.class_}"
        yield from _by_origin(demand)
        if workload.rate_hz and not workload.critical:
            yield '  its rate_hz is not promised without class = "critical"'
        if response := analysis.response(demand):
            yield f"  worst latency {explain(response)}, due in {workload.deadline_ms:g} ms"
            if why := analysis.why_socket_only(demand, response):
                yield f"  {why}"
        elif workload.critical:
            yield f"  the {config.policy_name(demand.partition)} policy promises no latency"
        elif workload.is_program:
            yield "  a running daemon charges it the blocking time that it measures"
        elif caps := [
            n for n in (workload.bandwidth_gbps, analysis.spare_gbps(demand.partition)) if n
        ]:
            yield f"  may use {min(caps):.4g} GB/s"


def _role_of(demand: Demand) -> str:
    return "program" if demand.config.is_program else demand.role


def _bar(use: BudgetUsage) -> str:
    filled = round(_BAR * use.used / use.limit)
    amounts = f"{use.used:,.1f} of {use.limit:,.1f} {use.unit}"
    origin = "" if use.budget == "time" else f" ({use.origin})"
    return f"  {use.budget:10}[{'#' * filled:.<{_BAR}}] {amounts}{origin}"


def _costs(demand: Demand) -> dict[str, tuple[str, str]]:
    """Each figure of its profile that the sums use: where it comes from, and its text."""
    profile, config, gpu = demand.profile, demand.config, demand.supply.gpu
    usual: str = _SCALED if profile.origin == "estimate" else profile.origin
    if config.profile or config.is_program:  # the figures that it leaves out
        usual = "profiled" if profile.profiled_on else "assumed"

    def origin(key: str, otherwise: str = usual) -> str:
        return "declared" if getattr(config.profile or config, key, None) else otherwise

    run_ms = profile.back_to_back.typical_ms
    costs = {} if config.is_program else {"run_ms": (origin("run_ms"), f"{run_ms:.3g} ms a job")}
    if config.profile:
        costs["run_ms"] = "declared", f"{config.profile.run_ms:g} ms a job"
        costs["added_ms"] = "assumed", f"{run_ms:.3g} ms with hand-over and traffic"
    if profile.after_idle:
        idle_ms = max(times.typical_ms for times in profile.after_idle.values())
        costs["after_idle"] = usual, f"{idle_ms:.3g} after idling"
    if profile.contended:
        costs["contended"] = usual, f"{profile.contended.typical_ms:.3g} beside memory traffic"
    if profile.blocking_ms:  # on the CPU, the time that a signal takes is never measured
        found = origin("blocking_ms", usual if gpu else "assumed")
        costs["blocking_ms"] = found, f"pauses in {profile.blocking_ms:.3g} ms"
    else:
        costs["blocking_ms"] = usual, "cannot pause"
    memory = origin("memory_mib", usual if profile.profiled_on else "assumed")
    costs["memory_mib"] = memory, f"{profile.memory_bytes / MIB:,.0f} MiB of memory"
    if profile.context_bytes == CONTEXT_BYTES:
        costs["context_mib"] = "assumed", f"{CONTEXT_BYTES // MIB} MiB for its context"
    if profile.off_chip_bytes:
        traffic = f"{profile.off_chip_bytes / MIB:,.1f} MiB off chip"
        costs["traffic_mib"] = origin("traffic_mib", "estimated"), traffic
    elif config.model and not profile.profiled_on:
        costs["traffic_mib"] = "assumed", "no traffic off chip"
    if profile.flops:
        costs["gflop"] = origin("gflop", "estimated"), f"{profile.flops / 1e9:.3g} GFLOP"
    return costs


def _by_origin(demand: Demand) -> Iterator[str]:
    costs = _costs(demand).values()
    for origin in dict(costs):
        yield f"  {origin}: {', '.join(text for source, text in costs if source == origin)}"
