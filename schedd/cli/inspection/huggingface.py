"""`hf:` models, from their config and preprocessor. No weights are fetched."""

from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from schedd.cli.inspection.draft import IMAGE_SIDE, SEQUENCE_LENGTH, Draft
from schedd.cli.inspection.preprocessor import image_table, input_size, scales_alike, unlikeness
from schedd.devices import DeviceRecord
from schedd.errors import ScheddError
from schedd.runtimes.base import Source
from schedd.runtimes.huggingface.processors import naming_missing_packages, tokenizer_of
from schedd.runtimes.huggingface.runtime import checkpoint_of, has_task, processors_of, read_config
from schedd.runtimes.huggingface.tokens import ONE_TEXT, reads_only_tokens, reads_picture_and_tokens
from schedd.tensors import STRING, TensorSpec

_AUDIO_SAMPLES = 16_000
_PIXELS = "pixel_values"
_MOST_LABELS, _LABEL_BYTES = 4, 256
_ZERO_SHOT = {
    *modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES.values(),
}


def inspect(source: Source, gpu: DeviceRecord | None) -> Draft:
    model = without_weights(source)
    name, config = checkpoint_of(source), model.config
    if not source.inputs and has_task(config):
        processors_of(name, config)  # one that is missing, or lacks a package, is named now
        return Draft(streams=True)
    both = reads_picture_and_tokens(model) and not has_task(config)
    processor = _image_processor(name) if both or model.main_input_name == _PIXELS else None
    if source.inputs:
        draft = Draft(dict(source.inputs))
    else:
        draft = _picture_and_text(name, model, processor) if both else _inputs(model, processor)
    pixels = draft.inputs.get(_PIXELS)
    if processor and pixels and pixels.shape[:1] == (1,) and (both or len(draft.inputs) == 1):
        table = image_table(processor)
        if not scales_alike(processor, table):
            table = {k: value for k, value in table.items() if k not in ("scale", "mean", "std")}
        elif problem := unlikeness(processor, table, pixels):
            draft.guesses["image", "resize"] = problem
        draft.settings |= {("image", key): value for key, value in table.items()}
    return draft


def without_weights(source: Source) -> Any:
    """Only building a model shows the packages that it needs, as DETR needs timm."""
    transformers.logging.set_verbosity_error()
    config = read_config(checkpoint_of(source))
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    with naming_missing_packages(), torch.device("meta"):
        return (architecture or transformers.AutoModel.from_config)(config)


def _picture(config: Any, processor: Any) -> Draft:
    draft, vision = Draft(), getattr(config, "vision_config", getattr(config, "encoder", config))
    side = getattr(vision, "image_size", None)
    size = input_size(processor) if processor else None
    if not size and not isinstance(side, int):
        side, draft.guesses["inputs", _PIXELS] = IMAGE_SIDE, "the model states no size"
    shape = (1, getattr(vision, "num_channels", 3), *(size or (side, side)))
    draft.inputs[_PIXELS] = TensorSpec("float32", shape)
    return draft


def _picture_and_text(name: str, model: Any, processor: Any) -> Draft:
    tokenizer_of(name)  # one that is missing, or lacks a package, is named now
    draft = _picture(model.config, processor)
    draft.inputs |= ONE_TEXT
    # These encode each label apart. The others, as Grounding DINO does, read one text of them all.
    if type(model).__name__ in _ZERO_SHOT and hasattr(model.config, "vision_config"):
        labels = {"dtype": STRING, "shape": ["labels"], "max_bytes": _LABEL_BYTES}
        draft.settings |= {("inputs", "text"): labels, ("sizes", "labels"): {"max": _MOST_LABELS}}
        draft.guesses["sizes", "labels"] = "the most texts that a job gives"
    return draft


def _inputs(model: Any, processor: Any) -> Draft:
    draft, main, config = Draft(), model.main_input_name, model.config
    if main == _PIXELS:
        draft = _picture(config, processor)
    elif reads_only_tokens(model):
        length = min(SEQUENCE_LENGTH, getattr(config, "max_position_embeddings", SEQUENCE_LENGTH))
        draft.inputs = dict.fromkeys((main, "attention_mask"), TensorSpec("int64", (1, length)))
        draft.guesses["inputs", main] = (
            f"{length} tokens; pad shorter texts and mask the padding, or remove the inputs to "
            "have it take a text"
        )
    elif main == "input_values":
        draft.inputs[main] = TensorSpec("float32", (1, _AUDIO_SAMPLES))
        draft.guesses["inputs", main] = "one second of sound at 16 kHz"
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        draft.inputs[main] = TensorSpec("float32", shape)
    else:
        raise ScheddError(
            f"it does not say what it takes: give --input {main}=DTYPE:SHAPE for each"
        )
    takes_pixels_only = main == _PIXELS and not hasattr(config, "decoder")  # as DETR does
    if getattr(config, "is_encoder_decoder", False) and not takes_pixels_only:
        draft.inputs["decoder_input_ids"] = TensorSpec("int64", (1, 1))
        draft.guesses["inputs", "decoder_input_ids"] = "one step of the decoder"
    return draft


def _image_processor(name: str) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:  # the checkpoint has none
        return None
