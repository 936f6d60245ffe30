"""What every benchmark needs: a broker, daemons, client processes, and a record of the run."""

import contextlib
import importlib.metadata
import os
import platform
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import psutil
import pynvml

from schedd.config.schema import DeviceConfig
from schedd.devices.nvml import optional
from schedd.devices.partitions.layout import only_visible
from schedd.devices.probe import ProbeFailed, describe_gpu
from schedd.devices.readings import GpuReadings
from schedd.errors import ScheddError
from schedd.protocol.status import Status
from schedd.system.terminal import note
from schedd.trials import catalog
from schedd.trials.bench.records import Failed, Model, Record, Run
from schedd.trials.broker import TrialBroker, trial_broker
from schedd.trials.catalog import Table
from schedd.trials.daemon import TrialDaemon, trial_daemon
from schedd.trials.remote import Remote

LOAD_S, _LEAVE_S = 180, 15
_PACKAGES = "schedd", "torch", "torchvision", "transformers", "cuda-bindings", "paho-mqtt", "uvloop"


class Session:
    def __init__(self, device: DeviceConfig, broker: TrialBroker, file: BinaryIO) -> None:
        self.device, self.broker, self._file = device, broker, file
        self.on_gpu = device.gpu_index is not None
        self.models = catalog.GPU_MODELS if self.on_gpu else catalog.CPU_MODELS
        self.visible = only_visible(device.gpu_index)
        self.run = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()) + f"-{os.getpid()}"
        self.flawless = True
        self._began = time.monotonic()

    def say(self, text: str) -> None:
        elapsed_s = time.monotonic() - self._began
        note(f"[{elapsed_s:5.0f} s] {text}")

    def write(self, record: Record) -> None:
        record.run = self.run
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()

    def fail(self, what: str, error: object) -> None:
        self.say(f"{what} failed: {error}")
        self.flawless = False
        self.write(Failed(what, str(error)))

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is written down, and the run goes on."""
        try:
            yield
        except ScheddError as error:
            self.fail(what, error)

    def deadline_ms(self, on_gpu: float) -> float:
        return on_gpu if self.on_gpu else 60_000

    def daemon(
        self, workloads: Mapping[str, Table], *, gates: bool = True
    ) -> contextlib.AbstractContextManager[TrialDaemon]:
        device = {"id": self.device.id, "gates": gates}
        return trial_daemon({"device": device, "workloads": workloads, **self.broker.settings})

    def wait_ready(self, daemon: TrialDaemon) -> Status:
        status = daemon.wait_ready(LOAD_S)
        self.say(f"the daemon is ready:\n{daemon.log.rstrip()}")
        for name, workload in status.workloads.items():
            self.write(Model(name, execution=workload.execution))
        return status

    def reload(self, daemon: TrialDaemon, workloads: Mapping[str, Table], **keys: str) -> Status:
        status = daemon.reload(LOAD_S, workloads=workloads, **keys)
        if status.reload and status.reload.problem:
            raise ScheddError(status.reload.problem)
        return status

    def replace(self, daemon: TrialDaemon, workloads: Mapping[str, Table], **keys: str) -> None:
        """Reloads, and waits for the workers that are left out to end, which disturbs a device."""
        before = _worker_pids(daemon.wait_ready(LOAD_S))
        children = psutil.Process(daemon.process.pid).children(recursive=True)
        leaving = before - _worker_pids(self.reload(daemon, workloads, **keys))
        psutil.wait_procs([child for child in children if child.pid in leaving], _LEAVE_S)

    def bare(self, tables: Mapping[str, Table], **env: str) -> Remote:
        remote = Remote("schedd.trials.bench.bare:Bare", self.on_gpu, env=self.visible | env)
        remote.tell("load", tables)
        return remote


def _worker_pids(status: Status) -> set[int | None]:
    return {workload.worker_pid for workload in status.workloads.values()}


def transport_url(transport: str, daemon: TrialDaemon, status: Status) -> str:
    assert status.socket is not None
    return daemon.url if transport == "mqtt" else status.socket


@contextlib.contextmanager
def open_session(device_id: str, broker_url: str | None, path: Path) -> Iterator[Session]:
    try:
        device = DeviceConfig(id=device_id)
    except ValueError:
        raise ScheddError(f'{device_id!r} is not a device: write "cuda:0" or "cpu"') from None
    name, versions = _hardware(device.gpu_index)
    try:
        file = path.open("xb")
    except OSError as error:
        raise ScheddError(f"{path}: {error.strerror}; choose another --out") from None
    with file, trial_broker(broker_url) as broker:
        bench = Session(device, broker, file)
        cpu = f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}"
        command = shlex.join(["schedd", *sys.argv[1:]])
        bench.write(Run(command, name, cpu, broker.description, versions | _versions()))
        bench.say(f"on {name}, through {broker.description}")
        yield bench


def _hardware(gpu_index: int | None) -> tuple[str, dict[str, Any]]:
    if gpu_index is None:
        return "the CPU, with small stand-ins for the models", {}
    try:
        describe_gpu(only_visible(gpu_index), measure=False)
    except ProbeFailed as cause:
        raise ScheddError(
            f"no usable GPU ({cause}): run `schedd doctor`, or try it out with --device cpu"
        ) from None
    with contextlib.closing(GpuReadings(gpu_index)) as gpu:
        name = gpu.read(pynvml.nvmlDeviceGetName)
        driver = optional(pynvml.nvmlSystemGetDriverVersion)
    return name or f"GPU {gpu_index}", {"driver": driver} if driver else {}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "linux": platform.release()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
