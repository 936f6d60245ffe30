"""The GPU's JPEG engine, through nvJPEG's C interface.

Its software decoders are not used: they keep the host busy for 5 to 11 ms with a 1080p file, and
make up the rest of one that has lost data.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from schedd.tensors import Array, Frame

_HARDWARE = 3
_INTERPOLATES_CHROMA = 1 << 5  # as libjpeg does
_INTERLEAVED_RGB = 5
_NO_ENGINE = 7


class NvJpegError(Exception):
    pass


class _Image(ctypes.Structure):
    _fields_ = (("channels", c_void_p * 4), ("pitches", c_size_t * 4))


class NvJpeg:
    """For files of one size, one at a time. Raises NvJpegError."""

    def __init__(self, frame: Frame) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        except DynamicLibNotFoundError:
            raise NvJpegError("nvJPEG is missing: install schedd with its [jpeg] extra") from None
        self._frame, self._handle, self._state = frame, c_void_p(), c_void_p()
        self._call("CreateEx", _HARDWARE, None, None, _INTERPOLATES_CHROMA, byref(self._handle))
        self._call("JpegStateCreate", self._handle, byref(self._state))
        self._call("DecodeBatchedInitialize", self._handle, self._state, 1, 1, _INTERLEAVED_RGB)

    def enqueue(self, file: Array, address: int, stream: int) -> None:
        """It writes rows of RGB, with no padding. The file must stay until the stream is done."""
        data, length, frame = c_void_p(file.ctypes.data), c_size_t(file.size), self._frame
        widths, heights = (c_int * 4)(), (c_int * 4)()
        unused = byref(c_int()), byref(c_int())
        self._call("GetImageInfo", self._handle, data, length, *unused, widths, heights)
        if (widths[0], heights[0]) != (frame.width, frame.height):
            raise NvJpegError("the file has another size than its frame")
        batch = byref(data), byref(length), byref(_Image((address,), (3 * frame.width,)))
        self._call("DecodeBatched", self._handle, self._state, *batch, c_void_p(stream))

    def _call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._library, f"nvjpeg{function}")(*arguments)) == _NO_ENGINE:
            raise NvJpegError("this GPU or partition has no JPEG engine")
        if status:
            raise NvJpegError(f"nvjpeg{function} gave status {status}")
