"""Estimates how many of the bytes that a run asks for come from off the chip."""

from collections import OrderedDict
from collections.abc import Iterable


def off_chip_bytes(accesses: Iterable[tuple[int, int]], cache_bytes: int) -> int:
    """Replays whole buffers through a least-recently-used cache that starts cold.

    A miss costs the buffer's size once: as a fetch if it is read, as a write-back if it is written.
    """
    cached: OrderedDict[int, int] = OrderedDict()
    held = missed = 0
    for buffer, size in accesses:
        known = cached.pop(buffer, 0)
        missed += max(0, size - known)
        cached[buffer] = size
        held += size - known
        while held > cache_bytes:
            held -= cached.popitem(last=False)[1]
    return missed
