"""Text for one forward pass, as a classifier, a tagger or an embedding model takes it."""

import bisect
import inspect
import math
from typing import Any

from schedd.errors import ScheddError
from schedd.protocol.messages import BadInput
from schedd.runtimes.huggingface.processors import tokenizer_of
from schedd.runtimes.pytorch.model import Tensors
from schedd.tensors import DEFAULT_MAX_BYTES, STRING, Specs, TensorSpec

ONE_TEXT = {"text": TensorSpec(STRING, (), DEFAULT_MAX_BYTES)}


def reads_only_tokens(model: Any) -> bool:
    return model.main_input_name == "input_ids" and not hasattr(model.config, "vision_config")


def reads_picture_and_tokens(model: Any) -> bool:
    """As CLIP and open-vocabulary detectors do."""
    return {"pixel_values", "input_ids"} <= inspect.signature(model.forward).parameters.keys()


class Tokenizing:
    def __init__(self, checkpoint: str, model: Any, inputs: Specs) -> None:
        self._texts = {name: spec for name, spec in inputs.items() if spec.is_text}
        shapes = {spec.shape for spec in self._texts.values()}
        if set(self._texts) not in ({"text"}, {"text", "text_pair"}) or len(shapes) > 1:
            raise ScheddError(
                "inputs: call the string 'text', and a second one of its shape 'text_pair'"
            )
        if len(shapes.pop()) > 1:
            raise ScheddError("inputs.text: give it one dimension, or none")
        self._tokenizer, self._model = tokenizer_of(checkpoint), model
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf)
        scored = getattr(model.config, "max_text_len", math.inf)  # by Grounding DINO and its kin
        self._most = min(self._tokenizer.model_max_length, positions, scored)
        self._padding: dict[str, Any] = {"padding": self._tokenizer.pad_token is not None}
        if "siglip" in model.config.model_type:  # it reads its last position, as it was trained to
            self._padding = {"padding": "max_length", "max_length": self._most}

    def longest(self) -> dict[str, str]:
        """Texts of as many tokens as a job can give. Each of their bytes is one."""

        def texts(size: int) -> dict[str, str]:
            return {n: ("a," * size)[: min(size, s.max_bytes)] for n, s in self._texts.items()}

        def count(size: int) -> int:
            return len(self._tokenizer(**texts(size), verbose=False)["input_ids"])

        sizes = range(max(spec.max_bytes for spec in self._texts.values()) + 1)
        return texts(bisect.bisect(sizes, self._most, key=count) - 1)

    def __call__(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The model's inputs, and the results that say which token is which."""
        tokenizer = self._tokenizer
        tokens = tokenizer(
            **{name: inputs[name] for name in self._texts},
            **self._padding,
            return_offsets_mapping=tokenizer.is_fast,
            return_tensors="pt",
            verbose=False,
        ).to(self._model.device)
        if not 0 < (count := tokens["input_ids"].shape[1]) <= self._most:
            raise BadInput(f"expected a text of 1 to {self._most} tokens; got {count}")
        about = {key: tokens[key] for key in ("attention_mask", "offset_mapping") if key in tokens}
        given = {k: v for k, v in {**inputs, **tokens}.items() if k not in self._texts}
        given.pop("offset_mapping", None)
        return given, about
