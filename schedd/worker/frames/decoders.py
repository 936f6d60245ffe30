"""Decodes JPEGs of one declared size into rows of RGB, in the device's memory."""

import functools
import io
import logging
from typing import NamedTuple

import numpy as np
from PIL import Image

from schedd.protocol import image_jpeg
from schedd.protocol.image_files import ImageFile
from schedd.protocol.messages import BadInput
from schedd.samples import sample
from schedd.system.cuda_driver import call, cu
from schedd.tensors import Array, Frame, TensorSpec
from schedd.worker import arrays
from schedd.worker.frames.nvjpeg import NvJpeg, NvJpegError
from schedd.worker.runner import Runner

log = logging.getLogger(__name__)
_warn_once = functools.cache(log.warning)
_MEAN_LEVELS = 1  # that nvJPEG's pixels may differ from Pillow's by
_LAST_PIXELS = TensorSpec("uint8", (4, 3))
_LOST_BYTES = 1024  # in the check at load


class Decoder:
    """With Pillow."""

    def __init__(self, frame: Frame, runner: Runner) -> None:
        self._runner = runner
        self.rgb = Frame("rgb", frame.width, frame.height, 3 * frame.width)
        self.address = runner.allocate(self.rgb.spec.nbytes)
        self.hidden_bytes = 0  # of GPU memory, which the runner does not know of

    def decode(self, file: Array) -> None:
        """Raises BadInput."""
        arrays.upload(self._runner, self.address, self._pixels(file))

    def _pixels(self, file: Array) -> Array:
        image = ImageFile(file.tobytes())
        if image.size != (self.rgb.width, self.rgb.height):
            raise BadInput("the JPEG is damaged: its header gives two sizes")
        return np.asarray(image.decode("RGB"))


class _Blank(NamedTuple):
    """A black picture whose last pixels are like no camera's."""

    file: Array
    last_pixels: bytes


class CudaDecoder(Decoder):
    """The engine stops where a file's data does, with no error, and the rest of the picture is
    then that of the file before. So the one before is always a blank, which the last pixels show.
    """

    def __init__(self, frame: Frame, runner: Runner) -> None:
        """Raises NvJpegError. Each kind of file is tried, so that no job loads a kernel."""
        target = runner.target
        assert target.stream is not None and target.new_stream is not None
        self._library = NvJpeg(frame)
        super().__init__(frame, runner)
        self._stream, self._side_stream = target.stream, target.new_stream()
        self._discarded = runner.allocate(self.rgb.spec.nbytes)
        self.hidden_bytes = self.rgb.spec.nbytes + 2 * frame.max_bytes  # nvJPEG does not tell

        marked = np.zeros((frame.height, frame.width), np.uint8)
        marked[-8:, -8::2] = 200
        self._blanks: dict[bytes, _Blank] = {}
        self._blanked: bytes | None = None  # the sampling of the last file, if that was a blank
        for sampling in image_jpeg.SAMPLINGS:
            blank = _saved(Image.fromarray(marked), sampling)
            self._blanks[sampling] = _Blank(blank, self._last_pixels(blank))
        longest = image_jpeg.stored_in(sample({"": frame.spec}, 1)[""])
        picture = Image.fromarray(self._pixels(longest))
        for file in (*(_saved(picture, sampling) for sampling in self._blanks), longest):
            self._check(file)

    def decode(self, file: Array) -> None:
        if not self._is_decoded(file):  # Pillow reads it, or says what is wrong with it
            super().decode(file)

    def _is_decoded(self, file: Array) -> bool:
        try:
            return self._try(file)
        except NvJpegError as error:
            _warn_once(f"the GPU's engine refused a JPEG, which is left to the CPU: {error}")
            return False

    def _try(self, file: Array) -> bool:
        if not (header := image_jpeg.read_header(file.data)):
            return False
        if not header.tables:
            file = np.concatenate([file[: header.scan], _standard_tables(), file[header.scan :]])
        blank, blanked, self._blanked = self._blanks[header.sampling], self._blanked, None
        call(cu.cuStreamSynchronize, self._side_stream)
        if blanked != header.sampling:  # each may have its own place in the engine's memory
            self._last_pixels(blank.file)
        is_whole = self._last_pixels(file) != blank.last_pixels
        self._library.enqueue(blank.file, self._discarded, self._side_stream)  # beside the model
        self._blanked = header.sampling
        return is_whole

    def _last_pixels(self, file: Array) -> bytes:
        self._library.enqueue(file, self.address, self._stream)
        self._runner.wait(spin=True)
        start = self.address + max(0, self.rgb.spec.nbytes - _LAST_PIXELS.nbytes)
        return arrays.download(self._runner, start, _LAST_PIXELS).tobytes()

    def _check(self, file: Array) -> None:
        is_whole = self._try(file)
        got = arrays.download(self._runner, self.address, self.rgb.spec)
        if not is_whole or np.abs(got.astype(np.int16) - self._pixels(file)).mean() > _MEAN_LEVELS:
            raise NvJpegError("nvJPEG gives other pixels than Pillow does")
        header = image_jpeg.read_header(file.data)
        assert header is not None
        kept = max(len(file) - _LOST_BYTES, (header.scan + len(file)) // 2)
        if self._is_decoded(np.concatenate([file[:kept], file[-2:]])):
            raise NvJpegError("nvJPEG does not show that a file has lost data")


def decoder_for(frame: Frame, runner: Runner) -> Decoder:
    """Raises NvJpegError if such files are better left to the codec process, off the GPU's time."""
    return (Decoder if runner.target.stream is None else CudaDecoder)(frame, runner)


def _saved(picture: Image.Image, sampling: bytes) -> Array:
    name, file = image_jpeg.SAMPLINGS[sampling], io.BytesIO()
    picture.convert("RGB" if name else "L").save(file, "JPEG", subsampling=name or "4:4:4")
    return np.frombuffer(file.getvalue(), np.uint8)


@functools.cache
def _standard_tables() -> Array:
    """Motion JPEG implies those that the JPEG standard suggests, and Pillow writes the same."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
    header = image_jpeg.read_header(file.getvalue())
    assert header is not None
    return np.frombuffer(b"".join(header.tables), np.uint8)
