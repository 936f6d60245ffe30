"""One declared frame's whole way to its input: decoding, conversion and placement."""

import logging

import numpy as np

from schedd.config.image import ImageConfig
from schedd.protocol import image_jpeg
from schedd.protocol.image_conversion import conversion_of
from schedd.protocol.image_frames import RawFrame
from schedd.runtimes.base import Intake
from schedd.samples import sample
from schedd.signature import Signature
from schedd.tensors import JPEG, Array, TensorSpec
from schedd.worker import arrays
from schedd.worker.frames.converters import converter_for
from schedd.worker.frames.decoders import Decoder, decoder_for
from schedd.worker.frames.nvjpeg import NvJpegError
from schedd.worker.runner import Runner, quickest_ms

log = logging.getLogger(__name__)


class FrameSource:
    """A frame comes to its input's own place, and the tensor is written over it."""

    def __init__(
        self,
        name: str,
        spec: TensorSpec,
        signature: Signature,
        table: ImageConfig,
        runner: Runner,
        decoder: Decoder | None,
    ) -> None:
        self.spec, self.decoder, self._runner = spec, decoder, runner
        frame = decoder.rgb if decoder else spec.frame
        assert frame is not None
        conversion = conversion_of(name, RawFrame(frame, np.empty(0)), signature, table)
        self._converter = converter_for(frame, conversion, runner)
        self._tensor, self.placement = signature.inputs[name], conversion.placement
        self.placement_address = arrays.constant(runner, self.placement)

    @property
    def accesses(self) -> list[int]:
        """The bytes of each buffer that it reads or writes."""
        converter = self._converter
        decoded = [self.spec.nbytes, converter.frame.spec.nbytes] if self.decoder else []
        between = [converter.between_bytes] * 2
        return [*decoded, converter.frame.spec.nbytes, *between, self._tensor.nbytes]

    def check(self, place: int) -> None:
        self._converter.check(self.decoder.address if self.decoder else place, place)

    def time_decoding(self) -> Intake:
        if not self.decoder:
            return Intake()
        stored = sample({"": self.spec}, 1)[""]

        def decode() -> None:
            self.decode(stored)
            self._runner.wait(spin=True)

        return Intake(ms := quickest_ms(decode), ms)

    def decode(self, stored: Array) -> None:
        if self.decoder:
            self.decoder.decode(image_jpeg.stored_in(stored))

    def enqueue(self, place: int) -> None:
        self._converter.enqueue(self.decoder.address if self.decoder else place, place)

    def call(self, array: Array, place: int) -> Array:
        """From host to host."""
        if self.decoder:
            self.decode(array)
        else:
            arrays.upload(self._runner, place, array)
        self.enqueue(place)
        return arrays.download(self._runner, place, self._tensor)


def sources_of(
    name: str, signature: Signature, table: ImageConfig, runner: Runner, *, decodes: bool
) -> tuple[dict[TensorSpec, FrameSource], str | None]:
    """Without the JPEGs that are left to the codec process, and why those are."""
    sources, note = {}, None
    for spec in signature.pictures[name].frames:
        assert spec.frame is not None
        is_jpeg = spec.frame.format == JPEG
        try:
            if is_jpeg and not decodes:
                raise NvJpegError("the model streams, or has too many shapes to warm")
            decoder = decoder_for(spec.frame, runner) if is_jpeg else None
        except NvJpegError as error:
            note = f"JPEGs for {name!r} are decoded on the CPU, before their jobs: {error}"
            log.warning("%s", note)
        else:
            sources[spec] = FrameSource(name, spec, signature, table, runner, decoder)
    return sources, note
