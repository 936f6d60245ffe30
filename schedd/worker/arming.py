"""The words of a slot's first page by which the daemon lets the worker take one job by itself.

The daemon writes a permit for each doorbell that may ring, and offers the token. Whichever of the
two takes the token decides: the worker, to start a job, or the daemon, to disarm. A second token
decides in the same way whether the worker goes on to a chained job.
"""

import mmap
import struct
from typing import NamedTuple

import numpy as np

from schedd.system.atomics import Token

# Offsets in bytes, after the control words.
_TOKEN, _TAKEN, _CHAIN, _UNTIL, _ROWS = 512, 640, 768, 896, 1024
_ROW_BYTES = 64
_TAKE = struct.Struct("3q")


class Terms(NamedTuple):
    """On which the worker may take a doorbell's next job."""

    heard: int  # the daemon has had the rings up to this one
    not_before_ns: int
    read_state: int  # -1 for none
    write_state: int
    step: int
    pausable: bool
    busy_poll: bool


NEVER = Terms(2**62, 0, -1, -1, 0, False, False)
_TERMS = struct.Struct("5q2?")


class ArmingWords:
    def __init__(self, slot_descriptor: int) -> None:
        self._memory = mmap.mmap(slot_descriptor, mmap.PAGESIZE)
        address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self.token, self.chain = Token(address + _TOKEN), Token(address + _CHAIN)
        self.chain_until_ns = memoryview(self._memory)[_UNTIL : _UNTIL + 8].cast("d")

    def write_terms(self, row: int, terms: Terms) -> None:
        _TERMS.pack_into(self._memory, _ROWS + row * _ROW_BYTES, *terms)

    def terms(self, row: int) -> Terms:
        return Terms._make(_TERMS.unpack_from(self._memory, _ROWS + row * _ROW_BYTES))

    def write_take(self, row: int, number: int, began_ns: int) -> None:
        """Before the worker tries for the token, so that the daemon can tell what it was for."""
        _TAKE.pack_into(self._memory, _TAKEN, row, number, began_ns)

    def take(self) -> tuple[int, ...]:
        return _TAKE.unpack_from(self._memory, _TAKEN)
