"""Copies between NumPy's arrays and a device's memory. They wait, so they cannot be captured."""

import numpy as np

from schedd.tensors import Array, TensorSpec
from schedd.worker.runner import Runner


def upload(runner: Runner, address: int, array: Array) -> None:
    if (array := np.ascontiguousarray(array)).nbytes:
        runner.upload(address, array.ctypes.data, array.nbytes)
        runner.wait()  # the array may be freed


def download(runner: Runner, address: int, spec: TensorSpec) -> Array:
    array = np.empty(spec.shape, spec.stored)
    if array.nbytes:
        runner.download(array.ctypes.data, address, array.nbytes)
        runner.wait()
    return array


def constant(runner: Runner, array: Array) -> int:
    """The address of a copy that stays on the device."""
    upload(runner, address := runner.allocate(array.nbytes), array)
    return address
