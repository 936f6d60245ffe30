"""The CPU as a device."""

import os
import threading
from pathlib import Path

from schedd.host import last_level_cache_bytes, peak_resident_bytes
from schedd.protocol.status import Execution
from schedd.runtimes.base import Model, Target
from schedd.worker.messages import Load, Setup
from schedd.worker.runner import Prepared, longest_step_ms
from schedd.worker.slot import Slot

_SIGNAL_MS = 0.2  # allowed for SIGSTOP to reach every thread; not measured
_IN_A_GROUP = "SIGSTOP would stop its whole group"


class CpuRunner:
    def __init__(self, setup: Setup, load: Load) -> None:
        self._load = load
        self._workloads = len(setup.channels)
        self.target = Target(None, len(setup.cores))
        self.cache_bytes = last_level_cache_bytes()

    def bind(self, model: Model, slot: Slot) -> None:
        self._model, self._slot = model, slot
        model.bind(*slot.addresses(slot.address))

    def prepare(self) -> Prepared:
        if self._workloads == 1:
            how = Execution("CPU", "eager", "signal", blocking_ms=_SIGNAL_MS)
        elif self._model.yields:
            blocking_ms = round(longest_step_ms(self._model.enqueue), 3) + _SIGNAL_MS
            how = Execution("CPU", "eager", "host", blocking_ms=blocking_ms, note=_IN_A_GROUP)
        else:
            how = Execution("CPU", "eager", "between_jobs", note=_IN_A_GROUP)
        if self._load.gives_way:
            self._give_way()
        return Prepared(how, peak_resident_bytes() // self._workloads)

    def run(self, *, pausable: bool = False, spin: bool = True) -> None:
        self._model.enqueue(self._slot.wait_at_gate if pausable and self._workloads > 1 else None)

    def recover(self) -> bool:
        return True

    def _give_way(self) -> None:
        """Lets the daemon, the broker and clients have a core the moment that they want one."""
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        for thread in threads if self._workloads == 1 else [threading.get_native_id()]:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
