"""Small kernels, in each form of file."""

from schedd.runtimes.kernels.nvrtc import compile_cubin

SCALE = """
extern "C" __global__ void __launch_bounds__(256)
scale(const float *x, float *y, float factor, int count) {
    __shared__ float staged[256];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    staged[threadIdx.x] = i < count ? x[i] : 0;
    __syncthreads();
    if (i < count) y[i] = factor * ((volatile float *)staged)[threadIdx.x];
}
"""
SCALE_ARGS = ["x", "y", {"float32": 2.5}, {"int32": 1000}]


def ptx(target="sm_80", version="8.0", directives=""):
    """y[thread] = x[thread] + 1"""
    return f"""// .target sm_10 in a comment
.version {version}
.target {target}
.address_size 64
.visible .entry increment(.param .u64 x, .param .u64 y) {directives}
{{
    .reg .b64 %from, %to;
    .reg .b32 %thread;
    .reg .f32 %value;
    ld.param.u64 %from, [x];
    ld.param.u64 %to, [y];
    mov.u32 %thread, %tid.x;
    mad.wide.u32 %from, %thread, 4, %from;
    mad.wide.u32 %to, %thread, 4, %to;
    ld.f32 %value, [%from];
    add.f32 %value, %value, 1.0;
    st.f32 [%to], %value;
    ret;
}}
"""


def cubin(arch):
    return compile_cubin(SCALE, "scale.cu", arch)


def floats(count):
    return {"dtype": "float32", "shape": [count]}


def table(**settings):
    return {"grid": 4, "block": 256, "outputs": {"y": floats(1024)}, **settings}
