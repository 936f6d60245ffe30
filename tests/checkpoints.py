"""Small speech and picture checkpoints with seeded weights, and transformers' own answers."""

import functools

import numpy as np
import torch
import transformers
from PIL import Image

from schedd.trials.language import byte_tokenizer

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TEXT = {**LAYERS, "num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
VISION = {**LAYERS, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
# As many real ones do, it takes content only as a list.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'PICTURE' }}{% endfor %}\n{% endfor %}assistant:"
)


def picture(width, height, seed=0):
    blotches = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(blotches).resize((width, height)))


def sound(seconds, seed=0):
    """Tones that change four times a second, at 16 kHz."""
    pitches = np.random.default_rng(seed).uniform(0.05, 1.5, int(4 * seconds) + 1)
    return (np.sin(pitches.repeat(4000).cumsum()) / 2).astype(np.float32)[: int(16_000 * seconds)]


def _tokenizer(*special):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _save(folder, kind, config, *parts, **generation):
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config)
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=256, pad_token_id=256, **generation
    )
    for part in (model, *parts):
        part.save_pretrained(folder / config.model_type)
    return folder / config.model_type


def save_tiny_smolvlm(folder):
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        ),
        _tokenizer("<image>"),
        image_seq_len=4,
        chat_template=TEMPLATE.replace("PICTURE", "<image>"),
    )
    text = {**TEXT, "model_type": "llama", "vocab_size": 300, "max_position_embeddings": 256}
    config = transformers.Idefics3Config(
        text_config=text, vision_config=VISION, image_token_id=257, scale_factor=2, pad_token_id=256
    )
    return _save(folder, "Idefics3ForConditionalGeneration", config, processor)


def save_tiny_qwen(folder):
    """It numbers a picture's tokens by row and column, and its processor has a part for video."""
    tokenizer = _tokenizer("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>")
    tokenizer.chat_template = TEMPLATE.replace(
        "PICTURE", "<|vision_start|><|image_pad|><|vision_end|>"
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {**TEXT, "vocab_size": 300, "max_position_embeddings": 256, "rope_parameters": rope}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"bos_token_id": 256, "eos_token_id": 256},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        image_token_id=257, vision_start_token_id=258, vision_end_token_id=259, video_token_id=260,
    )  # fmt: skip
    images = transformers.Qwen2VLImageProcessorPil()
    return _save(folder, "Qwen2VLForConditionalGeneration", config, tokenizer, images)


def save_tiny_gemma(folder):
    """A base model: a language model that also takes pictures, and has no chat template."""
    marks = {"image_token": "<img>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    _tokenizer(*marks.values()).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    text = {**TEXT, "vocab_size": 300, "head_dim": 16, "max_position_embeddings": 256}
    config = transformers.Gemma3Config(
        text_config=text | {"sliding_window": 8}, vision_config=VISION, mm_tokens_per_image=4,
        image_token_index=257, boi_token_index=258, eoi_token_index=259, tie_word_embeddings=False,
    )  # fmt: skip
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    return _save(folder, "Gemma3ForConditionalGeneration", config, processor)


def save_tiny_captioner(folder):
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION),
        transformers.GPT2Config(
            n_embd=32, n_layer=1, n_head=2, vocab_size=257, initializer_range=0.3,
            bos_token_id=256, eos_token_id=256,
        ),
    )  # fmt: skip
    parts = _tokenizer(), transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return _save(folder, "VisionEncoderDecoderModel", config, *parts, decoder_start_token_id=256)


