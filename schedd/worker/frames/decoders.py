"""Decodes JPEGs of one declared size into rows of RGB, in the device's memory."""

import functools
import io
import logging

import numpy as np
from PIL import Image

from schedd.protocol import image_jpeg
from schedd.protocol.image_files import ImageFile
from schedd.protocol.messages import BadInput
from schedd.samples import sample
from schedd.tensors import Array, Frame
from schedd.worker import arrays
from schedd.worker.frames.nvjpeg import NvJpeg, NvJpegError
from schedd.worker.runner import Runner

log = logging.getLogger(__name__)
_MEAN_LEVELS = 2  # that nvJPEG's pixels may differ from Pillow's by


class Decoder:
    """With Pillow."""

    def __init__(self, frame: Frame, runner: Runner) -> None:
        self._runner = runner
        self.rgb = Frame("rgb", frame.width, frame.height, 3 * frame.width)
        self.address = runner.allocate(self.rgb.spec.nbytes)

    def enqueue(self, file: bytes) -> None:
        """Raises BadInput."""
        arrays.upload(self._runner, self.address, self._pixels(file))

    def gpu_bytes(self) -> int:
        return 0

    def _pixels(self, file: bytes) -> Array:
        image = ImageFile(file)
        if image.size != (self.rgb.width, self.rgb.height):
            raise BadInput("the JPEG is damaged: its header gives two sizes")
        return np.asarray(image.decode("RGB"))


class CudaDecoder(Decoder):
    def __init__(self, frame: Frame, runner: Runner) -> None:
        """Raises NvJpegError. Each kind of file is tried, so that no job loads a kernel."""
        super().__init__(frame, runner)
        assert runner.target.stream is not None
        self._library = NvJpeg(frame, self.address, runner.target.stream)
        longest = image_jpeg.stored_in(sample({"": frame.spec}, 1)[""])
        picture = ImageFile(longest).decode("RGB")
        kinds = (_saved(picture, subsampling=each) for each in ("4:4:4", "4:2:2"))
        for file in (*kinds, _saved(picture.convert("L")), longest):
            self._library.enqueue(file)
            got = arrays.download(runner, self.address, self.rgb.spec)
            if np.abs(got.astype(np.int16) - self._pixels(file)).mean() > _MEAN_LEVELS:
                raise NvJpegError("nvJPEG gives other pixels than Pillow does")

    def enqueue(self, file: bytes) -> None:
        try:
            self._library.enqueue(_with_tables(file))
        except NvJpegError:  # Pillow reads it, or says what is wrong with it
            super().enqueue(file)

    def gpu_bytes(self) -> int:
        return self._library.gpu_bytes()


def decoder_for(frame: Frame, runner: Runner) -> Decoder | None:
    """None if such files are better left to the codec process, which holds up no GPU."""
    if runner.target.stream is None:
        return Decoder(frame, runner)
    try:
        return CudaDecoder(frame, runner)
    except NvJpegError as error:
        log.warning("its JPEGs are decoded on the CPU, before their jobs: %s", error)
        return None


def _saved(picture: Image.Image, **options: str) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def _with_tables(file: bytes) -> bytes:
    header = image_jpeg.read_header(file)
    if not header or header.tables:
        return file
    return b"".join([file[: header.scan], _standard_tables(), memoryview(file)[header.scan :]])


@functools.cache
def _standard_tables() -> bytes:
    """Motion JPEG implies those that the JPEG standard suggests, and Pillow writes the same."""
    header = image_jpeg.read_header(_saved(Image.new("RGB", (8, 8))))
    assert header is not None
    return b"".join(header.tables)
