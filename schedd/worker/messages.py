"""What daemon and worker say to each other, on one socket per workload.

The daemon sends `Load`, then `Warm`, then any number of `Run`. Each gets one answer.
"""

from typing import TypeAlias

import msgspec

from schedd.budgets.profile import Profile
from schedd.partitions.shares import Want
from schedd.protocol.messages import Place
from schedd.protocol.status import Execution
from schedd.runtimes.base import Source
from schedd.tensors import TensorSpec

MAX_BYTES = 128 * 1024


class Setup(msgspec.Struct, frozen=True):
    """A worker process's argument."""

    channels: list[tuple[int, int]]  # each workload's socket and slot descriptors
    cores: tuple[int, ...]  # none on a GPU
    green: dict[str, Want]


class Load(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    source: Source
    content: str  # a digest, by which a changed file makes a different `Load`
    partition: str
    gives_way: bool  # a low stream priority, or SCHED_IDLE
    without_gates: str | None  # the reason, if gates must not be used


class Warm(msgspec.Struct, frozen=True, tag=True):
    pass


class Run(msgspec.Struct, frozen=True, tag=True):
    shared_inputs: dict[str, Place]  # the others are in the slot already
    pausable: bool
    spin: bool  # wait for the GPU on a core, which answers sooner


class Done(msgspec.Struct, frozen=True, tag=True):
    pass


class Ready(msgspec.Struct, frozen=True, tag=True):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    execution: Execution
    profile: Profile  # without times, which the daemon takes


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
