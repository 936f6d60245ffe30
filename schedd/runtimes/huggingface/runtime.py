"""`hf:NAME`: a transformers model from the Hub or a local folder. Its own code is never run."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from schedd import toml_lines
from schedd.errors import ScheddError
from schedd.runtimes.base import Generative, Model, Source, Target
from schedd.runtimes.huggingface.processors import (
    feature_extractor_of,
    picture_processor_of,
    tokenizer_of,
)
from schedd.runtimes.huggingface.prompts import PicturePrompts, TextPrompts
from schedd.runtimes.huggingface.speech import Recogniser, Whisper
from schedd.runtimes.huggingface.text import TextGenerator
from schedd.runtimes.huggingface.tokens import (
    ONE_TEXT,
    Tokenizing,
    reads_only_tokens,
    reads_picture_and_tokens,
)
from schedd.runtimes.pytorch.device import prepare
from schedd.runtimes.pytorch.model import Tensors, forward_model
from schedd.tensors import Specs, TensorSpec

log = logging.getLogger(__name__)

_TEXT_GENERATORS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(),
}
_PICTURE_READERS = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values())
_RECOGNISERS = dict.fromkeys(modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES.values(), Recogniser) | {
    "WhisperForConditionalGeneration": Whisper
}


def load(source: Source, target: Target) -> Model | Generative:
    device, name = prepare(target), checkpoint_of(source)
    if source.inputs or not has_task(config := read_config(name)):
        return _forward_pass(source, device)
    source.refuse("a model that streams text", "batch", "outputs")
    recogniser = _RECOGNISERS.get(_architecture(config))
    if recogniser:
        source.refuse("a speech model", "compile", "context_tokens")
    tokenizer, processor = processors_of(name, config)
    model = pretrained(name, torch.float16 if source.half else "auto").to(device)
    if recogniser:
        return recogniser(model, processor, tokenizer, source)
    given = model, tokenizer, source.context_tokens
    alone = _architecture(config) in _TEXT_GENERATORS
    prompts = PicturePrompts(*given, processor, alone=alone) if processor else TextPrompts(*given)
    return TextGenerator(model, prompts, source, target)


def _forward_pass(source: Source, device: torch.device) -> Model:
    source.refuse("one forward pass", "context_tokens")
    model = pretrained(checkpoint_of(source)).to(device)
    inputs = source.inputs or (ONE_TEXT if reads_only_tokens(model) else _image_input(model))
    tokenize = None
    if any(spec.is_text for spec in inputs.values()):
        source.refuse("a model that is given text", "compile")
        tokenize = Tokenizing(checkpoint_of(source), model, inputs)
        source.samples.slowest_texts = tokenize.longest()
    asked = {name.partition(".")[0] for name in source.outputs}
    options = {"output_hidden_states": True} if "hidden_states" in asked else {}

    def forward(inputs: Tensors) -> Tensors:
        inputs, about = tokenize(inputs) if tokenize else (inputs, {})
        cast = {k: t.to(model.dtype) if t.is_floating_point() else t for k, t in inputs.items()}
        results = model(**cast, **options).items()
        return {k: v for k, v in results if isinstance(v, torch.Tensor) or k in asked} | about

    return forward_model(model, forward, inputs, source, device)


def processors_of(name: str, config: Any) -> tuple[Any, Any]:
    """The tokenizer, and what prepares sound or pictures if the task has any."""
    tokenizer, architecture = tokenizer_of(name), _architecture(config)
    if architecture in _RECOGNISERS:
        return tokenizer, feature_extractor_of(name)
    try:
        if architecture in _PICTURE_READERS:
            return tokenizer, picture_processor_of(name, config, tokenizer)
    except ScheddError as error:
        if architecture not in _TEXT_GENERATORS:
            raise
        log.warning("it takes text, but no picture: %s", error)
    return tokenizer, None


def checkpoint_of(source: Source) -> str:
    name = source.model.removeprefix("hf:")
    folder = Path(source.folder, name)
    return str(folder) if folder.is_dir() else name


def read_config(name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = None  # a checkpoint could name a kernel to fetch and run
    return config


def has_task(config: Any) -> bool:
    """Whether, with no inputs declared, it answers with text."""
    return _architecture(config) in {*_TEXT_GENERATORS, *_PICTURE_READERS, *_RECOGNISERS}


def pretrained(name: str, dtype: torch.dtype | str = "auto") -> Any:
    """The class that the checkpoint was saved from. Pickled weights are never opened."""
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or it asks the Hub to convert them
    transformers.logging.disable_progress_bar()
    config = read_config(name)
    config.use_cache = False
    model_class = getattr(transformers, _architecture(config), transformers.AutoModel)
    return model_class.from_pretrained(
        name, config=config, dtype=dtype, trust_remote_code=False, use_safetensors=True
    ).eval()


def _architecture(config: Any) -> str:
    return str((config.architectures or ["AutoModel"])[0])


def _image_input(model: Any) -> Specs:
    if reads_picture_and_tokens(model):
        raise ScheddError("it takes a picture and text: have `schedd init` declare its inputs")
    size = getattr(model.config, "image_size", None)
    name = model.main_input_name
    if name == "pixel_values" and isinstance(size, int):
        return {name: TensorSpec("float32", (1, model.config.num_channels, size, size))}
    dtype, shape = ("int64", [1, 32]) if name == "input_ids" else ("float32", [1, 3, 224, 224])
    raise ScheddError(
        "the model does not say what size it takes, so declare each input, for example "
        + toml_lines.line(["inputs", name], {"dtype": dtype, "shape": shape})
    )
