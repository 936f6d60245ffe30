"""The CPU as a device."""

import os
import threading
from pathlib import Path

from schedd.protocol.status import Execution, Pausing
from schedd.runtimes.base import Model, Target
from schedd.worker.messages import Load, Setup
from schedd.worker.slot import Slot


class CpuRunner:
    def __init__(self, setup: Setup, load: Load) -> None:
        self._load = load
        self._alone = len(setup.channels) == 1
        self.target = Target(None, len(setup.cores))

    def prepare(self, model: Model, slot: Slot) -> Execution:
        self._model = model
        model.bind(*slot.addresses(slot.address))
        pausing = self._pausing(model)
        self._between_ops = slot.wait_at_gate if pausing == "host" else None
        if self._load.pausable and not self._load.critical:
            self._give_way()
        note = "SIGSTOP would stop its whole group" if pausing in ("host", "between_jobs") else None
        return Execution(device="CPU", launch="eager", pausing=pausing, note=note)

    def run(self) -> None:
        self._model.enqueue(self._between_ops)

    def recover(self) -> bool:
        return True

    def _pausing(self, model: Model) -> Pausing:
        if not self._load.pausable:
            return "none"
        if self._alone:
            return "signal"
        return "host" if model.yields else "between_jobs"

    def _give_way(self) -> None:
        """Lets the daemon, the broker and clients have a core the moment that they want one."""
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        for thread in threads if self._alone else [threading.get_native_id()]:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
