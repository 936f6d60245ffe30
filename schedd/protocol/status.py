"""The retained status: what the daemon serves, and how."""

from typing import Literal, TypeAlias

import msgspec

from schedd.signature import Picture, Signature, Size
from schedd.tensors import TensorSpec

PID_HEADER = "Schedd-Pid"  # on HTTP replies: tells whether they come from the status's daemon
State: TypeAlias = Literal["starting", "ready", "degraded", "draining", "offline"]
Pausing: TypeAlias = Literal["none", "gates", "host", "signal", "between_jobs"]
_PAUSING = {
    "none": "never paused",
    "gates": "paused by gates",
    "host": "paused from the host",
    "signal": "paused by SIGSTOP",
    "between_jobs": "paused only between jobs",
}


class Execution(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a worker runs a model, as found at load."""

    device: str
    launch: Literal["graph", "eager"]
    pausing: Pausing
    sms: int | None = None
    pause_points: int | None = None
    blocking_ms: float | None = None  # the longest that it runs on after a gate shuts
    note: str | None = None  # why it did not get the best mechanism

    def describe_pausing(self) -> str:
        within = f" within {self.blocking_ms:.3g} ms" if self.blocking_ms else ""
        return _PAUSING[self.pausing] + within + (f" ({self.note})" if self.note else "")


class WorkloadStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    kind: str
    class_: str = msgspec.field(name="class")
    ready: bool
    partition: str | None = None  # none if it was left out
    rate_hz: float | None = None
    deadline_ms: float | None = None
    run_ms: float | None = None
    predicted_ms: float | None = None
    promise_kept: bool | None = None
    promised_via: str | None = None  # the slowest way in by which the promise was made
    inputs: dict[str, TensorSpec] = {}  # at their largest
    sizes: dict[str, Size] = {}
    pictures: dict[str, Picture] = {}
    outputs: dict[str, TensorSpec] = {}  # as they were for the largest trial inputs
    stateful: bool = False
    streams: bool = False
    armed: bool = False  # a client on the socket can start its jobs by a doorbell
    not_armed: str | None = None  # why not, if it is a critical model
    execution: Execution | None = None
    worker_pid: int | None = None
    problem: str | None = None
    taken_out: bool = False  # it kept failing, and rests
    inactive: bool = False  # it is outside the mode, and takes no jobs even if it is ready
    attached: bool | None = None  # only of a background program: whether one runs as it now
    pids: tuple[int, ...] = ()  # that program's processes, or those known to take its holds

    @property
    def signature(self) -> Signature:
        return Signature(self.inputs, self.sizes, self.pictures)


class PartitionStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    kind: str
    policy: str
    graphics: bool
    isolates: tuple[str, ...]
    sms: int | None = None
    cores: tuple[int, ...] = ()
    profile: str | None = None
    uuid: str | None = None


class UnmanagedProcess(msgspec.Struct, frozen=True):
    """It has a context on the GPU, and is no workload's."""

    pid: int | None  # none if it is outside the daemon's PID namespace
    name: str
    partition: str  # "device", unless it is known to be on one MIG instance
    busy: bool

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})" if self.pid else "a process outside this container"


class Reload(msgspec.Struct, frozen=True):
    number: int
    problem: str | None  # none if it took effect
    began_ns: int = 0  # on the monotonic clock, before the config was read
    warnings: tuple[str, ...] = ()  # what is left out, and promises that are missing or weaker


class Status(msgspec.Struct, omit_defaults=True):
    state: State
    device: str | None = None
    partitions: dict[str, PartitionStatus] = {}
    workloads: dict[str, WorkloadStatus] = {}
    reload: Reload | None = None  # the latest
    socket: str | None = None  # the URL for clients on the same machine
    pid: int | None = None
    metrics: str | None = None  # the URL under which /metrics and /readyz lie
    unmanaged: tuple[UnmanagedProcess, ...] = ()  # busy ones first
    unmanaged_note: str | None = None  # why some may be missing
    mode: str | None = None
    modes: tuple[str, ...] = ()
    switches: int = 0  # of mode, since the daemon started
    mode_problem: str | None = None  # why the latest request for a switch was refused
