"""Starts a job in an armed worker by ringing, and claims its result, with the daemon off the path.

A ring is only a shortcut: the job is also sent, and the daemon answers it unless it is claimed.
"""

import contextlib
import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from schedd.client.shared import SharedTensors
from schedd.protocol import doorbell as protocol
from schedd.protocol.doorbell import BEGAN_NS, BELL, CLOSED, DONE, ENDED_NS, HEARD, KEYS, STEP, Ring
from schedd.protocol.messages import Success
from schedd.protocol.status import WorkloadStatus
from schedd.system.atomics import fence
from schedd.system.forks import keep_from_children
from schedd.tensors import DTYPES, Array, TensorSpec
from schedd.transport import frames

_WORTH_LEAVING_IN_PLACE = 64 << 10  # what a GPU's worker pins
_REOPEN_S = 1
_NO_WAIT = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_HEARD_POLL_S = 50e-6


class _Form(NamedTuple):
    """Of the jobs whose inputs have the same shapes and places."""

    key: int
    in_place: int
    in_page: int
    copies: list[tuple[str, Array]]


class Doorbell:
    """For one job at a time."""

    def __init__(
        self, connection: socket.socket, topic: str, served: WorkloadStatus, shared: SharedTensors
    ) -> None:
        self._connection, self._inputs = connection, served.signature.room
        self._id, self._number, self._token = secrets.token_hex(4), 0, 0
        self._forms: dict[Hashable, _Form | None] = {}
        self._is_broken = False
        self._shared, self._is_stateful, self._unheard = shared, served.stateful, 0
        self.wake, theirs = socket.socketpair()
        keep_from_children(self.wake)
        memory = os.memfd_create("schedd-doorbell", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        with theirs, os.fdopen(memory, "wb"):
            os.posix_fallocate(memory, 0, protocol.lay_out(self._inputs, served.outputs)[-1])
            fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            self._page = protocol.Page(memory, self._inputs, served.outputs)
            hello = msgspec.json.encode(protocol.Hello(self._id, self._inputs, served.outputs))
            frame = frames.head(topic, len(hello)) + hello
            socket.send_fds(connection, [frame], [memory, theirs.fileno()], socket.MSG_NOSIGNAL)
        self._words = self._page.words

    @property
    def is_usable(self) -> bool:
        return not (self._is_broken or self._words[CLOSED] or len(self._forms) == KEYS)

    def ring(self, inputs: Mapping[str, Any]) -> Ring | None:
        """None unless they are arrays of numbers, and each is shared or has room in the page."""
        described = []
        for name, array in inputs.items():
            if type(array) is not np.ndarray:
                return None
            place = (
                self._shared.place_of(array) if array.nbytes >= _WORTH_LEAVING_IN_PLACE else None
            )
            described.append((name, array.dtype, array.shape, place))
        if (found := tuple(described)) not in self._forms:
            self._forms[found] = self._new_form(inputs, {each[0] for each in found if each[-1]})
        if (form := self._forms[found]) is None:
            return None
        for name, room in form.copies:
            room[...] = inputs[name]
        self._number += 1
        self._unheard = self._number * self._is_stateful
        self._page.tokens[self._token].reset(offered=True)
        fence()
        self._words[BELL] = self._number * KEYS + form.key
        try:
            self.wake.send(b"!", _NO_WAIT)
        except OSError:
            self._is_broken = True
        return Ring(self._id, self._number, form.key, form.in_place, form.in_page, self._token)

    def is_done(self) -> bool:
        return self._words[DONE] == self._number

    def is_done_within(self, spins: range) -> bool:
        words, number = self._words, self._number
        for _ in spins:  # noqa: SIM110, as a generator is slow to leave
            if words[DONE] == number:
                return True
        return False

    def drain(self) -> bool:
        """Reads the worker's wake-ups. False if no more can come."""
        try:
            self._is_broken |= not self.wake.recv(4096, _NO_WAIT)
        except BlockingIOError:
            pass
        except OSError:
            self._is_broken = True
        return not self._is_broken

    def claim(self, sent_ns: int, deadline_ns: float) -> Success | None:
        """None if the outcome is the daemon's to give, as that of a late job is."""
        page, words = self._page, self._words
        if not (self.is_done() and time.monotonic_ns() <= deadline_ns):
            return None
        if not page.tokens[self._token].take():
            return None
        self._token ^= 1
        outputs = {name: array.copy() for name, array in page.outputs.items()}
        timing = protocol.timing_of(sent_ns, words[BEGAN_NS], words[ENDED_NS], words[STEP])
        return Success(outputs, timing)

    def note_reply(self) -> None:
        self._unheard = 0

    def wait_until_heard(self, give_up: float) -> None:
        """Until the daemon has the latest step that was rung, so that no other can overtake it."""
        while self._words[HEARD] < self._unheard and not self._words[CLOSED] and self.drain():
            if time.monotonic() > give_up:
                raise TimeoutError
            time.sleep(_HEARD_POLL_S)

    def close(self) -> None:
        self._is_broken = True
        self._connection.close()
        self.wake.close()

    def _new_form(self, inputs: Mapping[str, Array], in_place: set[str]) -> _Form | None:
        copies = []
        for name, array in inputs.items():
            spec = self._inputs.get(name)
            if not spec or spec.sample_rate or TensorSpec.of(array).dtype not in DTYPES:
                return None
            if name not in in_place:
                if (room := self._page.input(name, TensorSpec.of(array))) is None:
                    return None
                copies.append((name, room))
        placed, copied = (
            sum(1 << bit for bit, name in enumerate(self._inputs) if name in names)
            for names in (in_place, dict(copies))
        )
        return _Form(len(self._forms), placed, copied, copies)


class Ringer:
    """A client's use of one workload's doorbell, which must keep the order of its jobs."""

    def __init__(self, connect: Callable[[], socket.socket], topic: str) -> None:
        self._connect, self._topic = connect, topic
        self.doorbell: Doorbell | None = None
        self._channel: object = None  # that carried the job of the latest ring
        self._lock = threading.Lock()
        self._open_jobs, self._is_stale = 0, False
        self._opened = -float("inf")

    def enter(
        self, inputs: Mapping[str, Any] | None, channel: object, give_up: float
    ) -> Ring | None:
        """Before each job is sent. It rings for those inputs if no other job is open."""
        with self._lock:
            self._open_jobs += 1
            if not (doorbell := self.doorbell):
                return None
            if channel is not self._channel:
                doorbell.wait_until_heard(give_up)
            if inputs is None or self._open_jobs > 1 or self._is_stale or not doorbell.is_usable:
                return None
            self._channel = channel
            return doorbell.ring(inputs)

    def leave(self, *, answered: bool) -> None:
        """The daemon may not have read a job that got no answer, and a ring would overtake it."""
        with self._lock:
            self._open_jobs -= 1
        if self._is_stale or not answered:
            self.close()

    def renew(self, served: WorkloadStatus, shared: SharedTensors) -> None:
        """By a job that has been sent. Without a doorbell, all is just slower."""
        with self._lock:
            is_due = self._open_jobs == 1 and time.monotonic() > self._opened + _REOPEN_S
            if is_due and not (self.doorbell and self.doorbell.is_usable):
                self._drop()
                self._opened = time.monotonic()
                with contextlib.suppress(OSError):
                    self.doorbell = Doorbell(self._connect(), self._topic, served, shared)

    def close(self) -> None:
        """Once no job is open."""
        with self._lock:
            self._is_stale = True
            if not self._open_jobs:
                self._drop()

    def _drop(self) -> None:
        if self.doorbell:
            self.doorbell.close()
        self.doorbell, self._is_stale = None, False
