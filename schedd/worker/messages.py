"""What daemon and worker say to each other, on one socket per workload.

The daemon sends `Load`, then `Warm`, then any number of `Run`. Each gets one answer, which for a
stream comes after its `Part`s. `Prewake`, `Stage`, `Next` and `OpenDoorbell` are hints, and get
none. A job that an armed worker starts by itself is answered with `Took`.
"""

from typing import TypeAlias

import msgspec

from schedd.admission.profile import Profile
from schedd.devices.partitions.shares import SmRequest
from schedd.protocol.messages import BufferRef
from schedd.protocol.status import Execution
from schedd.runtimes.base import Source
from schedd.signature import Signature
from schedd.tensors import TensorSpec
from schedd.worker.slot import Layout

MAX_BYTES = 128 * 1024
MAX_PART_BYTES = 100 * 1024


class WorkerSetup(msgspec.Struct, frozen=True):
    """A worker process's argument."""

    channels: list[tuple[int, int]]  # each workload's socket and slot descriptors
    cores: tuple[int, ...]  # none on a GPU
    green: dict[str, SmRequest]


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Load(_Message, kw_only=True):
    source: Source
    partition: str
    low_priority: bool  # a low stream priority, or SCHED_IDLE
    without_gates: str | None  # the reason, if gates must not be used
    may_limit_sms: bool = False  # it shares its context with critical work
    batches: tuple[int, ...] = (1,)
    state: dict[str, str] = {}
    max_states: int = 0
    manifest: str = ""  # the path of the list of its files
    preemptible: bool = False  # critical work is being served meanwhile


class Warm(_Message):
    preemptible: bool = False


class Prewake(_Message):
    """Poll for a `Run` while the EXPECTING word is set."""

    spin_at_ns: int | None  # when to bring the context in
    until_ns: int


class Stage(_Message):
    """Copy a job's inputs to the device while the job before it runs."""

    number: int
    variant: int
    shared_inputs: dict[str, BufferRef]


class OpenDoorbell(_Message):
    """With the descriptors of its page and its socket."""

    row: int


class Key(msgspec.Struct, array_like=True):
    """The ring of a doorbell that stands for this job, and may start it again."""

    row: int
    key: int
    in_place: list[str]  # the inputs that lie in the client's segments
    in_page: list[str]


class Run(_Message):
    number: int
    variant: int
    shared_inputs: list[dict[str, BufferRef]]  # for each job; other inputs are in the slot
    pausable: bool
    spin: bool  # wait for the GPU on a core, which answers sooner
    read_state: int | None  # None starts afresh. There are two places for each of `max_states`
    write_state: int | None
    params: bytes | None  # None while it is profiled
    seed: int | None = None
    trial: bool = False  # it is profiled, so the worker gives it inputs
    key: Key | None = None


class Next(_Message):
    """To be run as the job under way ends, if the worker then gets the token for that."""

    run: Run


class Part(_Message):
    payload: bytes


class Done(_Message):
    outputs: dict[str, TensorSpec] | None = None  # a job's, if not as `Ready` said
    spilled: bool = False
    steps_ns: dict[str, int] = {}  # how long each of a pipeline's steps took
    chained_ns: int = 0  # when the worker went on to the `Next` job, having set the outputs aside


class Ready(_Message):
    signature: Signature
    outputs: dict[str, TensorSpec]
    layout: Layout
    execution: Execution
    profile: Profile  # of the slowest variant, without times, which the daemon takes
    slowest: int = 0  # the variant to profile
    byte_shares: list[float] = []  # of each variant, against the largest; or none if all are alike
    usual_blocking_ms: float | None = None  # if less than at its worst
    overlaps: bool = False  # whether it takes `Stage`
    inner_state: tuple[str, ...] = ()  # the model's own attributes that a run changes
    run_ms: tuple[float, float] = (0, 0)  # of its quickest and slowest shapes, if it has several
    new_size_ms: float = 0  # what the first run at a size adds, if none is warmed
    longest_part_ms: float = 0  # of a stream's worst case, for the hang limit
    not_armed: str | None = "it streams, or has too many shapes to warm"  # why it never is


class Failed(_Message):
    detail: str
    fatal: bool = False  # the context is lost, and the process with it
    bad_input: bool = False


class Took(_Message):
    answer: Done | Failed | None  # None if it did not run after all
    ended_ns: int


class GatesBroken(_Message):
    """The self-test failed. It may have left a stream stuck, so the process must be replaced."""

    detail: str


Command: TypeAlias = Load | Warm | Prewake | Stage | OpenDoorbell | Run | Next
Answer: TypeAlias = Part | Done | Ready | Failed | Took | GatesBroken

encode = msgspec.msgpack.Encoder().encode
decode_command = msgspec.msgpack.Decoder[Command](Command).decode
decode_answer = msgspec.msgpack.Decoder[Answer](Answer).decode
