"""Whether the device keeps its speed through idle gaps and heat."""

import contextlib
from pathlib import Path

from schedd.cli.doctor.results import Finding
from schedd.devices import jetson
from schedd.devices.readings import GpuReadings

CPUFREQ = Path("/sys/devices/system/cpu/cpufreq")
_NO_TROUBLE = ("idle", "clock_setting", "sync_boost")
_NEAR_FULL_SPEED = 0.8
_AFTER_A_GAP = "so a job after an idle gap runs slower, and less is admitted"


def check_gpu_clocks(gpu_index: int) -> Finding:
    with contextlib.closing(GpuReadings(gpu_index)) as gpu:
        readings = {
            (sample.name.removeprefix("schedd_gpu_"), *sample.labels.values()): sample.value
            for family in gpu.collect()
            for sample in family.samples
        }
    active = [key[1] for key, value in readings.items() if key[0] == "throttled" and value]
    if reasons := [reason.replace("_", " ") for reason in active if reason not in _NO_TROUBLE]:
        detail = f"held down by: {', '.join(reasons)}"
        return Finding("clocks", "warn", detail, "check the cooling and the power supply")
    if (locked := jetson.clocks_locked()) is not None:
        if locked:
            return Finding("clocks", "ok", "locked")
        return Finding("clocks", "warn", f"not locked, {_AFTER_A_GAP}", "run `sudo jetson_clocks`")
    now, most = (readings.get((key, "sm"), 0) / 1e6 for key in ("clock_hertz", "max_clock_hertz"))
    if not (now and most):
        return Finding("clocks", "skip", "the driver does not tell them")
    detail = f"the SMs are at {now:.0f} of {most:.0f} MHz"
    if now >= _NEAR_FULL_SPEED * most or "clock_setting" in active:
        return Finding("clocks", "ok", detail)
    mend = f"run `sudo nvidia-smi -i {gpu_index} --lock-gpu-clocks={most:.0f},{most:.0f}`"
    return Finding("clocks", "warn", f"{detail}, {_AFTER_A_GAP}", mend)


def check_cpu_clocks() -> Finding:
    governors = {path.read_text().strip() for path in CPUFREQ.glob("policy*/scaling_governor")}
    if not governors:
        return Finding("clocks", "skip", "this system does not tell the CPU's")
    detail = f"the CPU's governor is {' and '.join(sorted(governors))}"
    if governors == {"performance"}:
        return Finding("clocks", "ok", detail)
    mend = "run `sudo cpupower frequency-set --governor performance`"
    return Finding("clocks", "warn", f"{detail}, {_AFTER_A_GAP}", mend)
