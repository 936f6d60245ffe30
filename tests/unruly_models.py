"""Models that start processes or print."""

import ctypes
import os
import signal
import subprocess
import time

from tests.models import moody


def parent():
    """Its children ignore SIGTERM. The last has a session of its own, and the worker's sockets."""
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 300"])
    for leave in (False, True):
        if not os.fork():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if leave:
                os.setsid()
            time.sleep(300)
            os._exit(0)
    return moody()


def talker():
    print("from Python")
    ctypes.CDLL(None).puts(b"from C")
    os.system("echo from a child")
    return moody()
