"""A worker process: one thread for each workload, until the daemon stops it or dies."""

import contextlib
import functools
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import psutil

from schedd.system.logs import log_to_stderr
from schedd.system.processes import begin_as_child
from schedd.worker.cpu import CpuRunner
from schedd.worker.instance import ModelInstance
from schedd.worker.messages import Load, WorkerSetup
from schedd.worker.runner import Runner
from schedd.worker.slot import ControlWords

_FINISH_S = 1.0


def run(setup: WorkerSetup) -> NoReturn:
    logging.root.handlers.clear()  # the fork server's
    log_to_stderr(f"worker {os.getpid()}")
    sys.setswitchinterval(100e-6)  # a group's threads must not keep each other waiting for 5 ms
    gc.set_threshold(50_000)  # until warm-up: imports make many objects, and little garbage
    gc.enable()
    instances = [
        ModelInstance(channel, slot, _runner_factory(setup)) for channel, slot in setup.channels
    ]
    signal.signal(signal.SIGTERM, lambda *_: _leave(instances))
    # A model that terminates a fork of its own must not thereby open the gates, which it shares.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # A stopped CPU worker could not handle a signal. A GPU worker has gates to open first.
    begin_as_child(signal.SIGKILL if setup.cores else signal.SIGTERM)
    _ignore_exit_handlers()
    if setup.cores:
        os.sched_setaffinity(0, setup.cores)

    ended = threading.Event()

    def serve(instance: ModelInstance) -> None:
        try:
            with contextlib.suppress(ConnectionError):  # the daemon died
                instance.serve()
        finally:
            ended.set()

    for instance in instances:
        threading.Thread(target=serve, args=[instance], daemon=True).start()
    ended.wait()
    _leave(instances)


def _runner_factory(setup: WorkerSetup) -> Callable[[Load, ControlWords], Runner]:
    if setup.cores:
        return functools.partial(CpuRunner, setup)
    from schedd.worker.cuda.runner import CudaRunner

    return functools.partial(CudaRunner, setup)


def _ignore_exit_handlers() -> None:
    """Scripts set them when imported, which Python refuses in a thread. Exits are schedd's."""
    install = signal.signal

    def unless_for_exit(number: int, handler: Any) -> Any:
        in_a_model = threading.current_thread() is not threading.main_thread()
        if in_a_model and number in (signal.SIGINT, signal.SIGTERM):
            return signal.getsignal(number)
        return install(number, handler)

    signal.signal = unless_for_exit  # type: ignore[assignment]


def _leave(instances: Sequence[ModelInstance]) -> NoReturn:
    """A context is never torn down while its work waits at a gate."""
    for instance in instances:
        instance.words.set(ControlWords.CANCEL, True)
        instance.words.set(ControlWords.GATE, True)
    give_up = time.monotonic() + _FINISH_S
    while any(instance.busy for instance in instances) and time.monotonic() < give_up:
        time.sleep(0.005)
    for child in psutil.Process().children(recursive=True):  # a model's
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(0)
