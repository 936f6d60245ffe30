"""The steps of a plan. Each prints as what it will do."""

from dataclasses import dataclass
from typing import ClassVar

from schedd.devices.mig.state import WHOLE, PlacedProfile


@dataclass(frozen=True)
class Step:
    text: ClassVar[str]  # with the step's fields in braces

    def __str__(self) -> str:
        return self.text.format_map(vars(self))


class EnablePersistence(Step):
    text = "turn persistence mode on"


@dataclass(frozen=True)
class StopServices(Step):
    desktop: bool

    def __str__(self) -> str:
        if self.desktop:
            return "isolate multi-user.target, and stop the display manager and nvargus-daemon"
        return "stop nvargus-daemon"


@dataclass(frozen=True)
class AwaitIdle(Step):
    """Checks, now that the services have stopped, that nothing else was using these."""

    scope: tuple[PlacedProfile, ...] | None  # None for the whole GPU

    def __str__(self) -> str:
        where = "the GPU" if self.scope is None else " and ".join(map(str, self.scope))
        return f"wait for their processes to leave {where}"


@dataclass(frozen=True)
class StopHolder(Step):
    uuid: str
    text = "stop the keeper"


@dataclass(frozen=True)
class SetMode(Step):
    enabled: bool

    def __str__(self) -> str:
        return f"turn MIG mode {'on' if self.enabled else 'off'}"


@dataclass(frozen=True)
class _InstanceStep(Step):
    placed: PlacedProfile


class DestroyCompute(_InstanceStep):
    text = "destroy the compute instances in {placed}"


class DestroyInstance(_InstanceStep):
    text = "destroy GPU instance {placed}"


class CreateInstance(_InstanceStep):
    text = "create GPU instance {placed}"


@dataclass(frozen=True)
class CreateCompute(_InstanceStep):
    slices: int

    def __str__(self) -> str:
        size = "" if self.slices == WHOLE else f"{self.slices}-slice "
        return f"create a {size}compute instance in {self.placed}"


class StartHolder(_InstanceStep):
    text = "start the keeper, which holds a CUDA context on {placed}"


class RestartServices(Step):
    text = "start every service that was stopped"
