"""The GPU's kernels, compiled for this CPU, give the pixels that Pillow does."""

import ctypes
import subprocess

import numpy as np

from schedd.runtimes.kernels.nvrtc import compile_cubin
from schedd.worker.frames.kernels import kernels_for
from tests.frames import CASES, assert_as_the_reference, conversion, noise

AS_PLAIN_C = """
#define __device__
#define __global__
static struct { int x; } blockIdx, blockDim, threadIdx;
"""
# Each kernel gets more threads than it needs, as it does in whole blocks.
LAUNCH = """
#define across across{n}
#define down down{n}
namespace case{n} {{
{source}
extern "C" void launch{n}(Value *place, int *wide, int *high, Value *values, Level *planes) {{
    for (threadIdx.x = 0; threadIdx.x < {threads[0]} + 255; threadIdx.x++)
        across((unsigned char *)place, wide, planes);
    for (threadIdx.x = 0; threadIdx.x < {threads[1]} + 255; threadIdx.x++)
        down(planes, high, values, place);
}}
}}
"""


def test_they_give_the_references_pixels_and_write_nowhere_else(tmp_path):
    made = [kernels_for(case[0], conversion(*case)) for case in CASES]
    parts = (LAUNCH.format(n=n, source=k.source, threads=k.threads) for n, k in enumerate(made))
    command = ["g++", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "kernels.so"]
    subprocess.run(command, input=AS_PLAIN_C + "".join(parts), text=True, check=True)
    library = ctypes.CDLL(tmp_path / "kernels.so")
    for number, (kernels, (frame, *tensor)) in enumerate(zip(made, CASES, strict=True)):
        data, spec = noise(frame), conversion(frame, *tensor).canvas.spec
        room = max(data.nbytes, spec.nbytes)
        place, planes = (np.full(n + 4096, 7, np.uint8) for n in (room, kernels.planes_bytes))
        frame.spec.view(place, 0)[...] = data
        arrays = place, kernels.across, kernels.down, kernels.values, planes
        library[f"launch{number}"](*(ctypes.c_void_p(each.ctypes.data) for each in arrays))
        assert_as_the_reference(spec.view(place, 0), frame, data, *tensor)
        assert (place[room:] == 7).all()
        assert (planes[kernels.planes_bytes :] == 7).all()


def test_they_compile_for_a_gpu():
    for case in (CASES[2], CASES[6], CASES[-1]):
        cubin = compile_cubin(kernels_for(case[0], conversion(*case)).source, "convert.cu", "sm_90")
        assert b"across" in cubin
        assert b"down" in cubin
