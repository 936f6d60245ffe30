"""What systemd and journald hear of the daemon, on real sockets."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import tomli_w

from schedd.system.notify import Notifier
from schedd.trials.daemon import free_port, trial_daemon
from tests.support import Mosquitto, eventually, external, model, settings_for

NODE = f"journaled-{os.getpid()}"


@contextlib.contextmanager
def listening(address):
    """Gives the messages heard so far, each as a dict."""
    heard = []

    def listen():
        while packet := receiver.recv(4096):
            heard.append(dict(line.split("=", 1) for line in packet.decode().splitlines()))

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(address)
        (thread := threading.Thread(target=listen)).start()
        try:
            yield heard
        finally:
            receiver.sendto(b"", address)
            thread.join()


def values(heard, key):
    return [message[key] for message in list(heard) if key in message]


def test_start_reload_and_stop_are_told_although_the_broker_never_comes(monkeypatch):
    name = f"schedd-test-{os.getpid()}"
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    monkeypatch.setenv("WATCHDOG_USEC", "200000")
    settings = settings_for(Mosquitto(), {"moody": model("moody", (2,))})
    with listening(f"\0{name}") as heard, trial_daemon(settings) as daemon:
        eventually(lambda: values(heard, "READY"), 200)
        assert "a job on CPU" in daemon.log
        assert len(extensions := values(heard, "EXTEND_TIMEOUT_USEC")) > 2
        assert values(heard, "STATUS")[-1].startswith("starting; no")
        children = psutil.Process(daemon.process.pid).children()
        assert children
        for child in children:
            assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & child.environ().keys()

        pings = len(values(heard, "WATCHDOG"))
        eventually(lambda: len(values(heard, "WATCHDOG")) > pings + 5)
        assert values(heard, "EXTEND_TIMEOUT_USEC") == extensions

        daemon.config_path.write_text("policy = 'nope\\nREADY=1'")
        asked_us = time.monotonic_ns() // 1000
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(values(heard, "READY")) == 2)
        (reloading,) = (message for message in heard if "RELOADING" in message)
        assert asked_us <= int(reloading["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
        assert "reload rejected: " in values(heard, "STATUS")[-1]

        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
        eventually(lambda: values(heard, "STOPPING"))
    order = [key for m in heard for key in m if key in ("READY", "RELOADING", "STOPPING")]
    assert order == ["READY", "RELOADING", "READY", "STOPPING"]


def test_ready_outlasts_a_full_queue_and_a_status_stays_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("NOTIFY_SOCKET", address := str(tmp_path / "notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(address)
        receiver.setblocking(False)
        notifier = Notifier()
        for _ in range(2000):
            notifier.extend_timeout(1)
        notifier.ready()
        with pytest.raises(BlockingIOError):
            while True:
                assert receiver.recv(4096) != b"READY=1"
        notifier.status("one\nSTOPPING=1")
        assert [receiver.recv(4096) for _ in range(2)] == [b"READY=1", b"STATUS=one STOPPING=1"]


def journal_of(tmp_path, workloads):
    """The lines of a daemon that fails to start, with its standard error as systemd gives it."""
    where = {"broker": {"url": Mosquitto().url}, "metrics": {"listen": f"127.0.0.1:{free_port()}"}}
    path = Path(tmp_path, "schedd.toml")
    path.write_text(tomli_w.dumps(settings_for(None, workloads, node=NODE, **where)))
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as stream:
        with theirs:
            info = os.fstat(theirs.fileno())
            environment = os.environ | {"JOURNAL_STREAM": f"{info.st_dev}:{info.st_ino}"}
            command = [sys.executable, "-m", "schedd", "serve", path]
            process = subprocess.Popen(command, stderr=theirs, env=environment)
        lines = stream.read().splitlines()
    assert process.wait() == 1
    return lines


def test_each_line_for_journald_has_its_priority_and_no_time(tmp_path):
    lines = journal_of(tmp_path, {"a": external(50, 10), "b": external(50, 20)})
    assert lines[0].startswith(f"<6>node {NODE} is starting")
    assert lines[-2].startswith(f"<3>{tmp_path}/schedd.toml: workloads.a: refused")
    assert lines[-1].startswith("<3>workloads.b: refused")
    assert {line[:3] for line in lines} <= {"<3>", "<4>", "<6>"}
