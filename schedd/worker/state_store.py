"""Each client's state of a recurrent model, kept on the device between its steps."""

from collections.abc import Mapping

from schedd.errors import ScheddError, suggest
from schedd.runtimes.base import Model
from schedd.tensors import ALIGNMENT, Arrays, TensorSpec, pack
from schedd.worker.runner import Runner
from schedd.worker.slot import Slot
from schedd.worker.variant import Variant


def check_state(state: Mapping[str, str], model: Model) -> None:
    for given, made in state.items():
        for name, side, specs in ((given, "input", model.inputs), (made, "output", model.outputs)):
            if name not in specs:
                raise ScheddError(f"state: it has no {side} {name!r}; {suggest(name, specs)}")
        if model.inputs[given] != model.outputs[made]:
            raise ScheddError(
                f"state: {made} is {model.outputs[made]}, so it cannot feed {given}, which is "
                f"{model.inputs[given]}"
            )


class StateStore:
    """The model's own tensors are only a copy, so profiling and failed steps change no state."""

    def __init__(self, runner: Runner, model: Model, state: Mapping[str, str], count: int) -> None:
        self._runner, self._state = runner, state
        self._specs = {name: model.inputs[name] for name in state}
        offsets, end = pack(self._specs.values())
        self._stride = -(-end // ALIGNMENT) * ALIGNMENT
        start = runner.allocate(max(1, count * self._stride))
        self._places = {
            name: (start + offset, self._specs[name].nbytes)
            for name, offset in zip(state, offsets, strict=True)
        }

    def restore(self, variant: Variant, index: int | None) -> None:
        """None gives zeros."""
        for name, (address, nbytes) in self._places.items():
            if index is None:
                self._runner.fill(variant.input_addresses[name], 0, nbytes)
            else:
                source = address + index * self._stride
                self._runner.copy(variant.input_addresses[name], source, nbytes)

    def save(self, variant: Variant, index: int) -> None:
        for name, (address, nbytes) in self._places.items():
            source = variant.output_addresses[self._state[name]]
            self._runner.copy(address + index * self._stride, source, nbytes)

    def take_from_host(self, variant: Variant, slot: Slot, results: Arrays) -> Arrays:
        """For results that came back on the host. Returns those that are not state."""
        for name, made in self._state.items():
            if (spec := TensorSpec.of(results[made])) != self._specs[name]:
                raise ScheddError(f"the state {made} must stay {self._specs[name]}, not {spec}")
            array = slot.outputs({made: spec})[made]
            array[...] = results[made]
            self._runner.upload(variant.output_addresses[made], array.ctypes.data, array.nbytes)
        return {name: array for name, array in results.items() if name in variant.outputs}
