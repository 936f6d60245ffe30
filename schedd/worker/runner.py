"""The interface between a workload's thread and the device."""

from typing import Protocol

from schedd.protocol.status import Execution
from schedd.runtimes.base import Model, Target
from schedd.worker.slot import Slot


class GatesUnusable(Exception):
    pass


class Runner(Protocol):
    """Made and used by one thread."""

    target: Target

    def prepare(self, model: Model, slot: Slot) -> Execution:
        """Chooses how to launch and pause the model. The slot holds trial inputs."""

    def run(self) -> None:
        """Turns the slot's inputs into its outputs, pausing while its gate is shut."""

    def recover(self) -> bool:
        """After a failed run: whether the device can still be used."""
