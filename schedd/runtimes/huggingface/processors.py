"""A checkpoint's tokenizer and processors, as far as they do without torchvision."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from schedd.errors import ScheddError

_OTHERWISE = "save one there, or declare inputs for one forward pass"


def tokenizer_of(name: str) -> Any:
    with naming_missing_packages():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what it makes up when files are missing
        raise ScheddError(f"{name} has no tokenizer: {_OTHERWISE}")
    return tokenizer


def feature_extractor_of(name: str) -> Any:
    return _part(transformers.AutoFeatureExtractor, name, "feature extractor")


def picture_processor_of(name: str, config: Any, tokenizer: Any) -> Any:
    """An image processor alone, if the architecture has no processor that joins it with text."""
    # Imported from its module: at the top level, some releases hide it behind torchvision.
    images = _part(AutoImageProcessor, name, "image processor")
    if type(config) not in PROCESSOR_MAPPING:
        return images
    with naming_missing_packages():
        whole = PROCESSOR_MAPPING[type(config)]
        if whole.get_attributes() != ["image_processor", "tokenizer", "video_processor"]:
            return whole.from_pretrained(name, trust_remote_code=False)

        class ForStills(whole):  # type: ignore[misc,valid-type]
            """Every video processor needs torchvision."""

            def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
                return argument is None or super().check_argument_for_proper_class(name, argument)

        settings, _ = whole.get_processor_dict(name)
        settings |= {"image_processor": images, "tokenizer": tokenizer, "video_processor": None}
        taken = inspect.signature(whole).parameters
        return ForStills(**{key: value for key, value in settings.items() if key in taken})


@contextlib.contextmanager
def naming_missing_packages() -> Iterator[None]:
    """transformers names the package to install, over several lines."""
    try:
        yield
    except ImportError as error:
        raise ScheddError(" ".join(str(error).split())) from None


def _part(loader: Any, name: str, what: str) -> Any:
    try:
        with naming_missing_packages():
            return loader.from_pretrained(name, trust_remote_code=False)
    except OSError:
        raise ScheddError(f"{name} has no {what}: {_OTHERWISE}") from None
