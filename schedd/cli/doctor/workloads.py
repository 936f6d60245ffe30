"""Whether a daemon would load and admit the config's workloads."""

from schedd.cli.doctor.results import Finding
from schedd.cli.inspection.faults import find_faults
from schedd.config import Config
from schedd.daemon.control.plan import plan
from schedd.devices.partitions.lock import gpu_lock
from schedd.errors import ScheddError


def check_workloads(config: Config, *, may_load: bool) -> Finding:
    """Loading takes the daemon's own path. Without it, only the models' files are read."""
    try:
        faults = _refusals(config) if may_load else find_faults(config)
    except ScheddError as error:
        return Finding("workloads", "fail", str(error), "correct it, and run this again")
    if faults:
        required = any(config.workloads[name].required for name in faults)
        detail = "\n".join(f"{name}: {fault}" for name, fault in faults.items())
        mend = "correct it, and run this again" if required else "correct it, or it is left out"
        return Finding("workloads", "fail" if required else "warn", detail, mend)
    if may_load:
        return Finding("workloads", "ok", "each one loads, runs and is admitted")
    detail = "not loaded, as a daemon runs or the machine is not ready; their files show no fault"
    return Finding("workloads", "skip", detail)


def _refusals(config: Config) -> dict[str, str]:
    if (index := config.device.gpu_index) is not None:
        with gpu_lock(index):  # another node's daemon would keep this one from starting
            pass
    admission = plan(config, None, find_faults)
    return {name: str(refusal) for name, refusal in admission.refused.items()}
