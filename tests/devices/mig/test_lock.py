import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from schedd.devices.partitions.lock import gpu_lock
from schedd.errors import ScheddError

# No daemon on this machine, and no other test run, uses this one.
GPU = 1000 + os.getpid()
HOLDER = """
import os, subprocess, time
from schedd.devices.partitions.lock import gpu_lock
with gpu_lock({gpu}):
    {then}
    print("held", flush=True)
    time.sleep(60)
"""


@contextmanager
def holder(then="pass"):
    command = [sys.executable, "-c", HOLDER.format(gpu=GPU, then=then)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_second_taker_is_told_who_holds_it():
    with (
        holder() as process,
        gpu_lock(GPU + 1),
        pytest.raises(ScheddError, match=f"process {process.pid} .*python"),
        gpu_lock(GPU),
    ):
        pass


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
def test_it_holds_across_users():
    with holder("os.setuid(65534)"), pytest.raises(ScheddError, match="is held"), gpu_lock(GPU):
        pass


def test_it_is_released_on_leaving_and_not_taken_twice():
    for _ in range(2):
        with gpu_lock(GPU), pytest.raises(ScheddError, match=str(os.getpid())), gpu_lock(GPU):
            pass


@pytest.mark.parametrize(
    "child",
    [
        "subprocess.Popen(['sleep', '60'], close_fds=False)",
        "r, w = os.pipe(); os.read(r, 1) if os.fork() else (os.write(w, b'x'), time.sleep(60))",
    ],
)
def test_kill_9_releases_it_though_children_live_on(child):
    with holder(child) as process:
        process.kill()
        process.wait()
        with gpu_lock(GPU):
            assert os.killpg(process.pid, 0) is None  # The child is still there.
