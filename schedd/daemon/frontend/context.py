"""What a front end hands in, and a request's states from its header to its reply.

A request is "reading" until its payload is whole. Most are then decoded on the spot and
"scheduled". One that needs the codec process is "decoding", and a client's later ones stay
"decoded" behind it, so that its jobs keep their order. An outcome makes it "replying", which lasts
only if a thread or the codec process encodes the result. Only `RequestHandler` moves it.
"""

from collections import deque
from collections.abc import Callable
from typing import Literal, TypeAlias

from msgspec import Struct, field

from schedd.daemon.frontend.codec.supervisor import CodecProcess
from schedd.daemon.frontend.dedup import DedupCache
from schedd.daemon.workers.doorbells import Rung
from schedd.protocol.doorbell import Ring
from schedd.protocol.messages import Options, Request
from schedd.protocol.topics import JobId
from schedd.scheduler.clock import Timer
from schedd.scheduler.workload import Workload
from schedd.transport.frames import Payload
from schedd.transport.spool import Spool

State: TypeAlias = Literal["reading", "decoding", "decoded", "scheduled", "replying", "closed"]
MOVES: dict[State, set[State]] = {
    "reading": {"decoding", "decoded", "scheduled", "replying"},
    "decoding": {"decoded", "replying"},
    "decoded": {"scheduled", "replying"},
    "scheduled": {"replying"},
    "replying": {"closed"},
    "closed": set(),
}
UNANSWERED = {state for state, moves in MOVES.items() if "replying" in moves}


class Header(Struct):
    """All that is known of a request before its payload."""

    node: str  # or the pool that it was sent to
    id: JobId
    encoding: str
    size: int
    reply: Callable[[str, Payload], None]  # takes an encoding, and may raise Undeliverable
    address: str  # as its sender wrote it, which a proof of shared memory must quote
    options: Options | None = None  # an image's, whose payload has no place for them
    other_inputs: str = "{}"  # likewise, as JSON
    ring: Ring | None = None


class Origin(Struct, eq=False):
    """A socket's connection, or a broker. It may cancel only the jobs that came from it."""

    uid: int | None = None  # known only on the socket
    pid: int | None = None  # likewise
    pooled: bool = False
    anonymous: bool = False  # anyone may send under any client's name
    jobs: dict[JobId, "RequestContext"] = {}
    holds: dict[str, tuple[Workload, JobId]] = {}  # the latest granted


class InflightQuota(Struct):
    """What one workload's open requests take. Each has its own, so none can crowd out another."""

    recent: DedupCache = field(default_factory=DedupCache)
    nbytes: int = 0
    converting: int = 0  # in a reorder buffer, or having their results converted
    reorder_buffers: dict[str, deque["RequestContext"]] = {}  # by client


class RequestContext(Struct, eq=False):
    header: Header
    origin: Origin
    arrived_ns: int
    workload: Workload | None
    critical: bool
    quota: InflightQuota
    codec: CodecProcess
    has_deadline: bool
    state: State = "reading"
    timer: Timer | None = None  # for a payload that stalls, or a deadline before it is scheduled
    nbytes: int = 0
    spool: Spool | None = None
    request: Request | None = None
    parts: int = 0
    rung: Rung | None = None
