"""The steps from a GPU's present state to a target, in a safe order. Pure.

A rollback is such a transition too, to the target that the GPU was at before.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from schedd.devices.mig import steps, thor
from schedd.devices.mig.state import GpuInstance, GpuState, PlacedProfile, Process
from schedd.devices.mig.steps import Step


@dataclass(frozen=True)
class TargetLayout:
    enabled: bool
    instances: tuple[PlacedProfile, ...] = ()
    holder: bool = False
    # Otherwise a mode that waits for the next reboot is called off.
    leave_pending: bool = False


# The steps, and the processes that they would disturb, if any. Then they must not be taken.
Transition = tuple[list[Step], str | None]


def transition(state: GpuState, target: TargetLayout) -> Transition:
    if state.mode is None:
        return [], None
    disturbed = [old for old in state.instances if not _survives(old, target)]
    switches = state.enabled != target.enabled
    calls_off = state.mode.pending != target.enabled and not target.leave_pending
    mode = [steps.SetMode(target.enabled)] if switches or calls_off else []
    teardown, build = _teardown(disturbed, target), _build(state, target, disturbed)
    scope = None if switches else tuple(old.placed for old in disturbed)
    if thor.is_thor(state.name):
        return _thor_order(state, target, scope, teardown, mode, build)
    return [*teardown, *mode, *build], in_use(state, scope)


def in_use(
    state: GpuState, scope: Iterable[PlacedProfile] | None, *, desktop: bool = False
) -> str | None:
    """Names the processes on `scope`, or with None on the whole GPU, that a plan does not end.

    With `desktop`, graphics processes are expected to go with it.
    """

    def stays(process: Process) -> bool:
        return process.pid not in state.host.service_pids and not (desktop and process.graphics)

    users = {"the GPU": state.processes} if scope is None else {}
    for instance in state.instances:
        if scope is None or any(placed.is_at(instance.placed) for placed in scope):
            users[str(instance.placed)] = instance.processes
    busy = [
        f"{where} is in use by {names}"
        for where, processes in users.items()
        if (names := ", ".join(map(str, filter(stays, processes))))
    ]
    return f"{'; '.join(busy)}: stop those processes, then run this again" if busy else None


def held_instance(state: GpuState) -> GpuInstance | None:
    for instance in state.instances:
        if any(device.uuid == state.host.holder_uuid for device in instance.devices):
            return instance
    return None


def _survives(old: GpuInstance, target: TargetLayout) -> bool:
    """Whether the target keeps this GPU instance and every compute instance in it."""
    return any(
        new.is_at(old.placed) and Counter(old.placed.compute) <= Counter(new.compute)
        for new in target.instances
    )


def _teardown(disturbed: list[GpuInstance], target: TargetLayout) -> list[Step]:
    teardown: list[Step] = []
    for old in disturbed:
        if old.devices:
            teardown.append(steps.DestroyCompute(old.placed))
        if not any(new.is_at(old.placed) for new in target.instances):
            teardown.append(steps.DestroyInstance(old.placed))
    return teardown


def _build(state: GpuState, target: TargetLayout, disturbed: list[GpuInstance]) -> list[Step]:
    build: list[Step] = []
    # Small instances made first can take the compute slices that a large one needs.
    for placed in sorted(target.instances, key=lambda placed: -placed.profile.sms):
        missing = Counter(placed.compute)
        if (old := state.instance_at(placed)) is None:
            build.append(steps.CreateInstance(placed))
        elif old not in disturbed:
            missing -= Counter(old.placed.compute)
        build += [steps.CreateCompute(placed, n) for n in sorted(missing.elements(), reverse=True)]
    return build


def _thor_order(
    state: GpuState,
    target: TargetLayout,
    scope: tuple[PlacedProfile, ...] | None,
    teardown: list[Step],
    mode: list[steps.SetMode],
    build: list[Step],
) -> Transition:
    host, kept = state.host, held_instance(state)
    holder_stays = target.holder and kept is not None and _survives(kept, target)
    stop_holder = [steps.StopHolder(host.holder_uuid)] if host.holder_uuid else []
    start_holder = [
        steps.StartHolder(placed)
        for placed in target.instances
        if target.holder and placed.profile.id == thor.NEEDS_HOLDER
    ]
    if holder_stays:
        stop_holder, start_holder = [], []
    if start_holder:
        # A first context on the 1g instance can hang once the 2g instance has one.
        scope = None
    if not (teardown or build or scope is None):
        return [*stop_holder, *mode], None

    stops_services = host.desktop or host.camera
    # Without persistence the driver unloads when the desktop goes.
    order: list[Step] = [] if state.persistence else [steps.EnablePersistence()]
    if stops_services:
        order.append(steps.StopServices(host.desktop))
    if stops_services and scope != ():
        order.append(steps.AwaitIdle(scope))
    order += [*stop_holder, *teardown, *mode]
    if target.enabled and not state.enabled:
        # Turning MIG on can clear it.
        order.append(steps.EnablePersistence())
    order += [*build, *start_holder]
    if stops_services:
        order.append(steps.RestartServices())
    return order, in_use(state, scope, desktop=host.desktop)
