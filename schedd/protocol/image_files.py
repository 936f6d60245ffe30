"""Reads a client's JPEG or PNG: within limits, upright, and whole or not at all."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from schedd.config.image import MAX_PIXELS, MAX_SIDE
from schedd.protocol.image_geometry import Size
from schedd.protocol.messages import BadInput

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_JPEG_READ_AHEAD = 8  # bytes that libjpeg takes beyond the last that it needs
# By EXIF orientation. ImageOps.exif_transpose also rewrites the tags, and fails on odd ones.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow remarks on odd metadata. Each new remark would be logged, and remembered for good.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # it is refused anyway


class ImageFile:
    """Raises BadInput. No other of Pillow's decoders ever sees a client's bytes."""

    def __init__(self, payload: bytes) -> None:
        self._image: JpegImageFile | PngImageFile
        self._length = len(payload)
        self._stream = io.BytesIO(payload)
        if not payload.startswith((_JPEG, _PNG)):
            raise BadInput(
                f"expected a JPEG or PNG; got {len(payload)} bytes that start {payload[:16]!r}"
            )
        self._kind = "JPEG" if payload.startswith(_JPEG) else "PNG"
        with self._reading():
            if self._kind == "JPEG":
                self._image = JpegImageFile(self._stream)
                self._hide_jpeg_end(payload)
            else:
                PngImageFile(self._stream).verify()  # decoding skips the checksums
                self._stream.seek(0)
                self._image = PngImageFile(self._stream)
            _check_size(Size(*self._image.size))
            # Pillow opens 16-bit colour as 8-bit, so only its decoder's raw mode tells.
            self.bits = 16 if ";16" in str(self._image.tile[0].args) else 8
            if self._kind == "PNG":
                self._image.load()  # its EXIF may follow its pixels
            self._orientation = _orientation(self._image)
        self.is_grey_16 = self._image.mode == "I;16"
        sideways = self._orientation in (5, 6, 7, 8)
        self.size = Size(*self._image.size[:: -1 if sideways else 1])

    def decode(self, mode: str, *, shrink_up_to: float = 1) -> Image.Image:
        """A JPEG comes out 2, 4 or 8 times smaller, if that is allowed and divides its sides."""
        width, height = self._image.size
        with self._reading():
            for n in (8, 4, 2):
                if n <= shrink_up_to and width % n == height % n == 0:
                    self._image.draft(None, (width // n, height // n))
                    break
            self._image.load()
            image = _converted(self._image, mode)
        rotation = _TO_UPRIGHT.get(self._orientation)
        return image if rotation is None else image.transpose(rotation)

    def _hide_jpeg_end(self, payload: bytes) -> None:
        """A camera that drops packets still ends its frame, and libjpeg would paint the rest grey.

        Without the end marker it runs out of data instead. A file of several scans needs its end.
        """
        scan = self._stream.tell()
        end = payload.find(_JPEG_END, scan)
        if end >= 0 and payload.find(_JPEG_SCAN, scan, end) < 0:
            self._stream.seek(end)
            self._stream.write(bytes(_JPEG_READ_AHEAD))
            self._stream.truncate()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BadInput:
            raise
        except Image.DecompressionBombError:  # its own limit is above ours
            raise _too_large("a larger image") from None
        except Exception as error:  # Pillow's parsers raise many kinds
            ran_out = not self._stream.read(1) and "broken data" not in str(error)
            fault = "is truncated" if ran_out else f"is damaged: {error}"
            raise BadInput(f"the {self._kind} of {self._length} bytes {fault}") from None


def _check_size(size: Size) -> None:
    if size.width * size.height > MAX_PIXELS or max(size) > MAX_SIDE:
        raise _too_large(f"an image of {size.width} x {size.height}")


def _too_large(got: str) -> BadInput:
    return BadInput(f"expected at most {MAX_PIXELS} pixels, and {MAX_SIDE} a side; got {got}")


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(SyntaxError, struct.error):  # like viewers, pass over a broken EXIF
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if mode == "I;16" != image.mode:
        raise BadInput(f"expected a 16-bit greyscale PNG; got {image.mode} pixels")
    if mode == "F":  # from 0 to 255 as 8 bits are, but with nothing lost
        return Image.fromarray(np.asarray(image, np.float32) / 257)
    if image.mode == "I;16" != mode:
        # Pillow would clip each value to 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == mode else image.convert(mode)
