"""`aggressor:memory` and `aggressor:compute`: the rivals in profiling and `schedd verify`."""

import ctypes
import functools
from collections.abc import Callable, Mapping

import numpy as np

from schedd.errors import ScheddError
from schedd.runtimes.base import Footprint, Model, Source, Target
from schedd.system.host import last_level_cache_bytes
from schedd.tensors import Specs, TensorSpec

_STEPS = 32
_PIECES = 8  # of each buffer, so that a copy is short and yet misses the cache
_MATRIX = 384
_BURN = """
extern "C" __global__ void burn(float *out) {
    float x = threadIdx.x;
    for (int i = 0; i < 2000; i++) x = fmaf(x, 0.999f, 0.5f);
    if (x < 0) *out = x;
}"""


class Aggressor(Model):
    inputs: Specs = {}
    outputs: Specs = {"done": TensorSpec("float32", (1,))}
    yields = True

    def __init__(self, step: Callable[[int], object], footprint: Footprint, held: int = 0) -> None:
        self._step, self._footprint, self._held = step, footprint, held

    def shaped(self, inputs: Specs) -> Model:
        raise ScheddError("an aggressor takes no inputs")

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        """It has no result."""

    def enqueue(self, between_ops: Callable[[], None] | None = None) -> None:
        for number in range(_STEPS):
            self._step(number % _PIECES)
            if between_ops:
                between_ops()

    def footprint(self) -> Footprint:
        return self._footprint

    def gpu_bytes(self) -> int:
        return self._held


def load(source: Source, target: Target) -> Model:
    source.refuse("an aggressor", "sizes", "batch", "half", "compile", "example")
    match source.model.removeprefix("aggressor:"), target.stream:
        case "memory", None:
            size = min(max(last_level_cache_bytes(), 32 << 20), 128 << 20) // _PIECES
            buffers = np.ones((2, _PIECES, size), np.uint8)
            return Aggressor(lambda piece: np.copyto(*buffers[:, piece]), _copies(size))
        case "compute", None:
            matrix = np.full((_MATRIX, _MATRIX), 0.5, np.float32)
            return Aggressor(lambda _: matrix @ matrix, Footprint([], _STEPS * 2 * _MATRIX**3))
        case "memory", int(stream):
            return _gpu_memory(stream)
        case "compute", int(stream):
            return _gpu_compute(stream)
    raise ScheddError('write "aggressor:memory" or "aggressor:compute"')


def _copies(size: int) -> Footprint:
    return Footprint([(n, size) for n in range(2 * _STEPS)], 0)


def _gpu_memory(stream: int) -> Aggressor:
    from schedd.system.cuda_driver import attribute, call, cu

    size = 2 * attribute("L2_CACHE_SIZE") // _PIECES
    held = 2 * _PIECES * size
    start = int(call(cu.cuMemAlloc, held))

    def copy(piece: int) -> None:
        source = start + piece * size
        call(cu.cuMemcpyDtoDAsync, source + held // 2, source, size, stream)

    return Aggressor(copy, _copies(size), held)


def _gpu_compute(stream: int) -> Aggressor:
    from schedd.runtimes.kernels.nvrtc import compile_cubin
    from schedd.system.cuda_driver import attribute, call, capability, cu

    arch = "sm_{}{}".format(*capability())
    module = call(cu.cuModuleLoadData, compile_cubin(_BURN, "burn.cu", arch))
    kernel = call(cu.cuModuleGetFunction, module, b"burn")
    blocks, threads = 32 * attribute("MULTIPROCESSOR_COUNT"), 256
    arguments = (int(call(cu.cuMemAlloc, 4)),), (ctypes.c_void_p,)
    launch = functools.partial(call, cu.cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0)
    flops = _STEPS * blocks * threads * 2 * 2000
    return Aggressor(lambda _: launch(stream, arguments, 0), Footprint([], flops))
