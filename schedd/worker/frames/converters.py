"""Makes one kind of raw frame into one input's tensor, in the device's memory."""

import ctypes
import functools

import numpy as np

from schedd.errors import ScheddError
from schedd.protocol.image_conversion import Conversion
from schedd.protocol.image_frames import RawFrame
from schedd.samples import sample
from schedd.tensors import Frame
from schedd.worker import arrays
from schedd.worker.frames.kernels import kernels_for
from schedd.worker.runner import Runner

_BLOCK = 256
_DEPTH_LEVELS = 2  # that a blend of 16-bit values may be off by, as Pillow's weights are finer


class Converter:
    """With Pillow, for a device that works in the thread itself."""

    def __init__(self, frame: Frame, conversion: Conversion, runner: Runner) -> None:
        self.frame, self.conversion, self._runner = frame, conversion, runner
        self.between_bytes = 0  # that it writes and reads again

    def enqueue(self, frame: int, tensor: int) -> None:
        """The two addresses may be the same."""
        spec = self.frame.spec
        data = spec.view(memoryview((ctypes.c_char * spec.nbytes).from_address(frame)), 0)
        arrays.upload(self._runner, tensor, self.conversion.tensor(RawFrame(self.frame, data)))

    def check(self, frame: int, tensor: int) -> None:
        """Raises ScheddError unless it gives the pixels of the reference."""


class CudaConverter(Converter):
    def __init__(self, frame: Frame, conversion: Conversion, runner: Runner) -> None:
        from schedd.runtimes.kernels.nvrtc import compile_cubin
        from schedd.system.cuda_driver import call, capability, cu

        super().__init__(frame, conversion, runner)
        kernels = kernels_for(frame, conversion)
        self.between_bytes = kernels.planes_bytes
        self._planes = runner.allocate(kernels.planes_bytes)
        self._across, self._down, self._values = (
            arrays.constant(runner, table)
            for table in (kernels.across, kernels.down, kernels.values)
        )
        cubin = compile_cubin(kernels.source, "convert.cu", "sm_{}{}".format(*capability()))
        module = call(cu.cuModuleLoadData, cubin)
        self._launches = [
            functools.partial(
                call,
                cu.cuLaunchKernel,
                call(cu.cuModuleGetFunction, module, name),
                *(-(-threads // _BLOCK), 1, 1),
                *(_BLOCK, 1, 1),
                0,
                runner.target.stream,
            )
            for name, threads in zip((b"across", b"down"), kernels.threads, strict=True)
        ]

    def enqueue(self, frame: int, tensor: int) -> None:
        across = frame, self._across, self._planes
        down = self._planes, self._down, self._values, tensor
        for launch, addresses in zip(self._launches, (across, down), strict=True):
            launch((addresses, (ctypes.c_void_p,) * len(addresses)), 0)

    def check(self, frame: int, tensor: int) -> None:
        data, conversion = sample({"": self.frame.spec}, 1)[""], self.conversion
        arrays.upload(self._runner, frame, data)
        self.enqueue(frame, tensor)
        got = arrays.download(self._runner, tensor, conversion.canvas.spec).astype(float)
        level = np.abs(np.diff(conversion.values(np.array([[[0, 1]]])))).max()
        gap = np.abs(got - conversion.tensor(RawFrame(self.frame, data)))
        if not gap.mean() <= level * _DEPTH_LEVELS:
            raise ScheddError(
                f"image.frames: this GPU gives other pixels of {self.frame.format} than the CPU "
                "does: remove the frame, and report this"
            )


def converter_for(frame: Frame, conversion: Conversion, runner: Runner) -> Converter:
    return (Converter if runner.target.stream is None else CudaConverter)(frame, conversion, runner)
