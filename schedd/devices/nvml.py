"""NVML as a source of optional readings: Jetsons lack the library, or many of its calls."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pynvml


@contextlib.contextmanager
def session() -> Iterator[None]:
    """Where NVML does not start, every `optional` call inside gives None."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(optional, pynvml.nvmlShutdown)
        yield


def optional(getter: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return getter(*arguments)
    except pynvml.NVMLError:
        return None
