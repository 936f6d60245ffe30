"""What the runtime asks of the driver. tests/gpu/test_kernels.py runs the kernels."""

import ctypes
import struct

import msgspec
import pytest

from schedd.config.kernel import KernelConfig
from schedd.errors import ScheddError
from schedd.runtimes import cuda_kernel
from schedd.runtimes.base import Source, Target
from schedd.tensors import TensorSpec
from tests.devices.stand_in_driver import answer
from tests.runtimes.kernels.samples import SCALE, SCALE_ARGS, table

STREAM = 77


@pytest.fixture
def load(tmp_path, monkeypatch):
    answer(
        monkeypatch,
        cuDeviceGet=0,
        cuDeviceGetAttribute=lambda which, _: 11 if which.name.endswith("MAJOR") else 0,
        cuModuleLoadData=1,
        cuModuleGetFunction=2,
        cuFuncSetAttribute=(),
        cuOccupancyMaxActiveClusters=1,
    )
    (tmp_path / "scale.cu").write_text(SCALE)

    def load(stream=STREAM, **settings):
        kernel = KernelConfig.model_validate(table(**settings)).model_dump(mode="json")
        inputs = {"x": TensorSpec("float32", (1000,))}
        sent = msgspec.json.encode(Source("scale.cu", str(tmp_path), inputs, kernel=kernel))
        return cuda_kernel.load(msgspec.json.decode(sent, type=Source), Target(stream, 1))

    return load


def test_outputs_are_cleared_and_then_the_kernel_gets_its_arguments(load, monkeypatch):
    steps = []

    def launch(config, _function, parameters, _extra):
        pointers = (ctypes.c_void_p * 4).from_address(parameters)
        values = b"".join(map(ctypes.string_at, pointers, (8, 8, 4, 4)))
        shape = (config.gridDimX, config.gridDimY, config.blockDimX, config.sharedMemBytes)
        cluster = config.attrs[0].value.clusterDim
        steps.append((shape, (cluster.x, cluster.y, cluster.z), int(config.hStream), values))

    answer(monkeypatch, cuMemsetD8Async=lambda *given: steps.append(given), cuLaunchKernelEx=launch)
    model = load(args=SCALE_ARGS, grid=[4, 2], cluster=2, shared_bytes=64)
    model.bind({"x": 0x1000}, {"y": 0x9000})
    model.enqueue()
    assert steps == [
        (0x9000, 0, 4096, STREAM),
        ((4, 2, 256, 64), (2, 1, 1), STREAM, struct.pack("QQfi", 0x1000, 0x9000, 2.5, 1000)),
    ]
    assert model.footprint() == ([(0x9000, 4096), (0x1000, 4000), (0x9000, 4096)], None)
    assert 0 < model.gpu_bytes() < 1 << 16


def test_what_cannot_run_is_refused_at_load(load, monkeypatch):
    with pytest.raises(ScheddError, match=r"scale\.cu: a CUDA kernel cannot run on the CPU"):
        load(stream=None)
    with pytest.raises(ScheddError, match="takes 4 arguments"):
        load()
    answer(monkeypatch, cuOccupancyMaxActiveClusters=0)
    with pytest.raises(ScheddError, match="no cluster of 4 such blocks fits this partition"):
        load(args=SCALE_ARGS, cluster=4)
