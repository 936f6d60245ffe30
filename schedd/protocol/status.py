"""The retained status: what the daemon serves, and how."""

from typing import Literal, TypeAlias

import msgspec

from schedd.tensors import TensorSpec

State: TypeAlias = Literal["starting", "ready", "degraded", "draining", "offline"]
Pausing: TypeAlias = Literal["none", "gates", "host", "signal", "between_jobs"]


class Execution(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a worker runs a model, as found at load."""

    device: str
    sms: int | None = None
    launch: Literal["graph", "eager"]
    pausing: Pausing
    pause_points: int | None = None
    longest_stretch_ms: float | None = None
    note: str | None = None  # why it did not get the best mechanism


class WorkloadStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    kind: str
    class_: str = msgspec.field(name="class")
    partition: str
    ready: bool
    rate_hz: float | None = None
    deadline_ms: float | None = None
    run_ms: float | None = None
    inputs: dict[str, TensorSpec] = {}
    outputs: dict[str, TensorSpec] = {}
    execution: Execution | None = None
    worker_pid: int | None = None
    problem: str | None = None


class PartitionStatus(msgspec.Struct, kw_only=True, omit_defaults=True):
    kind: str
    graphics: bool
    isolates: tuple[str, ...]
    sms: int | None = None
    cores: tuple[int, ...] = ()
    profile: str | None = None
    uuid: str | None = None


class Status(msgspec.Struct, omit_defaults=True):
    state: State
    device: str | None = None
    policy: str | None = None
    partitions: dict[str, PartitionStatus] = {}
    workloads: dict[str, WorkloadStatus] = {}
