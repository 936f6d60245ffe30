"""Decides which workloads run and where, and tells a refused one what would pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from schedd.admission.demand import Demand
from schedd.admission.modes import demands_in, first_problem, in_mode
from schedd.admission.roofline import Estimate
from schedd.admission.schedulability import Schedulability
from schedd.admission.supply import Supply
from schedd.config import Config
from schedd.devices.partitions.layout import fixed_partition

_SEARCH_RANGE = 1e4
_SEARCH_STEPS = 16


@dataclass(frozen=True)
class Refusal:
    reason: str
    suggestions: Sequence[str] = ()

    def __str__(self) -> str:
        changes = ", or ".join(self.suggestions)
        return f"{self.reason}. It would pass with {changes}" if changes else self.reason


@dataclass(frozen=True)
class Admission:
    config: Config
    supply: Supply
    admitted: Mapping[str, Demand]
    refused: Mapping[str, Refusal]
    estimates: Mapping[str, Estimate] = field(default_factory=dict)  # of those taken at a floor
    modes: Mapping[str, Mapping[str, Demand]] = field(default_factory=dict)  # `admitted`, in each

    def by_mode(self) -> "dict[str | None, Admission]":
        """Only these have an `analysis` that means anything. Without modes, it is one, as None."""
        return {
            name: replace(self, config=self.config.in_mode(name), admitted=demands, modes={})
            for name, demands in self.modes.items()
        } or {None: self}

    @property
    def analysis(self) -> Schedulability:
        demands = list(self.admitted.values())
        return Schedulability(self.config, self.supply, demands, self.config.admission.headroom)

    @property
    def placement(self) -> dict[str, str]:
        return {name: demand.partition for name, demand in self.admitted.items()}

    @property
    def blocked(self) -> str | None:
        """The refusals of workloads that lack `required = false`."""
        problems = (
            f"workloads.{name}: refused. {refusal}"
            for name, refusal in self.refused.items()
            if self.config.workloads[name].required
        )
        return "\n".join(problems) or None


def admit(
    config: Config,
    supply: Supply,
    options: Mapping[str, Sequence[Demand]],
    unfit: Mapping[str, str],
) -> Admission:
    """`options` gives each workload's demand on each partition, the preferred one first. `unfit`
    gives the reason for each of the others.

    Workloads are taken one at a time, and one is refused if it would break any taken before it,
    in any mode.
    """
    admitted: dict[str, Demand] = {}
    refused = {name: Refusal(reason) for name, reason in unfit.items()}
    partitions = supply.partitions

    modes = [config.in_mode(name) for name in config.modes] or [config]

    def problem(mode: Config, demand: Demand) -> str | None:
        others = (in_mode(other, mode) for other in admitted.values())
        return first_problem(mode, supply, [*others, demand])

    def broken_mode(demand: Demand) -> Config | None:
        return next((mode for mode in modes if problem(mode, in_mode(demand, mode))), None)

    def refusal(demand: Demand, mode: Config) -> Refusal:
        name, there = demand.name, in_mode(demand, mode)
        homes = [] if demand.config.graphics else options[name]
        changes = [f'partition = "{d.partition}"' for d in homes if not broken_mode(d)]
        is_named = mode.mode is not None and name in mode.modes[mode.mode].workloads
        table = f" in modes.{mode.mode}.workloads.{name}" * is_named
        changes = _suggestions(there, changes, table, lambda changed: not problem(mode, changed))
        where = f"in mode {mode.mode}, " * bool(mode.mode)
        return Refusal(f"{where}{problem(mode, there)}", changes)

    def order(name: str) -> tuple[object, ...]:
        workload = config.workloads[name]
        movable = fixed_partition(name, config, partitions) is None
        rank = config.policy_of(options[name][0].partition).rank(workload.traits(name))
        return not workload.required, not workload.critical, movable, rank

    for name in sorted(options, key=order):
        fixed = fixed_partition(name, config, partitions)
        allowed = [demand for demand in options[name] if fixed in (None, demand.partition)]
        if chosen := next((demand for demand in allowed if not broken_mode(demand)), None):
            admitted[name] = chosen
        else:
            refused[name] = refusal(allowed[0], broken_mode(allowed[0]) or config)
    in_order = {name: admitted[name] for name in config.workloads if name in admitted}
    by_mode = {m.mode: demands_in(m, supply, in_order.values()) for m in modes if m.mode}
    return Admission(config, supply, in_order, refused, modes=by_mode)


def _suggestions(
    demand: Demand, moves: Sequence[str], table: str, fits: Callable[[Demand], bool]
) -> list[str]:
    """`table` says where a rate or a deadline goes, if not with the workload's other keys."""
    config, changes = demand.config, list(moves)

    def passes_with(key: str, value: float) -> bool:
        return fits(demand.with_config(**{key: value}))

    for key, factor in (("rate_hz", 1 / _SEARCH_RANGE), ("deadline_ms", _SEARCH_RANGE)):
        given = getattr(config, key) if config.critical else None
        if given and (value := _nearest(given, given * factor, partial(passes_with, key))):
            changes.append(f"{key} = {value:g}{table}")
    if config.via == "mqtt" and fits(demand.with_config(via="socket")):
        changes.append('via = "socket"')
    if fewer := next((n for n in range(config.sources - 1, 0, -1) if passes_with("sources", n)), 0):
        changes.append(f"sources = {fewer}")
    if not changes and config.critical and (rate_hz := config.rate_hz) and config.deadline_ms:
        periods = config.deadline_ms * rate_hz

        def slower(rate_hz: float) -> dict[str, float]:
            return {"rate_hz": rate_hz, "deadline_ms": float(f"{periods / rate_hz:.3g}")}

        lowest = rate_hz / _SEARCH_RANGE
        if rate := _nearest(rate_hz, lowest, lambda hz: fits(demand.with_config(**slower(hz)))):
            changes.append(
                " and ".join(f"{key} = {n:g}" for key, n in slower(rate).items()) + table
            )
    return changes or ["a smaller model, a shorter kernel or fewer other workloads"]


def _nearest(failing: float, passing: float, passes: Callable[[float], bool]) -> float | None:
    """The value nearest to `failing` that passes, to three digits."""
    if not passes(passing):
        return None
    for _ in range(_SEARCH_STEPS):
        middle = float(f"{math.sqrt(failing * passing):.3g}")
        failing, passing = (failing, middle) if passes(middle) else (middle, passing)
    return passing
