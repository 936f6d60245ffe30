"""Finds a job's results in its slot, and lends out those that are too large to copy at once."""

from collections.abc import Callable

import numpy as np

from schedd.protocol.messages import BorrowedOutputs, Failure, Reason
from schedd.tensors import Array, Arrays
from schedd.worker.messages import Done, Failed, Ready
from schedd.worker.slot import LENT_BYTES, Slot


class Results:
    def __init__(self, slot: Slot, ready: Ready, largest_batch: int) -> None:
        self._slot, self._specs = slot, ready.outputs
        self._rows = [slot.outputs(ready.outputs, row) for row in range(largest_batch)]
        self.borrowers = 0  # of the outputs, which the next job would overwrite

    def of(self, answer: Done | Failed) -> Arrays | Failure:
        if isinstance(answer, Failed):
            if answer.bad_input:
                return Failure("refused", Reason.BAD_INPUT, answer.detail)
            return Failure("failed", Reason.MODEL_ERROR, answer.detail)
        if answer.chained_ns:
            return self._slot.aside(answer.outputs or self._specs)
        if answer.outputs is None:
            return self._rows[0]
        return (self._slot.spilled if answer.spilled else self._slot.outputs)(answer.outputs)

    def copy_of(self, answer: Done | Failed) -> Arrays | Failure:
        result = self.of(answer)
        return result if isinstance(result, Failure) else {n: a.copy() for n, a in result.items()}

    def of_batch(self, answer: Done, count: int) -> list[dict[str, Array]]:
        if not answer.spilled:
            return self._rows[:count]
        assert answer.outputs is not None  # they came back on the host, as text does
        rows = {n: np.split(a, count) for n, a in self._slot.spilled(answer.outputs).items()}
        return [{name: parts[row] for name, parts in rows.items()} for row in range(count)]

    def lend(self, result: Arrays | Failure, on_return: Callable[[], None]) -> Arrays | Failure:
        if isinstance(result, Failure) or sum([a.nbytes for a in result.values()]) < LENT_BYTES:
            return result

        def keep() -> Callable[[], None]:
            self.borrowers += 1
            return give_back

        def give_back() -> None:
            self.borrowers -= 1
            on_return()

        lent = BorrowedOutputs(result)
        lent.keep = keep
        return lent
