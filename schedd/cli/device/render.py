"""What `schedd device` prints."""

from typing import Any

from schedd.admission import residency
from schedd.admission.bandwidth import budget_bandwidth, theoretical_gbps
from schedd.devices.architectures import features
from schedd.devices.record import DeviceRecord
from schedd.errors import ScheddError

_FEATURE_NAMES = {
    "fp8": "FP8",
    "fp4": "FP4",
    "clusters": "clusters",
    "concurrent_managed_access": "concurrent managed access",
    "mig": "MIG",
    "graphics_in_mig": "graphics in MIG",
}
_ANSWERS = {True: "yes", False: "no", None: "unknown"}


def device_json(device: DeviceRecord, threads_per_block: int) -> dict[str, Any]:
    if threads_per_block > device.max_threads_per_block:
        raise ScheddError(
            f"--threads-per-block {threads_per_block}: a block on {device.device_name} has at "
            f"most {device.max_threads_per_block} threads"
        )
    kernel = residency.Kernel(1, threads_per_block, registers=0, shared_bytes=0)
    budget, theoretical = budget_bandwidth(device), theoretical_gbps(device)
    return {
        **device.model_dump(mode="json"),
        "features": features(device),
        "bandwidth_gbps": budget and round(budget.value, 1),
        "bandwidth_source": budget and budget.origin,
        "theoretical_bandwidth_gbps": theoretical and round(theoretical, 1),
        "resident_threads": device.sm_count * device.max_threads_per_sm,
        "threads_per_block": threads_per_block,
        "blocks_per_sm": residency.blocks_per_sm(device, kernel),
        "occupancy": residency.occupancy(device, kernel),
    }


def device_text(device: DeviceRecord, facts: dict[str, Any]) -> str:
    free = device.free_memory_bytes
    sections: dict[str, dict[str, object]] = {
        device.device_name: {
            "compute capability": device.compute_capability,
            "CUDA": device.cuda_version,
            "driver": device.driver_version,
            "memory": _mib(device.memory_bytes) + (", shared with the CPU" * device.integrated),
            "free memory": None if free is None else _mib(free),
            "L2 cache": _mib(device.l2_bytes),
        },
        "Residency": {
            "SMs": device.sm_count,
            "smallest green context": device.sm_group and f"{device.sm_group} SMs",
            "each SM": f"{device.max_threads_per_sm} threads, {device.max_blocks_per_sm} blocks, "
            f"{device.registers_per_sm} registers, "
            f"{device.shared_memory_per_sm_bytes / 1024:g} KiB of shared memory",
            "budget": f"{facts['resident_threads']} threads",
            f"{facts['threads_per_block']}-thread blocks": f"{facts['blocks_per_sm']} an SM, "
            f"{facts['occupancy']:.1%} occupancy",
        },
        "Bandwidth": {
            "budget": _gbps(facts["bandwidth_gbps"], f" ({facts['bandwidth_source']})")
            or "unknown: run `schedd device --save FILE` on the GPU, which measures it",
            "measured on this GPU": _gbps(device.timed_copy_gbps, " (a timed copy)"),
            "theoretical": _theoretical(device),
            "datasheet": _gbps(device.datasheet_bandwidth_gbps),
            "measured on another unit": _gbps(device.measured_bandwidth_gbps, " (published)"),
        },
        "Allows": {
            **{_FEATURE_NAMES[key]: _ANSWERS[has] for key, has in facts["features"].items()},
            "MIG profiles": ", ".join(profile.name for profile in device.mig_profile),
        },
    }
    lines = []
    for title, rows in sections.items():
        lines += [title, *(f"  {key:<27}{value}" for key, value in rows.items() if value)]
    notes = list(device.notes)
    if device.from_architecture_tables:
        notes.append(f"From architecture tables: {', '.join(device.from_architecture_tables)}.")
    if notes:
        lines += ["Notes", *(f"  {note}" for note in notes)]
    return "\n".join(lines)


def _theoretical(device: DeviceRecord) -> str:
    if not device.memory_clock_khz or not device.memory_bus_width_bits:
        return "unknown: the memory clock or the bus width is not reported"
    formula = f"2 x {device.memory_clock_khz / 1e3:g} MHz x {device.memory_bus_width_bits} bits / 8"
    warning = "; never a budget on an integrated GPU" * device.integrated
    return _gbps(theoretical_gbps(device), f" ({formula}{warning})")


def _gbps(value: float | None, remark: str = "") -> str:
    return "" if value is None else f"{value:.1f} GB/s{remark}"


def _mib(size: int) -> str:
    return f"{size / 2**20:g} MiB"
