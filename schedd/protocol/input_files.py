"""Inputs as people keep them in files: NumPy's arrays, pictures and sound."""

import io
import zipfile
import zlib

import numpy as np

from schedd.config.image import ImageConfig
from schedd.protocol import audio, image_encoding
from schedd.protocol.messages import BadInput, Bytes
from schedd.signature import Signature
from schedd.tensors import Array, TensorSpec, cast_exactly


def read_picture_or_sound(
    name: str, file: Bytes, signature: Signature, config: ImageConfig | None
) -> dict[str, Array]:
    """Each input that the file fills."""
    if signature.inputs[name].sample_rate:
        return {name: audio.read_wav(name, file, signature)}
    if audio.is_wav(file):
        raise BadInput("got a WAV file, but this input has no sample_rate in the config")
    return image_encoding.to_inputs(name, file, signature, config)


def read_numpy(file: bytes) -> Array | dict[str, Array]:
    """A .npy or a .npz. Nothing is unpickled."""
    try:
        loaded = np.load(io.BytesIO(file), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise BadInput("is not a whole NumPy file of numbers or text: use numpy.save") from None


def cast(numbers: Array, spec: TensorSpec) -> Array:
    """Floats are rounded to the input's type. Any other value must stay as it is."""
    if spec.dtype.startswith("float") and numbers.dtype == np.uint8:  # raw pixels, most likely
        raise BadInput(f"expected {spec}, got uint8: scale it as the model needs")
    try:
        return cast_exactly(numbers, spec.dtype)
    except ValueError as error:
        raise BadInput(str(error)) from None
