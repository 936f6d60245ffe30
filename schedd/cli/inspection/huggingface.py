"""`hf:` models, from their config and preprocessor. No weights are fetched."""

from typing import Any

import torch
import transformers

from schedd.cli.inspection.draft import IMAGE_SIDE, SEQUENCE_LENGTH, Draft
from schedd.cli.inspection.preprocessor import image_table, input_size, scales_alike, unlikeness
from schedd.devices import DeviceRecord
from schedd.errors import ScheddError
from schedd.runtimes.base import Source
from schedd.runtimes.huggingface.processors import lacking
from schedd.runtimes.huggingface.runtime import checkpoint_of, has_task, processors_of, read_config
from schedd.runtimes.huggingface.tokens import reads_only_tokens
from schedd.tensors import TensorSpec

_AUDIO_SAMPLES = 16_000


def inspect(source: Source, gpu: DeviceRecord | None) -> Draft:
    model = without_weights(source)
    name, config, main = checkpoint_of(source), model.config, model.main_input_name
    if not source.inputs and has_task(config):
        processors_of(name, config)  # one that is missing, or lacks a package, is named now
        return Draft(streams=True)
    processor = _image_processor(name) if main == "pixel_values" else None
    draft = Draft(dict(source.inputs)) if source.inputs else _inputs(model, processor)
    if processor and list(draft.inputs) == [main] and draft.inputs[main].shape[:1] == (1,):
        table = image_table(processor)
        if not scales_alike(processor, table):
            table = {k: value for k, value in table.items() if k not in ("scale", "mean", "std")}
        elif problem := unlikeness(processor, table, draft.inputs["pixel_values"]):
            draft.guesses["image", "resize"] = problem
        draft.settings |= {("image", key): value for key, value in table.items()}
    return draft


def without_weights(source: Source) -> Any:
    """Only building a model shows the packages that it needs, as DETR needs timm."""
    transformers.logging.set_verbosity_error()
    config = read_config(checkpoint_of(source))
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    try:
        with torch.device("meta"):
            return (architecture or transformers.AutoModel.from_config)(config)
    except ImportError as error:
        raise lacking(error) from None


def _inputs(model: Any, processor: Any) -> Draft:
    draft, main, config = Draft(), model.main_input_name, model.config
    if main == "pixel_values":
        vision = getattr(config, "encoder", config)
        side = getattr(vision, "image_size", None)
        size = input_size(processor) if processor else None
        if not size and not isinstance(side, int):
            side, draft.guesses["inputs", main] = IMAGE_SIDE, "the model states no size"
        shape = (1, getattr(vision, "num_channels", 3), *(size or (side, side)))
        draft.inputs[main] = TensorSpec("float32", shape)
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
    takes_pixels_only = main == "pixel_values" and not hasattr(config, "decoder")  # as DETR does
    if getattr(config, "is_encoder_decoder", False) and not takes_pixels_only:
        draft.inputs["decoder_input_ids"] = TensorSpec("int64", (1, 1))
        draft.guesses["inputs", "decoder_input_ids"] = "one step of the decoder"
    return draft


def _image_processor(name: str) -> Any:
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:  # the checkpoint has none
        return None
