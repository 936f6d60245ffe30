"""Brings a job's inputs to the device, by the shortest way that they allow."""

from schedd.protocol import segments
from schedd.protocol.messages import BufferRef
from schedd.tensors import Specs, pack
from schedd.worker.messages import Run, Stage
from schedd.worker.runner import Runner
from schedd.worker.variant import Variant

_WORTH_OVERLAPPING = 256 << 10


class InputStager:
    def __init__(self, runner: Runner, largest: Specs, *, overlaps: bool) -> None:
        self._runner = runner
        offsets, size = pack(largest.values())
        self._staging: dict[str, int] = {}
        self._copier = runner.side_copier() if overlaps and size >= _WORTH_OVERLAPPING else None
        if self._copier:
            start = runner.allocate(size)
            self._staging = {n: start + at for n, at in zip(largest, offsets, strict=True)}
        self._staged: int | None = None

    @property
    def overlaps(self) -> bool:
        return bool(self._staging)

    def upload(self, variant: Variant, run: Run) -> None:
        staged, self._staged = self._staged, None
        if staged == run.number and len(run.shared_inputs) == 1:
            for name, array in variant.input_arrays.items():
                self._runner.copy(variant.input_addresses[name], self._staging[name], array.nbytes)
        elif len(run.shared_inputs) == 1 and run.shared_inputs[0]:
            for name, array in variant.input_arrays.items():
                place = run.shared_inputs[0].get(name)  # text is in the slot already
                host = self._on_host(variant, name, place) if place else variant.input_hosts[name]
                variant.upload_from(variant.input_addresses[name], host, array.nbytes, run.pausable)
        else:
            for row, places in enumerate(run.shared_inputs):
                for name, place in places.items():
                    rows = variant.input_arrays[name].reshape(len(run.shared_inputs), -1)
                    segments.read_into(rows[row], place)
            variant.upload(pausable=run.pausable)
        if self._copier and not run.spin:
            self._copier.mark()

    def stage(self, variant: Variant, stage: Stage) -> None:
        """Only while a job runs: after its answer, the daemon may be writing to the slot."""
        copier = self._copier
        assert copier is not None
        copier.begin()
        try:
            for name, array in variant.input_arrays.items():
                host = self._on_host(variant, name, stage.shared_inputs[name])
                copier.upload(self._staging[name], host, array.nbytes)
            self._staged = stage.number
        except OSError:  # its own run will meet this again, and answer for it
            pass
        copier.end()

    def _on_host(self, variant: Variant, name: str, place: BufferRef) -> int:
        array = variant.input_arrays[name]
        if address := self._runner.reachable(place, array.nbytes):
            return address
        segments.read_into(array, place)
        return variant.input_hosts[name]
