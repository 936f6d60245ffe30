"""Wanted partitions and present state in, a plan out. Pure."""

from dataclasses import dataclass, replace

from schedd.devices.mig import layout, thor
from schedd.devices.mig.errors import APPLY_AS_ROOT
from schedd.devices.mig.layout import Partitions
from schedd.devices.mig.state import GpuState, Instance, PlacedProfile
from schedd.devices.mig.steps import Step
from schedd.devices.mig.transition import TargetLayout, held_instance, transition
from schedd.errors import ScheddError


@dataclass(frozen=True)
class MigPlan:
    layout: dict[str, PlacedProfile]
    steps: list[Step]
    warnings: list[str]
    # Names the processes that are in the way of the steps.
    blocked: str | None = None
    # Whether the instances are the wanted ones already. Any steps are then only upkeep.
    in_place: bool = False


def plan(state: GpuState, partitions: Partitions | None) -> MigPlan:
    """With None for `partitions`, plans for MIG off. Raises, with the reason, what it refuses."""
    _check_readable(state)
    if partitions is None:
        steps, blocked = transition(state, TargetLayout(enabled=False))
        return MigPlan({}, steps, _unseen_processes(state), blocked)
    _check_splittable(state, partitions)
    if not state.profiles:
        unchecked = (
            f"{state.name} lists its profiles only once MIG mode is on, and schedd has no record "
            "of it: the partitions are checked after that step, which is undone if they do not fit"
        )
        steps, blocked = transition(state, TargetLayout(enabled=True))
        return MigPlan({}, steps, [unchecked], blocked)

    specs = layout.choose_profiles(state, partitions)
    found = layout.match(state, specs)
    wanted = (
        {name: old.placed for name, old in found.items()} if found else layout.place(state, specs)
    )
    target = TargetLayout(enabled=True, instances=tuple(wanted.values()), holder=True)
    warnings = [] if found else _unseen_processes(state)
    if thor.is_thor(state.name):
        warnings += thor.warnings([placed.profile for placed in wanted.values()])
    steps, blocked = transition(state, target)
    if found and blocked:
        # Only the context holder is missing, which is no reason to turn a working layout away.
        warnings.append(f"the keeper is not running, and cannot start while {blocked}")
        steps, blocked = transition(state, replace(target, holder=False))
    return MigPlan(wanted, steps, warnings, blocked, in_place=found is not None)


def plan_rollback(state: GpuState, before: GpuState, *, leave_pending: bool) -> list[Step]:
    was_pending = before.mode is not None and before.mode.pending != before.enabled
    target = TargetLayout(
        enabled=before.enabled,
        instances=tuple(instance.placed for instance in before.instances),
        holder=held_instance(before) is not None,
        leave_pending=leave_pending or was_pending,
    )
    # A busy 2g instance keeps the context holder from starting, but not the instances.
    for attempt in (target, replace(target, holder=False)):
        steps, blocked = transition(state, attempt)
        if not blocked:
            return steps
    raise ScheddError(blocked)


def instances_in_place(state: GpuState, partitions: Partitions) -> dict[str, Instance]:
    _check_readable(state)
    _check_splittable(state, partitions)
    specs = layout.choose_profiles(state, partitions) if state.instances else None
    if specs is None or (found := layout.match(state, specs)) is None:
        present = ", ".join(str(instance.placed) for instance in state.instances) or "no instances"
        raise ScheddError(
            f"the config's MIG layout is not in place ({state.name} has {present}): {APPLY_AS_ROOT}"
        )
    return {
        name: Instance(
            uuid=instance.devices[0].uuid,
            profile=instance.profile.name,
            graphics=instance.profile.graphics,
            own_memory=not thor.is_thor(state.name),
        )
        for name, instance in found.items()
    }


def _check_readable(state: GpuState) -> None:
    if state.unidentified:
        raise ScheddError(
            f"only root can tell the profiles of the MIG instances on {state.name}, and schedd did "
            f"not make them: {APPLY_AS_ROOT} once. It leaves instances that match as they are"
        )


def _check_splittable(state: GpuState, partitions: Partitions) -> None:
    if thor.is_thor(state.name):
        thor.check_release(state)
    if state.mode is None:
        raise ScheddError(
            f'{state.name} has no MIG: set split = "green" to divide its SMs, or "none"'
        )
    if not partitions:
        raise ScheddError(
            'a MIG layout needs split = "mig" and at least one [partitions.NAME] table: '
            "`schedd partition show` lists the profiles"
        )


def _unseen_processes(state: GpuState) -> list[str]:
    return [
        f"the driver does not say what runs on {instance.placed}, so stop its programs yourself"
        for instance in state.instances
        if any(device.processes is None for device in instance.devices)
    ]
