"""What daemon and worker say to each other, on one socket per workload.

The daemon sends `Load`, then `Warm`, then any number of `Run`. Each gets one answer.
"""

from typing import TypeAlias

import msgspec

from schedd.partitions.shares import Want
from schedd.protocol.messages import Place
from schedd.protocol.status import Execution
from schedd.runtimes.base import Source
from schedd.tensors import TensorSpec

MAX_BYTES = 64 * 1024


class Setup(msgspec.Struct, frozen=True):
    """A worker process's argument."""

    channels: list[tuple[int, int]]  # each workload's socket and slot descriptors
    cores: tuple[int, ...]  # none on a GPU
    green: dict[str, Want]


class Load(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    source: Source
    partition: str
    critical: bool
    urgency: int  # 0 for the most urgent workloads, 1 for the next, and so on
    pausable: bool
    without_gates: str | None  # the reason, if gates must not be used


class Warm(msgspec.Struct, frozen=True, tag=True):
    pass


class Run(msgspec.Struct, frozen=True, tag=True):
    shared_inputs: dict[str, Place]  # the others are in the slot already


class Done(msgspec.Struct, frozen=True, tag=True):
    pass


class Ready(msgspec.Struct, frozen=True, tag=True):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    run_ns: list[int]
    execution: Execution


class Failed(msgspec.Struct, frozen=True, tag=True):
    detail: str
    fatal: bool = False  # the context is lost, and the process with it


class GatesBroken(msgspec.Struct, frozen=True, tag=True):
    """The self-test failed. It may have left a stream stuck, so the process must be replaced."""

    detail: str


Command: TypeAlias = Load | Warm | Run
Answer: TypeAlias = Done | Ready | Failed | GatesBroken

encode = msgspec.msgpack.Encoder().encode
decode_command = msgspec.msgpack.Decoder[Command](Command).decode
decode_answer = msgspec.msgpack.Decoder[Answer](Answer).decode
