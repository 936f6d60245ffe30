"""The worker's end of its clients' doorbells. It believes a page only as to when, and what data."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from schedd.protocol.doorbell import (
    BEGAN_NS,
    BELL,
    DONE,
    ENDED_NS,
    KEYS,
    NO_WAIT,
    POLLING,
    STEP,
    Page,
    drain_wake_ups,
)
from schedd.system.atomics import REORDERS_STORES, fence
from schedd.tensors import Array, Arrays
from schedd.worker.arming import ArmingWords
from schedd.worker.inference import Inference
from schedd.worker.messages import Run


class _Known(NamedTuple):
    """How the daemon ran a job that had this key."""

    run: Run
    copies: list[tuple[Array, Array]]  # to the slot, from the page


class _Doorbell:
    def __init__(self, page: Page, wake: socket.socket) -> None:
        self.page, self.wake = page, wake
        self.known: dict[int, _Known] = {}
        self.taken = 0  # the bell, as it was when a job was last taken


class Taken(NamedTuple):
    run: Run | None  # None if the daemon changed its terms at that very moment
    doorbell: _Doorbell
    number: int
    began_ns: int
    step: int

    def delivery(self, results: Arrays) -> Callable[[int], None]:
        """Made while the device works, and called with the time at which it has finished."""
        page, wake, number = self.doorbell.page, self.doorbell.wake, self.number
        copies = [(_bytes_of(to), _bytes_of(results[name])) for name, to in page.outputs.items()]
        words = page.words
        words[BEGAN_NS], words[STEP] = self.began_ns, self.step

        def deliver(ended_ns: int) -> None:
            for to, source in copies:
                to[:] = source
            words[ENDED_NS] = ended_ns
            if REORDERS_STORES:
                fence()
            words[DONE] = number
            with contextlib.suppress(OSError):
                wake.send(b"!", NO_WAIT)

        return deliver


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Doorbells:
    def __init__(self, words: ArmingWords, poll: select.poll) -> None:
        self._words, self._poll = words, poll
        self.rows: dict[int, _Doorbell] = {}

    def open(self, row: int, descriptors: Sequence[int], service: Inference) -> None:
        self._close(row)
        with contextlib.suppress(OSError, ValueError):
            memory, wake = descriptors  # fewer come when this process has no room for them
            page = Page(memory, service.ready.signature.room, service.ready.outputs)
            self.rows[row] = _Doorbell(page, socket.socket(fileno=os.dup(wake)))
            self._poll.register(self.rows[row].wake, select.POLLIN)
        for each in descriptors:
            os.close(each)

    def learn(self, run: Run, service: Inference) -> None:
        """The daemon has checked this job, so the same key may now start it again."""
        assert run.key is not None
        key, places = run.key, run.shared_inputs[0]
        if not (doorbell := self.rows.get(key.row)) or key.key in doorbell.known:
            return
        variant, copies = service.variant(run.variant), []
        in_place = {name: place for name, place in places.items() if name in key.in_place}
        for name, array in variant.input_arrays.items():
            if name in key.in_page:
                source = doorbell.page.input(name, variant.inputs[name])
            elif name in in_place:
                continue
            else:  # the daemon made it from the others' shapes, as it does a placement
                source = None if name in places or name in key.in_place else array.copy()
            if source is None:
                return
            copies.append((array, source))
        again = replace(run, number=-1, shared_inputs=[in_place], seed=None, key=None)
        doorbell.known[key.key] = _Known(again, copies)

    def say_polling(self, polling: bool) -> None:
        for doorbell in self.rows.values():
            doorbell.page.words[POLLING] = polling

    def take(self) -> Taken | None:
        """A job that has been rung, if the daemon allows it now. The daemon must get an answer.

        A ring stands until the daemon has heard it, since it may have come just before the arming.
        """
        for row, doorbell in self.rows.items():
            if (bell := doorbell.page.words[BELL]) != doorbell.taken:
                number, key = divmod(bell, KEYS)
                words, now_ns = self._words, time.monotonic_ns()
                known, terms = doorbell.known.get(key), words.terms(row)
                allowed = number > terms.heard and now_ns >= terms.not_before_ns
                if known and allowed and words.token.is_offered:
                    doorbell.taken = bell
                    words.write_take(row, number, now_ns)
                    if REORDERS_STORES:
                        fence()
                    if not words.token.take():
                        return None
                    if words.terms(row) != terms:
                        return Taken(None, doorbell, number, now_ns, 0)
                    for to, source in known.copies:
                        to[...] = source
                    run = known.run
                    run.pausable, run.spin = terms.pausable, terms.busy_poll
                    run.read_state = None if terms.read_state < 0 else terms.read_state
                    run.write_state = None if terms.write_state < 0 else terms.write_state
                    return Taken(run, doorbell, number, now_ns, terms.step)
        return None

    def drain(self, ready: list[int]) -> bool:
        """Reads wake-ups, and lets go of clients that have hung up. True if another is ready."""
        for row, doorbell in list(self.rows.items()):
            if doorbell.wake.fileno() in ready:
                ready.remove(doorbell.wake.fileno())
                if not drain_wake_ups(doorbell.wake):
                    self._close(row)
        return bool(ready)

    def _close(self, row: int) -> None:
        if doorbell := self.rows.pop(row, None):
            self._poll.unregister(doorbell.wake)
            doorbell.wake.close()
