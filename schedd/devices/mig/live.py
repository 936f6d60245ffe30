"""Changing the MIG layout under a running daemon: what it would disturb, and who does it."""

import asyncio
from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple, Protocol

from schedd.devices.mig import apply, planner, steps
from schedd.devices.mig.gpu import Gpu
from schedd.devices.mig.layout import Partitions
from schedd.devices.mig.state import GpuState
from schedd.errors import ScheddError


class MigApplier(Protocol):
    """Someone with the right to change MIG."""

    def check(self, partitions: Partitions) -> None:
        """Raises if they would not make this layout."""

    async def apply(self) -> None:
        """If this raises, the GPU is as it was, or the error says otherwise."""

    async def undo(self) -> None: ...


class Change(NamedTuple):
    before: GpuState
    disturbed: set[str]  # the UUIDs of the instances that must be idle


def diff_layout(gpu: Gpu, partitions: Partitions, own_pids: Set[int]) -> Change | None:
    """None if the layout is in place. Raises if it cannot be made, or others are in its way."""
    state = gpu.read()
    host = replace(state.host, service_pids=state.host.service_pids | own_pids)
    plan = planner.plan(replace(state, host=host), partitions)
    if plan.in_place:
        return None
    if plan.blocked:
        raise ScheddError(plan.blocked)
    destroyed = [s.placed for s in plan.steps if isinstance(s, steps.DestroyCompute)]
    everything = any(isinstance(s, steps.StartHolder | steps.SetMode) for s in plan.steps)
    disturbed = (i for i in state.instances if everything or i.placed in destroyed)
    return Change(state, {device.uuid for instance in disturbed for device in instance.devices})


class LocalMigApplier:
    def __init__(self, gpu: Gpu, before: GpuState, partitions: Partitions) -> None:
        self._gpu, self._before, self._partitions = gpu, before, partitions

    def check(self, partitions: Partitions) -> None:
        if not self._before.privileged:
            raise ScheddError(
                "partitions: this daemon has no right to change MIG: run `sudo schedd partition "
                "apply CONFIG`, which has it drain what the change touches, and reload"
            )

    async def apply(self) -> None:
        await asyncio.to_thread(apply.apply_layout, self._gpu, self._partitions)

    async def undo(self) -> None:
        await asyncio.to_thread(apply.undo_layout, self._gpu, self._before)
