"""Ordering and mutual exclusion between processes that share memory, on Arm as on x86."""

import ctypes
import platform
import threading

REORDERS_STORES = platform.machine() != "x86_64"
_libc = ctypes.PyDLL(None)  # which keeps the GIL, as none of these calls waits
_libc.sem_init.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_uint
_libc.sem_trywait.argtypes = _libc.sem_post.argtypes = (ctypes.c_void_p,)


class Token:
    """A POSIX semaphore that nobody waits on. Of all who try to take it, exactly one gets it."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._count = ctypes.c_uint32.from_address(address)

    def reset(self, *, offered: bool) -> None:
        """Only while nobody else uses it."""
        _libc.sem_init(self._address, True, offered)

    def offer(self) -> None:
        """Its taker sees all that was written before. Only in memory that is trusted."""
        _libc.sem_post(self._address)

    @property
    def is_offered(self) -> bool:
        return self._count.value > 0

    def take(self) -> bool:
        return not _libc.sem_trywait(self._address)


def fence() -> None:
    """No access to memory moves across this, since a release and then an acquire stay in order."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
