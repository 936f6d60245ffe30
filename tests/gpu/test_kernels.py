import numpy as np
import pytest

from schedd.config.kernel import KernelConfig
from schedd.runtimes.kernels.build import build
from schedd.runtimes.kernels.nvrtc import compile_cubin
from schedd.system.cuda_driver import call, cu
from tests.runtimes.kernels.samples import SCALE, SCALE_ARGS, floats, ptx, table
from tests.support import assert_same, connect, random, serving

pytestmark = pytest.mark.gpu
LARGE = 24 * 1024  # 96 KiB of floats
SOURCE = """
extern "C" __global__ void reverse(const float *x, float *y, int count) {
    extern __shared__ float staged[];
    for (int i = threadIdx.x; i < count; i += blockDim.x) staged[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) y[i] = staged[count - 1 - i];
}
__global__ void keep_positive(const float *x, float *y) {
    if (x[threadIdx.x] > 0) y[threadIdx.x] = x[threadIdx.x];
}
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void add_rank(const float *x, float *y) {
    unsigned rank, i = blockIdx.x * blockDim.x + threadIdx.x;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    y[i] = x[i] + rank;
}
#endif
"""


def scaled(x):
    return np.where(np.arange(1024) < 1000, x * 2.5, 0)


# The file, the length of x and y, the rest of the kernel table, and the right y.
CASES = {
    "cu": ("scale.cu", 1024, {"args": SCALE_ARGS}, scaled),
    "cubin": ("scale.cubin", 1024, {"args": SCALE_ARGS}, scaled),
    "ptx": ("increment.ptx", 256, {"grid": 1}, lambda x: x + 1),
    "shared": (
        "several.cu",
        LARGE,
        {"entry": "reverse", "grid": 1, "shared_bytes": 4 * LARGE,
         "args": ["x", "y", {"int32": LARGE}]},
        np.flip,
    ),
    "sparse": ("several.cu", 256, {"entry": "keep_positive", "grid": 1}, lambda x: x.clip(0)),
    "cluster": (
        "several.cu",
        1024,
        {"entry": "add_rank", "cluster": 2},
        lambda x: x + np.arange(1024) // 256 % 2,
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def capability():
    import torch

    return torch.cuda.get_device_capability()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, capability):
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "scale.cu").write_text(SCALE)
    (folder / "scale.cubin").write_bytes(compile_cubin(SCALE, "s", "sm_{}{}".format(*capability)))
    (folder / "increment.ptx").write_text(ptx())
    (folder / "several.cu").write_text(SOURCE)
    return folder


def kernel_table(name):
    _, count, settings, _ = CASES[name]
    return table(outputs={"y": floats(count)}, **settings)


@pytest.fixture(scope="module")
def daemon(mosquitto, folder, capability):
    workloads = {
        name: {
            "model": str(folder / file),
            "inputs": {"x": floats(count)},
            "kernel": kernel_table(name),
            "group": "kernels",
        }
        for name, (file, count, _, _) in CASES.items()
        if name != "cluster" or capability >= (9, 0)
    }
    with serving(mosquitto, workloads, device={"id": "cuda:0"}) as daemon:
        yield daemon


@pytest.mark.parametrize("name", CASES)
async def test_a_kernel_is_served(daemon, capability, name):
    if name == "cluster" and capability < (9, 0):
        pytest.skip("needs clusters")
    _, count, _, expect = CASES[name]
    async with connect(daemon) as client:
        assert client.status.workloads[name].execution.launch == "graph"
        for seed in (1, 2):  # the second job must not show the first one's outputs
            x = random(count, seed)
            assert_same(await client.infer(name, x=x), {"y": expect(x).astype(np.float32)})


@pytest.mark.parametrize("name", ["cu", "ptx", "shared"])
def test_a_cubin_is_read_as_the_driver_reads_it(folder, capability, name):

    cubin, entry = build(folder / CASES[name][0], KernelConfig(**kernel_table(name)), capability)
    call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, 0)))
    module = call(cu.cuModuleLoadData, cubin.image)
    function = call(cu.cuModuleGetFunction, module, entry.name.encode())
    attributes = cu.CUfunction_attribute
    assert [entry.registers, entry.static_shared_bytes] == [
        call(cu.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_NUM_REGS, function),
        call(cu.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
    ]
    for index, size in enumerate(entry.parameter_bytes):
        assert call(cu.cuFuncGetParamInfo, function, index)[1] == size
    call(cu.cuModuleUnload, module)
