"""Starts a job in an armed worker by ringing, and claims its result, with the daemon off the path.

A ring is only a shortcut: the job is also sent, and the daemon answers it unless it is claimed.
"""

import fcntl
import os
import secrets
import socket
import time
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from schedd.client.results import Result
from schedd.client.shared import SharedTensors
from schedd.protocol import doorbell as protocol
from schedd.protocol import image_jpeg
from schedd.protocol.doorbell import (
    BEGAN_NS,
    BELL,
    CLOSED,
    DONE,
    ENDED_NS,
    HEARD,
    KEYS,
    NO_WAIT,
    POLLING,
    STEP,
    Ring,
)
from schedd.protocol.inputs import declared_jpegs
from schedd.protocol.messages import Success
from schedd.protocol.status import WorkloadStatus
from schedd.system.atomics import REORDERS_STORES, fence
from schedd.system.forks import keep_from_children
from schedd.tensors import DTYPES, Array, Specs, TensorSpec, total_bytes
from schedd.transport import frames

_WORTH_LEAVING_IN_PLACE = 64 << 10  # what a GPU's worker pins
_DRAIN_EVERY = 64  # rings, or the wake-ups for jobs that need no wait would fill their socket
_POKE = frames.head("", 0)
# A client that slept through so short a run would find the daemon on its core, booking the job.
_TINY_RUN_MS, _TINY_POLL_S = 0.1, 150e-6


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
        self._signature = served.signature
        self._id, self._number, self._token = secrets.token_hex(4), 0, 0
        self._forms: dict[Hashable, _Form | None] = {}
        self._is_broken = False
        self.poll_s = 0.0  # on any device
        self._place_of, self.is_stateful = shared.place_of, served.stateful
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
        self._is_small = total_bytes(served.outputs) < _WORTH_LEAVING_IN_PLACE

    @property
    def is_usable(self) -> bool:
        return not (self._is_broken or self._words[CLOSED])

    def ring(self, inputs: Mapping[str, Any]) -> Ring | None:
        """None unless they are arrays of numbers or declared JPEGs, each shared or with room."""
        described: list[tuple[Any, ...]] = []
        jpegs, words = {}, self._words
        for name, array in inputs.items():
            if type(array) is not np.ndarray:
                if type(array) is bytes:
                    jpegs.update(declared_jpegs({name: array}, inputs, self._signature))
                if name not in jpegs:
                    return None
                described.append((name, jpegs[name], None))
                continue
            place = self._place_of(array) if array.nbytes >= _WORTH_LEAVING_IN_PLACE else None
            described.append((name, array.dtype, array.shape, place))
        try:
            form = self._forms[found := tuple(described)]
        except KeyError:
            form = self._new_form(inputs, jpegs, {each[0] for each in found if each[-1]})
            self._forms[found] = form
            self._is_broken |= len(self._forms) >= KEYS  # a new doorbell begins afresh
        if form is None or self._is_broken or words[CLOSED]:
            return None
        for name, room in form.copies:
            if name in jpegs:
                image_jpeg.store_in(room, inputs[name])
            else:
                room[...] = inputs[name]
        if REORDERS_STORES:
            fence()
        self._number = number = self._number + 1
        words[BELL] = number * KEYS + form.key
        try:
            is_expected = words[POLLING]
            self.wake.send(b"!", NO_WAIT)
            if not is_expected:  # the daemon has yet to preempt the background
                self._connection.send(_POKE, NO_WAIT)
        except OSError:
            self._is_broken = True
        self._page.tokens[self._token].reset(offered=True)
        if not number % _DRAIN_EVERY:
            self.drain()
        return Ring(self._id, number, form.key, form.in_place, form.in_page, self._token)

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
        self._is_broken |= not protocol.drain_wake_ups(self.wake)
        return not self._is_broken

    def claim(self, sent_ns: int, deadline_ns: float) -> Success | None:
        """None if the outcome is the daemon's to give, as that of a late job is."""
        in_time = self._words[DONE] == self._number and time.monotonic_ns() <= deadline_ns
        if not (in_time and self._page.tokens[self._token].take()):
            return None
        self._token ^= 1
        success = self._read(sent_ns)
        if success.timing.run_ms < _TINY_RUN_MS:
            self.poll_s = _TINY_POLL_S
        return success

    def rehearse(self) -> None:
        """While the job runs. Code that last ran a period ago takes three times as long."""
        self.drain()
        if self._is_small:
            Result(self._read(0))

    def _read(self, sent_ns: int) -> Success:
        words = self._words
        outputs = {name: array.copy() for name, array in self._page.outputs.items()}
        return Success(
            outputs, protocol.timing_of(sent_ns, words[BEGAN_NS], words[ENDED_NS], words[STEP])
        )

    def has_heard(self, ring: Ring) -> bool:
        """Whether the daemon has the job of that ring, or never will."""
        return self._words[HEARD] >= ring.number or bool(self._words[CLOSED]) or not self.drain()

    def close(self) -> None:
        self._is_broken = True
        self._connection.close()
        self.wake.close()

    def _new_form(
        self, inputs: Mapping[str, Any], jpegs: Specs, in_place: set[str]
    ) -> _Form | None:
        copies = []
        for name, array in inputs.items():
            spec, given = self._inputs.get(name), jpegs.get(name) or TensorSpec.of(array)
            if not spec or spec.sample_rate or given.dtype not in DTYPES:
                return None
            if name not in in_place:
                if (room := self._page.input(name, given)) is None:
                    return None
                copies.append((name, room))
        placed, copied = (
            sum(1 << bit for bit, name in enumerate(self._inputs) if name in names)
            for names in (in_place, dict(copies))
        )
        return _Form(len(self._forms), placed, copied, copies)
