"""CUDA driver calls that raise."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from schedd.errors import ScheddError

__all__ = ["CudaError", "call", "cu"]


class CudaError(ScheddError):
    pass


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The function's one result, or a list of several."""
    code, *results = function(*arguments)
    if code != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} gave {code.name}")
    return results[0] if len(results) == 1 else results
