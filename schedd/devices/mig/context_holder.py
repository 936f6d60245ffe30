"""Holds a CUDA context on Thor's 1g instance for as long as the instance exists.

Once the 2g instance has a context, the first one on the 1g instance can hang. With this one open
beforehand, a worker's is never the first. systemd runs it with CUDA_VISIBLE_DEVICES set.
Unit names and messages call it the keeper.
"""

import signal
import sys

from schedd.system.cuda_driver import CudaError, call, cu
from schedd.system.notify import Notifier

_PROBE_WORDS = 1024


def _open_context() -> None:
    call(cu.cuInit, 0)
    device = call(cu.cuDeviceGet, 0)
    call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, device))
    # A bad instance opens a context all the same, and hangs at its first allocation or work.
    memory = call(cu.cuMemAlloc, 4 * _PROBE_WORDS)
    call(cu.cuMemsetD32, memory, 0, _PROBE_WORDS)
    call(cu.cuCtxSynchronize)


def main() -> None:
    try:
        _open_context()
    except CudaError as error:
        sys.exit(str(error))
    Notifier().ready()
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
