"""The steps of a plan. Each prints as what it will do."""

from dataclasses import dataclass

from schedd.devices.mig.state import WHOLE, PlacedProfile


@dataclass(frozen=True)
class EnablePersistence:
    def __str__(self) -> str:
        return "turn persistence mode on"


@dataclass(frozen=True)
class StopServices:
    desktop: bool

    def __str__(self) -> str:
        if self.desktop:
            return "isolate multi-user.target, and stop the display manager and nvargus-daemon"
        return "stop nvargus-daemon"


@dataclass(frozen=True)
class AwaitIdle:
    """Checks, now that the services have stopped, that nothing else was using these."""

    # None for the whole GPU.
    scope: tuple[PlacedProfile, ...] | None

    def __str__(self) -> str:
        where = "the GPU" if self.scope is None else " and ".join(map(str, self.scope))
        return f"wait for their processes to leave {where}"


@dataclass(frozen=True)
class StopHolder:
    uuid: str

    def __str__(self) -> str:
        return "stop the keeper"


@dataclass(frozen=True)
class SetMode:
    enabled: bool

    def __str__(self) -> str:
        return f"turn MIG mode {'on' if self.enabled else 'off'}"


@dataclass(frozen=True)
class DestroyCompute:
    placed: PlacedProfile

    def __str__(self) -> str:
        return f"destroy the compute instances in {self.placed}"


@dataclass(frozen=True)
class DestroyInstance:
    placed: PlacedProfile

    def __str__(self) -> str:
        return f"destroy GPU instance {self.placed}"


@dataclass(frozen=True)
class CreateInstance:
    placed: PlacedProfile

    def __str__(self) -> str:
        return f"create GPU instance {self.placed}"


@dataclass(frozen=True)
class CreateCompute:
    placed: PlacedProfile
    slices: int

    def __str__(self) -> str:
        size = "" if self.slices == WHOLE else f"{self.slices}-slice "
        return f"create a {size}compute instance in {self.placed}"


@dataclass(frozen=True)
class StartHolder:
    placed: PlacedProfile

    def __str__(self) -> str:
        return f"start the keeper, which holds a CUDA context on {self.placed}"


@dataclass(frozen=True)
class RestartServices:
    def __str__(self) -> str:
        return "start every service that was stopped"


Step = (
    EnablePersistence
    | StopServices
    | AwaitIdle
    | StopHolder
    | SetMode
    | DestroyCompute
    | DestroyInstance
    | CreateInstance
    | CreateCompute
    | StartHolder
    | RestartServices
)