def save_tiny_whisper(folder):
    """English only, with a window of 2 s. The last 101 tokens are timestamps."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in sizes.items()},
        d_model=32, vocab_size=360, max_source_positions=100, max_target_positions=16, init_std=0.5,
        bos_token_id=256, eos_token_id=256, pad_token_id=256, decoder_start_token_id=257,
        begin_suppress_tokens=None,
    )  # fmt: skip
    parts = (
        _tokenizer("<|start|>", "<|notimestamps|>"),
        transformers.WhisperFeatureExtractor(chunk_length=2),
    )
    return _save(
        folder, "WhisperForConditionalGeneration", config, *parts, max_length=16,
        decoder_start_token_id=257, no_timestamps_token_id=258, is_multilingual=False,
    )  # fmt: skip


def save_tiny_wav2vec2(folder):
    config = transformers.Wav2Vec2Config(
        **LAYERS, num_hidden_layers=1, conv_dim=[4] * 7, vocab_size=5, initializer_range=0.5
    )
    (folder / "vocab.json").write_text('{"<pad>": 0, "|": 1, "A": 2, "B": 3, "C": 4}')
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    torch.manual_seed(0)
    for part in (
        transformers.Wav2Vec2ForCTC(config),
        tokenizer,
        transformers.Wav2Vec2FeatureExtractor(),
    ):
        part.save_pretrained(folder / "wav2vec2")
    return folder / "wav2vec2"


def save_tiny_tagger(folder):
    """It takes 48 tokens, which are bytes."""
    config = transformers.BertConfig(
        **LAYERS, num_hidden_layers=1, vocab_size=257, max_position_embeddings=48, num_labels=3
    )
    return _save(folder, "BertForTokenClassification", config, _tokenizer())


def save_tiny_zero_shot(folder, kind):
    """It compares a picture with labels of up to 16 tokens, which are bytes."""
    family = kind.removesuffix("Model").removesuffix("ForObjectDetection")
    text = {**LAYERS, "num_hidden_layers": 1, "vocab_size": 257, "max_position_embeddings": 16}
    text |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 256}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=dict(VISION), projection_dim=32
    )
    pictures = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    return _save(folder, kind, config, pictures, _tokenizer())


def save_tiny_grounding_dino(folder):
    """It scores 24 tokens, which are bytes, though its text encoder reads more."""
    backbone = transformers.SwinConfig(
        embed_dim=16, depths=[1] * 4, num_heads=[1] * 4, out_indices=[2, 3, 4]
    )
    text = {**LAYERS, "model_type": "bert", "num_hidden_layers": 1, "vocab_size": 257}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 10}
    config = transformers.GroundingDinoConfig(
        backbone_config=backbone, text_config=text, max_text_len=24, **sizes
    )
    return _save(folder, "GroundingDinoForObjectDetection", config, _tokenizer())


class Direct:
    """A checkpoint, called as transformers' manual shows."""

    def __init__(self, checkpoint, device="cpu"):
        kind = transformers.AutoConfig.from_pretrained(checkpoint).architectures[0]
        self.checkpoint = checkpoint
        self.model = getattr(transformers, kind).from_pretrained(checkpoint).to(device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)

    @functools.cached_property
    def processor(self):
        return transformers.AutoProcessor.from_pretrained(self.checkpoint)

    @functools.cached_property
    def extractor(self):
        return transformers.AutoFeatureExtractor.from_pretrained(self.checkpoint)

    def answer(self, given, seed=0, **options):
        """The new tokens and their text."""
        torch.manual_seed(seed)
        given = transformers.BatchFeature(given).to(self.model.device, dtype=self.model.dtype)
        found = self.model.generate(**given, **{"do_sample": False} | options)
        tokens = found[0, given["input_ids"].shape[1] if "input_ids" in given else 1 :].tolist()
        return tokens, self.tokenizer.decode(tokens, skip_special_tokens=True)

    def logits(self, *texts):
        given = self.tokenizer(*texts, padding=True, return_tensors="pt").to(self.model.device)
        with torch.inference_mode():
            return self.model(**given).logits.cpu().numpy()

    def about(self, image, question, **options):
        pieces = [] if image is None else [{"type": "image", "image": Image.fromarray(image)}]
        chat = [{"role": "user", "content": [*pieces, {"type": "text", "text": question}]}]
        given = self.processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return self.answer(given, **options)

    def transcript(self, audio, **options):
        whole = {}
        if len(audio) > getattr(self.extractor, "n_samples", len(audio)):
            whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
            options["return_timestamps"] = True
        given = self.extractor(audio, sampling_rate=16_000, return_tensors="pt", **whole)
        given = given.to(self.model.device)
        if self.model.can_generate():
            tokens = self.model.generate(**given, **options)
            return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)[0]
        with torch.inference_mode():
            return self.tokenizer.batch_decode(self.model(**given).logits.argmax(-1))[0]
