"""Matches a workload's tensors and scalars to its kernel's parameters."""

from collections.abc import Collection

import numpy as np

from schedd.config.kernel import KernelConfig
from schedd.errors import ScheddError, suggest
from schedd.runtimes.kernels.cubin import Entry
from schedd.tensors import Array

_POINTER_BYTES = 8


def match_arguments(
    kernel: KernelConfig, inputs: Collection[str], entry: Entry
) -> list[str | Array]:
    """In the kernel's order: a tensor's name, or a scalar."""
    for name in kernel.outputs.keys() & set(inputs):
        raise ScheddError(f"{name!r} is both an input and an output: rename one")
    tensors = [*inputs, *kernel.outputs]
    arguments: list[str | Array] = []
    for given in tensors if kernel.args is None else kernel.args:
        if isinstance(given, dict):
            arguments += [np.array(value, dtype) for dtype, value in given.items()]
        elif given in tensors:
            arguments.append(given)
        else:
            raise ScheddError(
                f"kernel.args: no input or output is called {given!r}; {suggest(given, tensors)}"
            )
    _check_sizes(arguments, entry)
    for name in kernel.outputs.keys() - {a for a in arguments if isinstance(a, str)}:
        raise ScheddError(f"the kernel is never given the output {name!r}: add it to kernel.args")
    return arguments


def _check_sizes(arguments: list[str | Array], entry: Entry) -> None:
    labels = [a if isinstance(a, str) else f"{a.dtype} {a}" for a in arguments]
    if len(arguments) != len(entry.parameter_bytes):
        raise ScheddError(
            f"{entry.name} takes {len(entry.parameter_bytes)} arguments, of "
            f"{entry.parameter_bytes} bytes, but is given {len(arguments)} ({', '.join(labels)}): "
            "list them all in kernel.args"
        )
    for index, (argument, taken) in enumerate(zip(arguments, entry.parameter_bytes, strict=True)):
        size = _POINTER_BYTES if isinstance(argument, str) else argument.nbytes
        if size != taken:
            raise ScheddError(
                f"argument {index + 1} of {entry.name} has {taken} bytes, but {labels[index]} is "
                f"passed in {size}: correct the order or the type in kernel.args"
            )
