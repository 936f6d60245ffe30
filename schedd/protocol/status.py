"""The retained status: what the daemon serves, and how."""

from typing import Literal, TypeAlias

import msgspec

from schedd.tensors import Signature, Size, TensorSpec

PID_HEADER = "Schedd-Pid"  # on HTTP replies: tells whether they come from the status's daemon
State: TypeAlias = Literal["starting", "ready", "degraded", "draining", "offline"]
Pausing: TypeAlias = Literal["none", "gates", "host", "signal", "between_jobs"]


class Execution(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a worker runs a model, as found at load."""

    device: str
    launch: Literal["graph", "eager"]
    pausing: Pausing
    sms: int | None = None
    pause_points: int | None = None
    blocking_ms: float | None = None  # the longest that it runs on after a gate shuts
    note: str | None = None  # why it did not get the best mechanism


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
    inputs: dict[str, TensorSpec] = {}  # at their largest
    sizes: dict[str, Size] = {}
    outputs: dict[str, TensorSpec] = {}  # as they were for the largest trial inputs
    stateful: bool = False
    streams: bool = False
    execution: Execution | None = None
    worker_pid: int | None = None
    problem: str | None = None
    taken_out: bool = False  # it kept failing, and rests

    @property
    def signature(self) -> Signature:
        return Signature(self.inputs, self.sizes)


class PartitionStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    kind: str
    policy: str
    graphics: bool
    isolates: tuple[str, ...]
    sms: int | None = None
    cores: tuple[int, ...] = ()
    profile: str | None = None
    uuid: str | None = None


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
