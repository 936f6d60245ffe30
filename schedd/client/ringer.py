"""A client's use of one workload's doorbell, which must keep the order of its jobs."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from schedd.client.doorbell import Doorbell
from schedd.client.shared import SharedTensors
from schedd.protocol.doorbell import Ring
from schedd.protocol.status import WorkloadStatus

_REOPEN_S = 1
_HEARD_POLL_S = 50e-6


class OpenJob(Struct, eq=False):
    ringer: "Ringer"
    wants_doorbell: bool
    after: "OpenJob | None"  # the latest before it that was rung
    doorbell: Doorbell | None = None  # if it was rung
    ring: Ring | None = None
    channel: object = None

    def keep_order(self, channel: object, give_up: float) -> None:
        """A step must not overtake, on another connection, one that the worker has taken."""
        self.channel, earlier = channel, self.after
        while earlier and earlier.channel is not channel and earlier._is_unheard_step():
            if time.monotonic() > give_up:
                raise TimeoutError
            time.sleep(_HEARD_POLL_S)

    def _is_unheard_step(self) -> bool:
        doorbell, ring = self.doorbell, self.ring
        return bool(doorbell and ring and doorbell.is_stateful and not doorbell.has_heard(ring))


class Ringer:
    def __init__(self, connect: Callable[[], socket.socket], topic: str) -> None:
        self._connect, self._topic = connect, topic
        self.doorbell: Doorbell | None = None
        self._latest: OpenJob | None = None  # that was rung
        self._lock = threading.Lock()
        self._open_jobs, self._is_stale = 0, False
        self._opened = -float("inf")

    def enter(self, inputs: Mapping[str, Any] | None) -> OpenJob:
        """As each job is made. It rings for those inputs if no other job is open."""
        with self._lock:
            may_ring = inputs is not None and not self._open_jobs
            ring = self.doorbell.ring(inputs or {}) if may_ring and self.doorbell else None
            self._open_jobs += 1
            job = OpenJob(self, may_ring, self._latest)
            if ring:
                job.doorbell, job.ring, self._latest = self.doorbell, ring, job
            return job

    def leave(self, job: OpenJob, *, answered: bool) -> None:
        """The daemon may not have read a job that got no answer, and a ring would overtake it."""
        job.after = None
        with self._lock:
            self._open_jobs -= 1
        doorbell = self.doorbell
        if self._is_stale or not answered or (doorbell and not doorbell.is_usable):
            self.close()

    @property
    def may_open(self) -> bool:
        return not self.doorbell and time.monotonic() > self._opened + _REOPEN_S

    def open(self, served: WorkloadStatus, shared: SharedTensors) -> None:
        """Without a doorbell, all is just slower."""
        with self._lock:
            if self.may_open:
                self._opened = time.monotonic()
                with contextlib.suppress(OSError):
                    self.doorbell = Doorbell(self._connect(), self._topic, served, shared)

    def close(self) -> None:
        """Once no job is open."""
        with self._lock:
            self._is_stale = True
            if not self._open_jobs:
                if self.doorbell:
                    self.doorbell.close()
                self.doorbell, self._latest, self._is_stale = None, None, False
