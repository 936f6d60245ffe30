import contextlib
from types import SimpleNamespace as Struct

import pynvml
import pytest

from schedd.devices import jetson
from schedd.devices.readings import GpuReadings, power_mode, process_gpu_bytes


def series():
    with contextlib.closing(GpuReadings(0)) as readings:
        return {
            " ".join(
                [sample.name.removeprefix("schedd_gpu_"), *sample.labels.values()]
            ): sample.value
            for family in readings.collect()
            for sample in family.samples
        }


def missing_library():
    raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


def test_what_nvml_does_not_give_is_left_out(nvml):
    nvml(
        DeviceGetTemperature=51, DeviceGetMemoryInfo=Struct(used=0, total=0), DeviceGetPowerUsage=0
    )
    assert series() == {"temperature_celsius": 51}


def test_without_nvml_nothing_is_known(nvml):
    nvml(Init=missing_library, DeviceGetHandleByIndex=lambda _: missing_library())
    assert (series(), power_mode(0), process_gpu_bytes(1)) == ({}, "", None)


def test_readings_are_in_base_units(nvml):
    nvml(
        DeviceGetPowerUsage=71500,
        DeviceGetEnforcedPowerLimit=700000,
        DeviceGetClockInfo=lambda _, clock: 1980 if clock == pynvml.NVML_CLOCK_SM else 0,
        DeviceGetApplicationsClock=1500,
        DeviceGetUtilizationRates=Struct(gpu=40, memory=0),
        DeviceGetMemoryInfo=Struct(used=1, total=8),
        DeviceGetCurrentClocksEventReasons=0b010,
        DeviceGetSupportedClocksEventReasons=0b110,
    )
    assert series() == {
        "power_watts": 71.5,
        "power_limit_watts": 700,
        "clock_hertz sm": 1.98e9,
        "utilization_ratio sm": 0.4,
        "utilization_ratio memory": 0,
        "memory_used_bytes": 1,
        "memory_total_bytes": 8,
        "throttled clock_setting": 1,
        "throttled power_cap": 0,
        "clocks_locked": 1,
    }
    assert power_mode(0) == "700 W, sm 1500 MHz, memory 1500 MHz"


@pytest.mark.parametrize(
    ("least", "locked", "mode"), [(315, 0, "nvpmodel 2"), (1575, 1, "nvpmodel 2, clocks locked")]
)
def test_a_jetson_tells_its_mode_and_clocks_in_files(nvml, least, locked, mode):
    jetson.NVPMODEL_STATUS.write_text("pmode:0002 fmode:quiet")
    clock = jetson.DEVFREQ / "gpu-gpc-0"
    clock.mkdir(parents=True)
    (clock / "min_freq").write_text(f"{least}000000\n")
    (clock / "max_freq").write_text("1575000000\n")
    assert (series(), power_mode(0)) == ({"clocks_locked": locked}, mode)


def test_a_process_is_found_on_a_gpu_or_inside_mig(nvml):
    running = {
        "gpu": [Struct(pid=1, usedGpuMemory=700), Struct(pid=2, usedGpuMemory=None)],
        "mig": [Struct(pid=3, usedGpuMemory=90), Struct(pid=4, usedGpuMemory=0)],
    }
    nvml(DeviceGetComputeRunningProcesses=running.get)
    assert [process_gpu_bytes(pid) for pid in (1, 2, 9)] == [700, None, None]
    nvml(DeviceGetMaxMigDeviceCount=1, DeviceGetMigDeviceHandleByIndex="mig")
    assert [process_gpu_bytes(pid) for pid in (3, 4)] == [90, None]
