import time
from types import SimpleNamespace as Struct

import psutil
import pytest

from schedd.devices import probe, probe_process
from schedd.errors import ScheddError
from schedd.system.cuda_driver import cu
from tests.devices.stand_in_driver import answer

MIB = 1 << 20


@pytest.fixture
def gpu(monkeypatch, nvml):
    """A GPU whose every copy takes 2 ms."""
    gpu = Struct(contexts=[], copies=[])
    gpu.attributes = {"L2_CACHE_SIZE": 50 * MIB, "INTEGRATED": 0, "COMPUTE_CAPABILITY_MINOR": 0}
    answer(
        monkeypatch,
        cuInit=(),
        cuDeviceGet=0,
        cuDeviceGetAttribute=lambda which, _: gpu.attributes.get(which.name[20:], 9),
        cuDeviceGetName=b"NVIDIA Some GPU\0   ",
        cuDriverGetVersion=13020,
        cuDeviceTotalMem=1 << 50,
        cuDeviceGetUuid=cu.CUuuid(),
        cuDeviceGetDevResource=Struct(sm=Struct(smCount=20)),
        cuDevSmResourceSplitByCount=([Struct(sm=Struct(smCount=8))], 2, None),
        cuDevicePrimaryCtxRetain=1,
        cuCtxSetCurrent=gpu.contexts.append,
        cuMemGetInfo=(400 * MIB, 1 << 50),
        cuMemAlloc=1,
        cuMemsetD8=(),
        cuMemcpyDtoDAsync=lambda _to, _source, size, _stream: gpu.copies.append(size),
        cuStreamSynchronize=(),
    )
    clock = Struct(perf_counter=lambda: len(gpu.copies) * 2e-3)
    monkeypatch.setattr(probe_process, "time", clock)
    return gpu


def test_only_measuring_opens_a_context_where_nvml_answers(gpu, nvml):
    nvml(
        SystemGetDriverVersion="580.1",
        DeviceGetHandleByUUID="gpu",
        DeviceGetMemoryInfo=Struct(free=9000 * MIB),
    )
    record = probe_process.describe(measure=False)
    assert (record.name, record.cuda_version, record.driver_version) == (
        "some-gpu",
        "13.2",
        "580.1",
    )
    assert (record.free_memory_bytes, record.sm_group, record.mig_capable) == (9000 * MIB, 8, False)
    assert (gpu.contexts, gpu.copies, record.timed_copy_gbps) == ([], [], None)

    measured = probe_process.describe(measure=True).timed_copy_gbps
    assert set(gpu.copies) == {400 * MIB}
    assert measured == pytest.approx(2 * 400 * MIB / 2e-3 / 1e9, abs=0.1)


def test_a_copy_that_the_cache_could_hold_is_not_timed(gpu):
    record = probe_process.describe(measure=True)
    assert (record.free_memory_bytes, record.driver_version) == (400 * MIB, None)
    assert (gpu.copies, record.timed_copy_gbps) == ([], None)
    assert "Too little memory" in record.notes[0]


def test_an_integrated_gpu_has_the_systems_available_memory(gpu):
    gpu.attributes["INTEGRATED"] = 1
    free = probe_process.describe(measure=False).free_memory_bytes
    assert free == pytest.approx(psutil.virtual_memory().available, rel=0.25)


def test_no_gpu_suggests_what_to_do():
    with pytest.raises(ScheddError, match=r'no usable GPU \(.+--record.+device.id = "cpu"'):
        probe.probe_gpu({"CUDA_VISIBLE_DEVICES": ""}, measure=False)


def test_a_probe_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_S", 0.01)
    start = time.monotonic()
    with pytest.raises(ScheddError, match=r"no usable GPU \(CUDA did not answer"):
        probe.probe_gpu({"CUDA_VISIBLE_DEVICES": ""}, measure=False)
    assert time.monotonic() - start < 5
