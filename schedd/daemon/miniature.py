"""A daemon with one critical model that does nothing. It has the real one's code, not its state."""

import asyncio
import itertools
import socket

import numpy as np

from schedd.admission.bandwidth import SourcedValue
from schedd.admission.supply import Capacity, MemoryDomain, Supply
from schedd.config import Config
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.unix import ClientConnection
from schedd.daemon.programs.registry import Programs
from schedd.daemon.telemetry.metrics import Metrics
from schedd.devices.partitions.layout import WHOLE, Partition
from schedd.protocol import topics
from schedd.scheduler import events
from schedd.scheduler.clock import LoopClock
from schedd.scheduler.driver import Driver
from schedd.scheduler.executor import Executor, Launch
from schedd.scheduler.reservation import Reservation
from schedd.scheduler.workload import ModelInfo, Workload
from schedd.signature import Signature
from schedd.tensors import TensorSpec

NAME = "miniature"  # of its node and its workload
TENSORS = {"x": np.zeros((1, 1), np.float32)}  # its inputs and its outputs
# It is never refused, and never slow enough to be taken for periodic.
_TABLE = {
    "model": "none.onnx",
    "class": "critical",
    "rate_hz": 1e-6,
    "deadline_ms": 1,
    "late": "run",
}


class Miniature(Executor):
    def __init__(self) -> None:
        config = Config.model_validate({"node": NAME, "workloads": {NAME: _TABLE}})
        partition = Partition(WHOLE, "whole", graphics=False)
        memory = MemoryDomain(WHOLE, None, SourcedValue(0, "declared"))
        supply = Supply(NAME, None, {WHOLE: Capacity(partition, 1, 0, memory)})
        self._clock = LoopClock()
        driver = self._driver = Driver(self._clock, journal_entries=1)
        workload, table = Workload(NAME, WHOLE), config.workloads[NAME]
        model = ModelInfo(Signature({"x": TensorSpec.of(TENSORS["x"])}))
        reservations = {workload: Reservation(table, table.traits(NAME))}
        driver.post(events.Attached(workload, model, self))
        driver.post(events.Configured(config, supply, reservations))
        self._finished = events.Finished(workload, [TENSORS])
        handler = RequestHandler(driver, Metrics(), on_hold=lambda *_: None)
        handler.apply_deployment({NAME: workload}, {})

        self.socket, far = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        programs = Programs(driver, lambda: None)
        self._connection = ClientConnection(far, handler, programs, lambda _: None)
        self._numbers = itertools.count()

    def next_topic(self, client: str, encoding: str) -> str:
        job = topics.JobId(NAME, client, str(next(self._numbers)))
        return topics.job_topic(NAME, job, encoding)

    def start(self, launch: Launch) -> None:
        asyncio.get_running_loop().call_soon(self._driver.post, self._finished)

    def close(self) -> None:
        self._connection.connection.close()
        self.socket.close()
        self._clock.close()
