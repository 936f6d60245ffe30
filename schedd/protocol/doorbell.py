"""A doorbell: memory through which a client starts a job in an armed worker, and gets its result.

The client rings, and then sends the job as usual, with a `Ring` in its topic. The worker may take
the job or leave it to the daemon. Either the client claims the result from the page, or the daemon
replies, and a token decides which.
"""

import mmap
import socket
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from schedd.protocol.messages import BadInput, Timing
from schedd.system.atomics import Token
from schedd.tensors import Array, Specs, TensorSpec, pack

MAX_DOORBELLS = 16  # of one workload
MAX_HELLO_BYTES = 64 * 1024
MAX_COPIED_BYTES = 1 << 20  # a larger input has no room in the page
KEYS = 256
RING = "?ring="
NO_WAIT = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL

# Indexes of 64-bit words. Each writer has a cache line of its own.
BELL = 0  # the client's: the ring's number x KEYS + its key
DONE, BEGAN_NS, ENDED_NS, STEP, POLLING = range(16, 21)  # the worker's
HEARD, CLOSED = range(32, 34)  # the daemon's
_TOKENS = (384, 448)  # in bytes


def doorbell_topic(node: str, workload: str, client: str) -> str:
    return f"schedd/{node}/doorbells/{workload}/{client}"


def is_doorbell_topic(topic: str) -> bool:
    return topic.split("/")[2:3] == ["doorbells"]


class Hello(msgspec.Struct, frozen=True):
    """It comes with the page, and with the worker's end of a pair of sockets for wake-ups."""

    id: Annotated[str, msgspec.Meta(max_length=32)]
    inputs: dict[str, TensorSpec]  # each at its largest; the page's layout follows from these
    outputs: dict[str, TensorSpec]


class Ring(NamedTuple):
    doorbell: str
    number: int  # from 1
    key: int  # the same for jobs whose inputs have the same shapes and places
    in_place: int  # a bit for each input that is read from its segment
    in_page: int  # and for each that is read from the page
    token: int  # 0 or 1. It changes with each claim, which the daemon may yet have to find

    def __str__(self) -> str:
        return "{}.{}.{}.{}.{}.{}".format(*self)

    @staticmethod
    def parse(text: str) -> "Ring":
        try:
            doorbell, *numbers = text.split(".")
            ring = Ring(doorbell, *map(int, numbers))
        except (TypeError, ValueError):
            ring = Ring("", 0, 0, 0, 0, 0)
        if not (0 < ring.number < 2**56 and 0 <= ring.key < KEYS and ring.token in (0, 1)):
            raise BadInput(f"expected an id and five numbers after {RING!r}; got {text!r}")
        return ring


def lay_out(inputs: Specs, outputs: Specs) -> tuple[dict[str, int], dict[str, int], int]:
    """The offsets of the inputs that have room and of the outputs, and the page's size."""
    copied = {name: spec for name, spec in inputs.items() if spec.nbytes <= MAX_COPIED_BYTES}
    into, end = pack(copied.values(), 4096)
    out, end = pack(outputs.values(), end)
    return dict(zip(copied, into, strict=True)), dict(zip(outputs, out, strict=True)), end


class Page:
    """Its other users are not trusted, so its file must be sealed against shrinking."""

    def __init__(self, descriptor: int, inputs: Specs, outputs: Specs) -> None:
        into, out, size = lay_out(inputs, outputs)
        self._memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self.words = memoryview(self._memory)[:4096].cast("Q")
        self.tokens = [Token(self._bytes.ctypes.data + at) for at in _TOKENS]
        self._rooms = {
            name: self._bytes[at : at + inputs[name].nbytes] for name, at in into.items()
        }
        self.outputs = {name: outputs[name].view(self._memory, at) for name, at in out.items()}

    def input(self, name: str, spec: TensorSpec) -> Array | None:
        """None if there is no room for it."""
        room = self._rooms.get(name)
        return spec.view(room, 0) if room is not None and spec.nbytes <= room.size else None


def drain_wake_ups(wake: socket.socket) -> bool:
    """False if no more can come."""
    try:
        return bool(wake.recv(4096, NO_WAIT))
    except BlockingIOError:
        return True
    except OSError:
        return False


def timing_of(sent_ns: int, began_ns: int, ended_ns: int, step: int) -> Timing:
    """Of a claimed result. It neither waited nor was paused."""
    run_ms = (ended_ns - began_ns) // 1000 / 1e3
    return Timing(0.0, run_ms, 0.0, run_ms, (began_ns - sent_ns) // 1000 / 1e3, False, step or None)
