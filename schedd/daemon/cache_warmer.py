"""Runs a pretend job through a daemon in miniature, just before a real one is due.

After 10 ms of sleep the processor's caches are cold, and the same code takes three times as long.
"""

import contextlib
import os

from schedd.daemon.miniature import NAME, TENSORS, Miniature
from schedd.protocol import segments, shm_encoding
from schedd.protocol.messages import Options, boot_id
from schedd.protocol.shm_encoding import ShmOffset, ShmTensor
from schedd.transport import frames


class CacheWarmer:
    def __init__(self) -> None:
        self._daemon, self._client = Miniature(), str(os.getpid())
        segment = self._segment = segments.Segment(segments.prefix(NAME, self._client), 8)
        self._payload = shm_encoding.encode_request(
            {"x": ShmTensor.of(TENSORS["x"], segment.name, 0, stable=True)},
            ShmOffset(segment=segment.name),
            Options(sent_ns=0, boot_id=boot_id()),
        )

    def __call__(self) -> bytes:
        """The rest follows in the loop's next iterations. Gives the replies that have come."""
        head = frames.head(self._daemon.next_topic(self._client, "shm"), len(self._payload))
        with contextlib.suppress(BlockingIOError):
            self._daemon.socket.send(head + self._payload)
            return self._daemon.socket.recv(1 << 16)
        return b""

    def close(self) -> None:
        self._daemon.close()
        self._segment.remove()
