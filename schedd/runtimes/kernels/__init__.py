"""Raw CUDA kernels: built, read and checked without a GPU."""

from schedd.runtimes.kernels.check import check_kernel

__all__ = ["check_kernel"]
