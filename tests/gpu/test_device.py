import contextlib
import json
import os

import pytest

from schedd.devices import load_record
from schedd.devices.architectures import table_values
from schedd.devices.probe import probe_gpu
from schedd.devices.readings import GpuReadings, power_mode, process_gpu_bytes
from tests.support import schedd

pytestmark = pytest.mark.gpu


def test_the_card_is_described_measured_and_saved(tmp_path):
    import torch

    result = schedd("device", "--json", "--save", tmp_path / "card.toml")
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    card, known = json.loads(result.stdout), torch.cuda.get_device_properties(0)
    expected = {
        "device_name": known.name,
        "compute_capability": f"{known.major}.{known.minor}",
        "sm_count": known.multi_processor_count,
        "max_threads_per_sm": known.max_threads_per_multi_processor,
        "registers_per_sm": known.regs_per_multiprocessor,
        "shared_memory_per_sm_bytes": known.shared_memory_per_multiprocessor,
        "shared_memory_per_block_optin_bytes": known.shared_memory_per_block_optin,
        "l2_bytes": known.L2_cache_size,
        "memory_bytes": known.total_memory,
        "integrated": bool(known.is_integrated),
    }
    assert {key: card[key] for key in expected} == expected
    assert table_values(card["compute_capability"]).items() <= card.items()
    assert 0 < card["free_memory_bytes"] <= card["memory_bytes"]
    assert 0 < card["sm_group"] <= card["sm_count"]
    assert card["bandwidth_source"] == "measured"
    peak = card["datasheet_bandwidth_gbps"] or card["theoretical_bandwidth_gbps"]
    assert 0.5 * peak < card["bandwidth_gbps"] < peak

    saved = load_record(str(tmp_path / "card.toml")).model_dump(mode="json")
    assert saved == {key: card[key] for key in saved} | {"free_memory_bytes": None}


def test_a_probe_need_not_measure():
    record = probe_gpu({}, measure=False)
    assert record.timed_copy_gbps is None
    assert record.driver_version
    assert record.sm_group


def test_readings():
    import torch

    held = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    with contextlib.closing(GpuReadings(0)) as readings:
        samples = [sample for family in readings.collect() for sample in family.samples]
    used = process_gpu_bytes(os.getpid())
    print(*samples, power_mode(0), used, sep="\n")
    values = {sample.name: sample.value for sample in samples}
    assert 0 < values["schedd_gpu_temperature_celsius"] < 110
    assert power_mode(0) == power_mode(0) != ""
    assert used is None or used > held.nbytes  # in a container NVML lists the host's process ids
