"""A JPEG that lost data never shows another job's picture, although the GPU's engine would."""

import ctypes
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from schedd.protocol import image_jpeg
from schedd.protocol.image_files import ImageFile
from schedd.protocol.messages import BadInput
from schedd.runtimes.base import Target
from schedd.worker import arrays
from schedd.worker.cpu import CpuRunner
from schedd.worker.frames import decoders
from schedd.worker.frames.nvjpeg import NvJpegError
from tests.frames import frame, without_tables
from tests.images import opened, saved, scene

SIZE = (160, 120)


class Engine:
    """As an H200's: it needs Huffman tables, and leaves the end of a short file's picture as is."""

    keeps_the_rest = True

    def __init__(self, _):
        self.pictures = {}  # by sampling

    def enqueue(self, file, address, stream):
        header = image_jpeg.read_header(file.data)
        if not header.tables:
            raise NvJpegError("not supported")
        pixels = np.array(Image.open(io.BytesIO(file)).convert("RGB"))
        try:
            ImageFile(file.tobytes()).decode("RGB")
        except BadInput:
            if self.keeps_the_rest:
                pixels[-8:] = self.pictures[header.sampling][-8:]
        self.pictures[header.sampling] = pixels
        ctypes.memmove(address, pixels.ctypes.data, pixels.nbytes)


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setattr(decoders, "NvJpeg", Engine)
    monkeypatch.setattr(decoders, "call", lambda *_: None)
    runner = CpuRunner(SimpleNamespace(channels=[0], cores=[0]), None, None)
    runner.target = Target(1, 1, lambda: 2)
    return runner


def test_whole_files_are_left_to_the_engine_and_short_ones_are_refused(runner, monkeypatch):
    decoder = decoders.decoder_for(frame("jpeg", *SIZE), runner)
    files = [saved(scene(*SIZE), "JPEG", subsampling=each) for each in (2, 2, 1, 0, 2)]
    for file in (*files, without_tables(files[0]), saved(Image.new("L", SIZE), "JPEG")):
        with pytest.raises(BadInput, match="truncated"):
            decoder.decode(np.frombuffer(file[:-100] + file[-2:], np.uint8))
        with monkeypatch.context() as patch:
            patch.delattr(decoders, "ImageFile")
            decoder.decode(np.frombuffer(file, np.uint8))
        got = arrays.download(runner, decoder.address, decoder.rgb.spec)
        np.testing.assert_array_equal(got, opened(file).convert("RGB"))


def test_an_engine_that_hides_lost_data_is_not_used(runner, monkeypatch):
    monkeypatch.setattr(Engine, "keeps_the_rest", False)
    with pytest.raises(NvJpegError, match="does not show that a file has lost data"):
        decoders.decoder_for(frame("jpeg", *SIZE), runner)
