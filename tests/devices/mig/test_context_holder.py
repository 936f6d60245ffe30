import os
import socket
import subprocess
import sys

import pytest
from cuda.bindings import driver

from schedd.devices.mig import context_holder

CALLS = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuMemAlloc"]
CALLS += ["cuMemsetD32", "cuCtxSynchronize"]


@pytest.fixture
def systemd(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(f"\0schedd-test-keeper-{os.getpid()}")
        notices.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@schedd-test-keeper-{os.getpid()}")
        yield notices


def stub_cuda(monkeypatch, failing=None):
    for name in CALLS:
        status = driver.CUresult(100 if name == failing else 0)
        monkeypatch.setattr(driver, name, lambda *arguments, status=status: (status, 1))


def test_it_reports_ready_and_then_waits(monkeypatch, systemd):
    stub_cuda(monkeypatch)
    monkeypatch.setattr(context_holder.signal, "pause", lambda: sys.exit("waiting"))
    with pytest.raises(SystemExit, match="waiting"):
        context_holder.main()
    assert systemd.recv(64) == b"READY=1"


@pytest.mark.parametrize("failing", CALLS)
def test_it_is_not_ready_unless_work_ran(monkeypatch, systemd, failing):
    stub_cuda(monkeypatch, failing)
    with pytest.raises(SystemExit, match="CUDA_ERROR_NO_DEVICE"):
        context_holder.main()
    with pytest.raises(BlockingIOError):
        systemd.recv(64)


@pytest.mark.gpu
def test_it_holds_a_context_on_a_real_gpu(systemd):
    systemd.settimeout(60)
    with subprocess.Popen([sys.executable, "-m", context_holder.__name__]) as process:
        try:
            assert systemd.recv(64) == b"READY=1"
            assert process.poll() is None
        finally:
            process.terminate()
