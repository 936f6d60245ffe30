"""A model at one set of shapes, bound to a slot and to the device's copy of it."""

import functools
from collections.abc import Callable, Iterable, Mapping

from schedd.errors import ScheddError
from schedd.runtimes.base import Model
from schedd.samples import Samples
from schedd.tensors import TOLERANCE, Array, Arrays, Specs, is_alike
from schedd.worker.runner import Runner
from schedd.worker.slot import Slot

_PIECE_BYTES = 4 << 20  # a large copy can be preempted between pieces
_BRIDGED_BYTES = 64 << 10  # copying a gap this long is quicker than another call
Launch = Callable[[], Arrays | None]


class Variant:
    def __init__(
        self,
        model: Model,
        runner: Runner,
        slot: Slot,
        base: int,
        state: Mapping[str, str] = {},
        samples: Samples | None = None,
    ) -> None:
        """`state` maps inputs to outputs that stay on the device."""
        self.model, self._runner, self._slot, self._base = model, runner, slot, base
        self.samples = samples or Samples()
        layout = slot.layout
        self.input_addresses = {name: base + at for name, at in layout.inputs.items()}
        self.output_addresses = {name: base + at for name, at in layout.outputs.items()}
        model.bind(self.input_addresses, self.output_addresses)
        self.inputs = {n: spec for n, spec in model.inputs.items() if n not in state}
        self.outputs = {n: spec for n, spec in model.outputs.items() if n not in state.values()}
        self.input_arrays = slot.inputs(self.inputs)
        self.input_hosts = {name: slot.address + at for name, at in layout.inputs.items()}
        self._uploads = _spans(layout.inputs, self.inputs)
        self._downloads = _spans(layout.outputs, self.outputs)
        self._kept = _spans(layout.outputs, {name: model.outputs[name] for name in state.values()})
        self.launch: Launch = self.enqueue
        self.launch_pausably: Launch = functools.partial(self.enqueue, runner.between_ops)

    def upload(self, *, pausable: bool = False) -> None:
        for span in self._uploads:
            self.upload_from(
                self._base + span.start, self._slot.address + span.start, len(span), pausable
            )

    def upload_from(self, to: int, host: int, nbytes: int, pausable: bool) -> None:
        piece = _PIECE_BYTES if pausable else max(nbytes, 1)
        for offset in range(0, nbytes, piece):
            if offset:
                self._runner.pace()
            self._runner.upload(to + offset, host + offset, min(piece, nbytes - offset))

    def enqueue(self, between_ops: Callable[[], None] | None = None) -> Arrays | None:
        on_host = self.model.enqueue(between_ops)
        if on_host is None:
            self._download(self._downloads)
        return on_host

    def warm(self, inputs: Arrays | None = None) -> dict[str, Array]:
        """A new client's first job, by default on a sample."""
        self.model.inner.restore(None)
        return self.try_on(inputs or self.samples.get(self.model.inputs, 1))

    def call_plainly(self, inputs: Arrays) -> Arrays:
        paced = functools.partial(self.enqueue, self._runner.between_ops)
        return self.model.call(inputs) or self.try_on(inputs, paced)

    def try_on(self, inputs: Arrays, launch: Launch | None = None) -> dict[str, Array]:
        """One run on these inputs, states among them. By default it can be preempted."""
        model, slot, runner = self.model, self._slot, self._runner
        # Wipes what the last run left, or a launch that computes nothing would seem right.
        for span in _spans(slot.layout.outputs, model.outputs):
            runner.fill(self._base + span.start, 0xFF, len(span))
        slot.write(inputs)
        for span in _spans(slot.layout.inputs, model.inputs):
            runner.upload(self._base + span.start, slot.address + span.start, len(span))
        model.decode(inputs)
        on_host = (launch or self.launch_pausably)()
        self._download(self._kept)
        runner.wait()
        results = slot.outputs(model.outputs) if on_host is None else on_host
        return {name: array.copy() for name, array in results.items()}

    def _download(self, spans: Iterable[range]) -> None:
        for span in spans:
            for offset in span[::_PIECE_BYTES]:
                nbytes = min(_PIECE_BYTES, span.stop - offset)
                self._runner.download(self._slot.address + offset, self._base + offset, nbytes)


def check_alike(got: Arrays, expected: Arrays, problem: str, tolerance: float = TOLERANCE) -> None:
    """`problem` has a {} for the name of the output that differs."""
    for name, array in expected.items():
        if not is_alike(got[name], array, tolerance):
            raise ScheddError(problem.format(repr(name)))


def _spans(offsets: Mapping[str, int], specs: Specs) -> list[range]:
    """The bytes that these tensors take, with neighbours in the slot joined."""
    spans: list[range] = []
    joins = False
    for name, start in offsets.items():
        if name in specs and (nbytes := specs[name].nbytes):
            if joins and start - spans[-1].stop <= _BRIDGED_BYTES:
                spans[-1] = range(spans[-1].start, start + nbytes)
            else:
                spans.append(range(start, start + nbytes))
        joins = name in specs and bool(specs[name].nbytes)
    return spans
