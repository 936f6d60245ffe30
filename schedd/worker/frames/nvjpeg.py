"""NVIDIA's JPEG decoder, by its C interface. The Huffman codes too are read on the GPU."""

import ctypes
from ctypes import byref, c_size_t, c_uint, c_void_p

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from schedd.tensors import Frame

_DEFAULT_BACKEND, _GPU_HYBRID = 0, 2
_INTERPOLATES_CHROMA = 1 << 5  # as libjpeg does
_INTERLEAVED_RGB = 5


class NvJpegError(Exception):
    pass


class _Image(ctypes.Structure):
    _fields_ = (("channels", c_void_p * 4), ("pitches", c_size_t * 4))


class NvJpeg:
    """For files of one size, one at a time. Raises NvJpegError."""

    def __init__(self, frame: Frame, address: int, stream: int) -> None:
        """It writes rows of RGB, with no padding, to that address."""
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        except DynamicLibNotFoundError:
            raise NvJpegError("nvJPEG is missing: install schedd with its [jpeg] extra") from None
        self._size, self._stream = (frame.width, frame.height), c_void_p(stream)
        self._image = _Image((address,), (3 * frame.width,))
        self._file = b""
        handle = self._handle = self._create(
            "CreateEx", _DEFAULT_BACKEND, None, None, _INTERPOLATES_CHROMA
        )
        # Room for a longer file than any before, since a buffer that grows waits for the GPU.
        self._call("SetDeviceMemoryPadding", c_size_t(2 * frame.max_bytes), handle)
        self._call("SetPinnedMemoryPadding", c_size_t(2 * frame.max_bytes), handle)
        self._decoder = self._create("DecoderCreate", handle, _GPU_HYBRID)
        self._state = self._create("DecoderStateCreate", handle, self._decoder)
        self._parsed = self._create("JpegStreamCreate", handle)
        self._parameters = self._create("DecodeParamsCreate", handle)
        self._buffer = self._create("BufferDeviceCreate", handle, None)
        pinned = self._create("BufferPinnedCreate", handle, None)
        self._call("StateAttachDeviceBuffer", self._state, self._buffer)
        self._call("StateAttachPinnedBuffer", self._state, pinned)
        self._call("DecodeParamsSetOutputFormat", self._parameters, _INTERLEAVED_RGB)

    def enqueue(self, file: bytes) -> None:
        """Only once the stream has done with the file before."""
        self._file = file  # which is read after this returns
        self._call("JpegStreamParse", self._handle, file, c_size_t(len(file)), 0, 0, self._parsed)
        width, height = c_uint(), c_uint()
        self._call("JpegStreamGetFrameDimensions", self._parsed, byref(width), byref(height))
        if (width.value, height.value) != self._size:
            raise NvJpegError("the file has another size than its frame")
        decoder = self._handle, self._decoder, self._state
        self._call("DecodeJpegHost", *decoder, self._parameters, self._parsed)
        self._call("DecodeJpegTransferToDevice", *decoder, self._parsed, self._stream)
        self._call("DecodeJpegDevice", *decoder, byref(self._image), self._stream)

    def gpu_bytes(self) -> int:
        size = c_size_t()
        self._call("BufferDeviceRetrieve", self._buffer, byref(size), byref(c_void_p()))
        return size.value

    def _create(self, function: str, *arguments: object) -> c_void_p:
        self._call(function, *arguments, byref(made := c_void_p()))
        return made

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvjpeg{function}")(*arguments):
            raise NvJpegError(f"nvjpeg{function} gave status {status}")
