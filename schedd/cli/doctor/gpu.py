"""The driver, CUDA, MIG and gates."""

import os
from collections.abc import Iterator
from pathlib import Path

from schedd.cli.doctor.frameworks import PROBE
from schedd.cli.doctor.results import Finding
from schedd.config import Config
from schedd.devices import DeviceRecord
from schedd.devices.mig import planner
from schedd.devices.mig.errors import APPLY_AS_ROOT
from schedd.devices.mig.gpu import Gpu
from schedd.devices.mig.layout import wanted_partitions
from schedd.devices.mig.nvml import Nvml
from schedd.devices.partitions.acquire import find_partitions
from schedd.devices.partitions.layout import cuda_environment
from schedd.devices.partitions.lock import gpu_lock_if_free
from schedd.devices.probe import ProbeFailed, ask_child
from schedd.errors import ScheddError

DEVICE_FILES = [Path("/dev", name) for name in ("nvidiactl", "nvidia-uvm", "nvmap")]
_LEAST_CUDA = 13
_UPGRADE = "install a driver for CUDA 13: R580 or newer, JetPack 7 on Thor or 7.2 on Orin"


def no_gpu(cause: str, config: Config | None) -> Finding:
    """A failure only if a config asks for that GPU."""
    mend = f'{_UPGRADE}; check device.id; or set device.id = "cpu"'
    for path in DEVICE_FILES:
        if path.exists() and not os.access(path, os.R_OK | os.W_OK):
            mend = f"this user may not open {path}: join its group, usually video, and log in again"
    return Finding("driver", "fail" if config else "warn", f"no usable GPU ({cause})", mend)


def check_driver(gpu: DeviceRecord) -> Iterator[Finding]:
    driver = f", driver {gpu.driver_version}" if gpu.driver_version else ""
    yield Finding("driver", "ok", f"{gpu.device_name}, {gpu.sm_count} SMs{driver}")
    detail = f"the driver has CUDA {gpu.cuda_version}; compute capability {gpu.compute_capability}"
    if float(gpu.cuda_version or 0) >= _LEAST_CUDA:
        yield Finding("CUDA", "ok", detail)
    else:
        yield Finding("CUDA", "fail", detail, _UPGRADE)


def check_mig(config: Config, *, capable: bool) -> Finding:
    gpu = Gpu.of(config)
    if config.device.split == "mig":
        return _check_layout(config, gpu)
    if Nvml(gpu.index).mig_enabled():
        detail = f'MIG mode is on, and device.split = "{config.device.split}" needs the whole GPU'
        return Finding("MIG", "fail", detail, 'set split = "mig", or `sudo schedd partition reset`')
    if not capable:
        return Finding("MIG", "ok", "this GPU or driver has none, and none is asked for")
    return Finding("MIG", "ok", f"supported and off; {_rights()}")


def _check_layout(config: Config, gpu: Gpu) -> Finding:
    try:
        state = gpu.read()
        plan = planner.plan(state, wanted_partitions(config) or {})
    except ScheddError as error:
        return Finding("MIG", "fail", "the config's layout cannot be had", str(error))
    if plan.in_place:
        return Finding("MIG", "ok", "the config's layout is in place, so the daemon needs no root")
    detail = "the config's layout is not in place"
    if plan.blocked:
        return Finding("MIG", "fail", detail, plan.blocked)
    may_apply = os.geteuid() == 0 and state.privileged
    return Finding("MIG", "warn" if may_apply else "fail", f"{detail}; {_rights()}", APPLY_AS_ROOT)


def _rights() -> str:
    return f"changing it needs root, which this user is{'' if os.geteuid() == 0 else ' not'}"


def check_gates(config: Config) -> Iterator[Finding]:
    """Runs a worker's self-test wherever a worker would."""
    if not config.device.gates:
        yield Finding("gates", "skip", "device.gates is false, so work is paused from the host")
        return
    try:
        partitions = find_partitions(config).values()
    except ScheddError:
        yield Finding("gates", "skip", "the partitions are not in place")
        return
    places = {p.name if p.instance else "": cuda_environment(config, p) for p in partitions}
    with gpu_lock_if_free(config.device.gpu_index) as free:
        if not free:
            detail = "a daemon has the GPU, and a test would disturb it; its log says how it pauses"
            yield Finding("gates", "skip", detail)
            return
        for name, environment in places.items():
            yield _prove_gates(f"{name}: " if name else "", environment)


def _prove_gates(where: str, environment: dict[str, str]) -> Finding:
    try:
        return Finding("gates", "ok", where + ask_child(PROBE, "gates", environment))
    except ProbeFailed as cause:
        mend = (
            "try a newer driver. Until then schedd pauses work from the host, which is slower; "
            "device.gates = false spares each worker this test"
        )
        return Finding("gates", "warn", f"{where}{cause}", mend)
