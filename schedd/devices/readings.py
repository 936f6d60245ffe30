"""A GPU's present state. A reading that it does not give is left out, never shown as zero."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pynvml
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from schedd.devices import jetson
from schedd.devices.nvml import optional, session

_CLOCKS = {"sm": pynvml.NVML_CLOCK_SM, "memory": pynvml.NVML_CLOCK_MEM}
_THROTTLE_REASONS = {
    "idle": pynvml.nvmlClocksEventReasonGpuIdle,
    "clock_setting": pynvml.nvmlClocksEventReasonApplicationsClocksSetting,
    "power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "power_brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "software_thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    "hardware_thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hardware_slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
    "sync_boost": pynvml.nvmlClocksEventReasonSyncBoost,
}


class GpuReadings(Collector):
    """Keeps NVML open until `close`, and while it is open the MIG mode cannot change."""

    def __init__(self, gpu_index: int) -> None:
        self._open = contextlib.ExitStack()
        self._open.enter_context(session())
        self._handle = optional(pynvml.nvmlDeviceGetHandleByIndex, gpu_index)

    def close(self) -> None:
        self._handle = None
        self._open.close()

    def read(self, getter: Callable[..., Any], *arguments: Any) -> Any:
        handle = self._handle
        return None if handle is None else optional(getter, handle, *arguments)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        read = self.read
        celsius = read(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU)
        yield from _gauge("temperature_celsius", "The GPU's temperature.", celsius)
        for name, meaning, getter in (
            ("power_watts", "The power drawn.", pynvml.nvmlDeviceGetPowerUsage),
            ("power_limit_watts", "The limit in force.", pynvml.nvmlDeviceGetEnforcedPowerLimit),
        ):
            if milliwatts := read(getter):
                yield from _gauge(name, meaning, milliwatts / 1e3)
        for name, meaning, getter in (
            ("clock_hertz", "The present clock.", pynvml.nvmlDeviceGetClockInfo),
            ("max_clock_hertz", "The highest clock.", pynvml.nvmlDeviceGetMaxClockInfo),
        ):
            hertz = {key: mhz * 1e6 for key, c in _CLOCKS.items() if (mhz := read(getter, c))}
            yield from _gauges(name, meaning, "clock", hertz)
        if busy := read(pynvml.nvmlDeviceGetUtilizationRates):
            shares = {"sm": busy.gpu / 100, "memory": busy.memory / 100}
            yield from _gauges("utilization_ratio", "The share of time in use.", "unit", shares)
        if (memory := read(pynvml.nvmlDeviceGetMemoryInfo)) and memory.total:
            yield from _gauge("memory_used_bytes", "Memory in use by any process.", memory.used)
            yield from _gauge("memory_total_bytes", "All of the GPU's memory.", memory.total)

        active = self._throttle_reasons()
        yield from _gauges("throttled", "1 while this holds the clocks down.", "reason", active)
        locked = jetson.clocks_locked()
        if locked is None and active.get("clock_setting"):  # NVML cannot tell "not locked"
            locked = True
        yield from _gauge("clocks_locked", "1 if the clocks are fixed.", locked)

    def _throttle_reasons(self) -> dict[str, bool]:
        active = self.read(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if active is None:
            return {}
        known = self.read(pynvml.nvmlDeviceGetSupportedClocksEventReasons)
        return {
            reason: bool(active & bit)
            for reason, bit in _THROTTLE_REASONS.items()
            if known is None or (known | active) & bit
        }


def power_mode(gpu_index: int) -> str:
    """The settings that decide the GPU's speed, as a text that changes only when they do."""
    if (mode := jetson.nvpmodel_mode()) is not None:
        return f"nvpmodel {mode}" + (", clocks locked" if jetson.clocks_locked() else "")
    with contextlib.closing(GpuReadings(gpu_index)) as gpu:
        milliwatts = gpu.read(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        settings = [f"{milliwatts / 1e3:g} W"] if milliwatts else []
        for name, clock in _CLOCKS.items():
            if mhz := (
                gpu.read(pynvml.nvmlDeviceGetApplicationsClock, clock)
                or gpu.read(pynvml.nvmlDeviceGetMaxClockInfo, clock)
            ):
                settings.append(f"{name} {mhz} MHz")
    return ", ".join(settings)


def process_gpu_bytes(pid: int) -> int | None:
    """None where NVML does not count it, as on Jetson and in most containers."""
    used = 0
    with session():
        for index in range(optional(pynvml.nvmlDeviceGetCount) or 0):
            for handle in _process_holders(index):
                processes = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
                used += max((p.usedGpuMemory or 0 for p in processes if p.pid == pid), default=0)
    return used or None


def _process_holders(index: int) -> list[Any]:
    """The GPU's MIG devices, or else the GPU. Only root may ask a split GPU as a whole."""
    gpu = optional(pynvml.nvmlDeviceGetHandleByIndex, index)
    if gpu is None:
        return []
    slots = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
    found = (optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot) for slot in slots)
    return [handle for handle in found if handle is not None] or [gpu]


def _gauge(name: str, meaning: str, value: float | None) -> Iterator[GaugeMetricFamily]:
    if value is not None:
        yield GaugeMetricFamily(f"schedd_gpu_{name}", meaning, value=float(value))


def _gauges(
    name: str, meaning: str, label: str, values: Mapping[str, float]
) -> Iterator[GaugeMetricFamily]:
    if values:
        family = GaugeMetricFamily(f"schedd_gpu_{name}", meaning, labels=[label])
        for key, value in values.items():
            family.add_metric([key], float(value))
        yield family
