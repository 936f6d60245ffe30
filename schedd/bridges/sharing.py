"""Shared memory for a bridge's large inputs, for as long as the daemon can read it."""

import contextlib
import mmap
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from schedd.client import BlockingClient, Client, JobRefused
from schedd.protocol.messages import Reason
from schedd.tensors import Array

SHARED_FROM_BYTES = 64 * 1024  # below this, the socket is as quick
_MOST_BUFFERS = 8  # the inputs of further jobs are copied by the client, within its window


def is_shared(array: Array) -> bool:
    return isinstance(getattr(array.base, "base", array.base), mmap.mmap)


class Sharing:
    """Send a job in `attempt`. If that swallows an error, send it again in `retry`."""

    def __init__(self, *, works: bool) -> None:
        self.works = works
        self.problem = ""  # with the latest attempt that failed
        self._spares: list[Array] = []
        self._made = 0

    def take(self, client: Client | BlockingClient | None, nbytes: int) -> Array:
        """At least so many bytes. They are reused, since a worker learns and pins each place."""
        if client and self.works and nbytes >= SHARED_FROM_BYTES:
            while self._spares:
                if (spare := self._spares.pop()).size >= nbytes:
                    return spare
                self._made -= 1
            if self._made < _MOST_BUFFERS:
                with contextlib.suppress(OSError):  # /dev/shm is full
                    buffer = client.shared_array([nbytes], "uint8")
                    self._made += 1
                    return buffer
        return np.empty(nbytes, np.uint8)

    def give_back(self, buffer: Array) -> None:
        if self.works and is_shared(buffer):
            self._spares.append(buffer)

    def forget(self) -> None:
        """When their client closes. Those that were taken must not be given back."""
        self._spares, self._made = [], 0

    @contextlib.contextmanager
    def attempt(self, inputs: Mapping[str, Any]) -> Iterator[Literal["shm"] | None]:
        """Gives the encoding. With either, a critical job can skip the daemon."""
        nbytes = sum(getattr(each, "nbytes", 0) for each in inputs.values())
        shares = self.works and nbytes >= SHARED_FROM_BYTES
        try:
            yield "shm" if shares else None
        except (JobRefused, OSError) as error:
            if not shares or getattr(error, "reason", Reason.BAD_INPUT) != Reason.BAD_INPUT:
                raise
            self.problem = str(error)

    @contextlib.contextmanager
    def retry(self) -> Iterator[Literal["tensors"]]:
        """Either the input is bad, or /dev/shm is full or, as in a container, not the daemon's."""
        yield "tensors"
        self.works = False
        self.forget()
