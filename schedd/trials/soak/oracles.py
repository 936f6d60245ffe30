"""What each kind of workload may rightly answer to one client. Pure."""

import numpy as np

from schedd.tensors import Array
from schedd.trials.soak.models import SHAPE

_AFRESH = 0, np.zeros(SHAPE, np.int32)


class RunningSum:
    """A client's state. After a step that had no outcome, there is more than one that it may be."""

    def __init__(self) -> None:
        self._possible: list[tuple[int, Array]] = [_AFRESH]  # a count of steps, and their sum

    @property
    def is_certain(self) -> bool:
        return len(self._possible) == 1

    def lose(self) -> None:
        self._possible = [_AFRESH]

    def may_have_stepped(self, x: Array, *, reset: bool) -> None:
        self._possible += self._after(x, reset)

    def stepped(self, x: Array, step: int | None, y: Array, *, reset: bool) -> bool:
        """Whether that answer is right. Either way the next is judged from it."""
        right = any(n == step and np.array_equal(total, y) for n, total in self._after(x, reset))
        self._possible = [(step or 0, y)]
        return right

    def _after(self, x: Array, reset: bool) -> list[tuple[int, Array]]:
        return [(n + 1, total + x) for n, total in ([_AFRESH] if reset else self._possible)]


def version_of(y: Array, x: Array) -> int | None:
    """Of the weights that gave this answer, unless no one version did."""
    versions = np.unique(y - x)
    return int(versions[0]) if len(versions) == 1 else None
