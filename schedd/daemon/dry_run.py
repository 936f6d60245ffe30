"""Runs a pretend job through a daemon in miniature, just before a real one is due.

After 10 ms of sleep the processor's caches are cold, and the same code takes three times as long.
This shares all of that code with the real daemon, and none of its state.
"""

import asyncio
import contextlib
import itertools
import os
import socket
from collections import deque

import numpy as np

from schedd.admission.bandwidth import SourcedValue
from schedd.admission.supply import Capacity, MemoryDomain, Supply
from schedd.config import Config
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.unix import ClientConnection
from schedd.daemon.telemetry.metrics import Metrics
from schedd.devices.partitions.layout import WHOLE, Partition
from schedd.protocol import segments, shm_encoding, topics
from schedd.protocol.messages import Options, boot_id
from schedd.protocol.shm_encoding import ShmOffset, ShmTensor
from schedd.scheduler.clock import LoopClock
from schedd.scheduler.dispatcher import Dispatcher
from schedd.scheduler.executor import Executor
from schedd.scheduler.job import Job
from schedd.scheduler.terms import Terms
from schedd.scheduler.workload import Workload
from schedd.tensors import Signature, TensorSpec
from schedd.transport import frames

_NAME = "dry-run"
_TENSORS = {"x": np.zeros((1, 1), np.float32)}
# It is never refused, and never slow enough to be taken for a beat.
_TABLE = {
    "model": "none.onnx",
    "class": "critical",
    "rate_hz": 1e-6,
    "deadline_ms": 1,
    "late": "run",
}


class DryRun(Executor):
    def __init__(self) -> None:
        config = Config.model_validate({"node": _NAME, "workloads": {_NAME: _TABLE}})
        partition = Partition(WHOLE, "whole", graphics=False)
        capacity = Capacity(partition, 1, 0, MemoryDomain(WHOLE, None, SourcedValue(0, "declared")))
        self._dispatcher = Dispatcher(LoopClock())
        self._dispatcher.configure(config, Supply(_NAME, None, {WHOLE: capacity}))
        self._dispatcher.journal = deque(maxlen=1)
        workload = self.workload = Workload(_NAME, partition)
        workload.adopt(Terms(config.workloads[_NAME], config.workloads[_NAME].traits(_NAME)))
        workload.signature = Signature({"x": TensorSpec.of(_TENSORS["x"])})
        workload.executor = self
        intake = RequestHandler(self._dispatcher, Metrics())
        intake.follow({_NAME: workload}, {})

        self._client = str(os.getpid())
        segment = self._segment = segments.Segment(segments.prefix(_NAME, self._client), 8)
        self._payload = shm_encoding.encode_request(
            {"x": ShmTensor.of(_TENSORS["x"], segment.name, 0, stable=True)},
            ShmOffset(segment=segment.name),
            Options(sent_ns=0, boot_id=boot_id()),
        )
        self._socket, far = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._guest = ClientConnection(far, intake, lambda _: None)
        self._numbers = itertools.count()

    def __call__(self) -> bytes:
        """The rest follows in the loop's next turns. Gives the replies that have come."""
        job = topics.JobId(_NAME, self._client, str(next(self._numbers)))
        head = frames.head(topics.job_topic(_NAME, job, "shm"), len(self._payload))
        with contextlib.suppress(BlockingIOError):
            self._socket.send(head + self._payload)
            return self._socket.recv(1 << 16)
        return b""

    def start(self, job: Job) -> None:
        asyncio.get_running_loop().call_soon(self._dispatcher.finish, self.workload, _TENSORS)

    def close(self) -> None:
        self._guest.connection.close()
        self._socket.close()
        self._segment.remove()
