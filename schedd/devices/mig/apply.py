"""Performs a plan, so that the GPU ends with either the new layout or the one it had."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from schedd.devices.mig import planner, state_file, steps, systemd, thor
from schedd.devices.mig.errors import APPLY_AS_ROOT, PrivilegeError, RebootNeededError
from schedd.devices.mig.gpu import Gpu
from schedd.devices.mig.layout import Partitions
from schedd.devices.mig.planner import MigPlan
from schedd.devices.mig.state import GpuInstance, GpuState, PlacedProfile
from schedd.devices.mig.steps import Step
from schedd.devices.mig.transition import in_use
from schedd.errors import ScheddError

IDLE_WAIT_S = 10.0
_RESTORED = "The GPU has the layout that it had before."
log = logging.getLogger(__name__)


def apply_layout(gpu: Gpu, partitions: Partitions | None) -> MigPlan:
    """With None, turns MIG off. Returns the plan as it was carried out. Hold `gpu_lock` first."""
    before = gpu.read()
    plan = planner.plan(before, partitions)
    if plan.blocked:
        raise ScheddError(plan.blocked)
    for warning in plan.warnings:
        log.warning("%s", warning)
    try:
        _check_allowed(before, plan)
    except ScheddError as refusal:
        if not plan.in_place:
            raise
        log.warning(
            "the layout is in place, but this is left undone: %s (%s)",
            "; ".join(map(str, plan.steps)),
            APPLY_AS_ROOT if isinstance(refusal, PrivilegeError) else refusal,
        )
        plan = replace(plan, steps=[])
    if not plan.steps:
        state_file.write(gpu.index, before)
        return plan
    with _signals_deferred():
        return _Change(gpu, before).carry_out(plan, partitions)


def undo_layout(gpu: Gpu, before: GpuState) -> None:
    """Undoes a change that was carried out. The new instances must be idle."""
    change = _Change(gpu, before)
    with _signals_deferred():
        try:
            outcome = change.roll_back(leave_pending=False)
        finally:
            change.restart_services()
    if outcome != _RESTORED:
        raise ScheddError(outcome)


def _check_allowed(state: GpuState, plan: MigPlan) -> None:
    if plan.steps and not state.privileged:
        raise PrivilegeError
    if plan.steps and thor.is_thor(state.name):
        systemd.check_in_charge(stops_desktop=steps.StopServices(desktop=True) in plan.steps)


class _Change:
    def __init__(self, gpu: Gpu, before: GpuState) -> None:
        self._gpu = gpu
        self._before = before
        self._services = systemd.Services()
        self._done: list[Step] = []

    def carry_out(self, plan: MigPlan, partitions: Partitions | None) -> MigPlan:
        try:
            layout = self._go_forward(plan, partitions)
        except Exception as error:
            outcome = self.roll_back(leave_pending=isinstance(error.__cause__, RebootNeededError))
            if not isinstance(error, ScheddError):
                error.add_note(outcome)
                raise
            raise ScheddError(f"{error}\n{outcome}") from None
        finally:
            problems = self.restart_services()
        restarted = [step for step in plan.steps if isinstance(step, steps.RestartServices)]
        return MigPlan(layout, self._done + restarted, plan.warnings + problems)

    def restart_services(self) -> list[str]:
        """Last of all, also after a rollback: the context holder must come before the desktop."""
        problems = []
        try:
            if thor.is_thor(self._before.name):
                graphics = (each for each in self._gpu.read().instances if each.profile.graphics)
                uuids = (device.uuid for each in graphics for device in each.devices)
                systemd.set_graphics_instance(next(uuids, None))
        except ScheddError as error:
            problems.append(f"the desktop was not told which instance is its own: {error}")
        problems += self._services.restart()
        for problem in problems:
            log.error("%s", problem)
        return problems

    def _go_forward(self, plan: MigPlan, partitions: Partitions | None) -> dict[str, PlacedProfile]:
        remaining = plan.steps
        if partitions is not None and not self._before.enabled:
            # The rest was planned from a record. Now the driver can speak for itself.
            self._perform_all(remaining[: remaining.index(steps.SetMode(enabled=True)) + 1])
            remaining = planner.plan(self._gpu.read(), partitions).steps
        self._perform_all(remaining)
        after = self._gpu.read()
        check = planner.plan(after, partitions)
        if check.steps:
            raise ScheddError(
                "the driver took every step, yet this is still to do: "
                + "; ".join(map(str, check.steps))
            )
        state_file.write(self._gpu.index, after)
        return check.layout

    def roll_back(self, *, leave_pending: bool) -> str:
        log.warning("the change failed: going back to the layout before")
        try:
            self._perform_all(
                planner.plan_rollback(self._gpu.read(), self._before, leave_pending=leave_pending)
            )
            restored = self._gpu.read()
        except ScheddError as error:
            return (
                f"Going back failed too: {error}\nThe GPU is between layouts: see `sudo schedd "
                "partition show`, then apply or reset again, or reboot"
            )
        state_file.write(self._gpu.index, restored)
        if self._before.host.holder_uuid and not restored.host.holder_uuid:
            log.warning("the keeper could not start again beside a busy instance")
        return _RESTORED

    def _perform_all(self, todo: list[Step]) -> None:
        for step in todo:
            if isinstance(step, steps.RestartServices):
                continue  # `carry_out` sees to it, whatever happens.
            log.info("%s", step)
            try:
                self._perform(step)
            except ScheddError as error:
                raise ScheddError(f"could not {step}: {error}") from error
            self._done.append(step)

    def _perform(self, step: Step) -> None:
        gpu, before = self._gpu, self._before
        match step:
            case steps.EnablePersistence():
                gpu.through(before, lambda route: route.enable_persistence())
            case steps.StopServices(desktop):
                self._services.stop(desktop=desktop)
            case steps.AwaitIdle(scope):
                self._await_idle(scope)
            case steps.StopHolder(uuid):
                systemd.stop_holder(uuid)
            case steps.SetMode(enabled):
                self._set_mode(enabled)
            case steps.DestroyCompute(placed):
                gpu.through(before, lambda route: route.destroy_compute(self._find(placed)))
            case steps.DestroyInstance(placed):
                gpu.through(before, lambda route: route.destroy_instance(self._find(placed)))
            case steps.CreateInstance(placed):
                gpu.through(before, lambda route: route.create_instance(placed))
            case steps.CreateCompute(placed, slices):
                gpu.through(before, lambda route: route.create_compute(self._find(placed), slices))
            case steps.StartHolder(placed):
                if not (devices := self._find(placed).devices):
                    raise ScheddError("the driver shows no MIG device there")
                systemd.start_holder(devices[0].uuid)

    def _set_mode(self, enabled: bool) -> None:
        blocked = self._gpu.through(self._before, lambda route: route.set_mode(enabled))
        mode = self._gpu.read().mode
        if mode and mode.enabled == enabled:
            return
        if blocked:
            raise ScheddError(
                "another client has the GPU open. Monitors count too (DCGM, nvtop, jtop): "
                "`sudo fuser -v /dev/nvidia*` lists them. Stop them, then run this again"
            )
        if mode and mode.pending == enabled:
            raise RebootNeededError
        raise ScheddError("the driver took the request, and the mode did not change")

    def _await_idle(self, scope: tuple[PlacedProfile, ...] | None) -> None:
        give_up_at = time.monotonic() + IDLE_WAIT_S
        while blocked := in_use(self._gpu.read(), scope):
            if time.monotonic() >= give_up_at:
                raise ScheddError(blocked)
            time.sleep(0.25)

    def _find(self, placed: PlacedProfile) -> GpuInstance:
        if (instance := self._gpu.read().instance_at(placed)) is None:
            raise ScheddError("the driver does not list that instance")
        return instance


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C or a dropped SSH session takes effect only once the GPU is in a whole layout."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Signals go to the main thread, whose handlers are the caller's.
        return
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in caught:
            signal.raise_signal(pending)
