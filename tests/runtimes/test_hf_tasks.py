"""Sampling, stop strings, pictures and speech, each against transformers called directly."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from schedd.errors import ScheddError
from schedd.protocol.messages import BadInput
from schedd.runtimes.base import Source
from schedd.runtimes.huggingface import runtime as huggingface
from schedd.runtimes.huggingface.answer import Detokenizer
from schedd.tensors import TensorSpec, encode_text
from tests import checkpoints
from tests.checkpoints import Direct, picture, sound
from tests.direct import CPU, tools_for
from tests.exports import byte_tokenizer, save_tiny_bert, save_tiny_gpt2


def load(checkpoint, **settings):
    return huggingface.load(Source(f"hf:{checkpoint}", ".", **settings), CPU)


def parts(model, tools=None, **given):
    inputs = {name: given.pop(name) for name in model.inputs if name in given}
    return model.generate(inputs, given, tools or tools_for(model))


def answer(model, tools=None, **given):
    found = list(parts(model, tools, **given))
    return [part["token"] for part in found], "".join(part["text"] for part in found)


def pair(save):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        checkpoint = save(tmp_path_factory.mktemp("checkpoint"))
        return load(checkpoint), Direct(checkpoint)

    return fixture


gpt2 = pair(lambda folder: save_tiny_gpt2(folder, do_sample=True, temperature=1.5, top_k=20))
smolvlm = pair(checkpoints.save_tiny_smolvlm)
whisper = pair(checkpoints.save_tiny_whisper)


@pytest.mark.parametrize(
    "asked",
    [{"temperature": 2.0}, {"top_p": 0.8}, {"temperature": 1.0, "top_p": 0.9, "top_k": 0}],
    ids=str,
)
def test_a_seed_gives_the_tokens_that_transformers_draws(gpt2, asked):
    model, direct = gpt2
    given, found = direct.tokenizer("Hello", return_tensors="pt"), []
    for seed in (0, 2**63 - 1):
        found.append(answer(model, prompt="Hello", max_tokens=12, seed=seed, **asked))
        assert found[-1] == direct.answer(given, seed, do_sample=True, max_new_tokens=12, **asked)
    assert found[0] != found[1]
    as_an_option = tools_for(model)._replace(seed=0)
    assert answer(model, as_an_option, prompt="Hello", max_tokens=12, **asked) == found[0]


def test_sampling_shares_no_generator_and_is_fresh_without_a_seed(gpt2):
    model, job = gpt2[0], {"prompt": "Hello", "max_tokens": 12, "temperature": 5}
    before = torch.get_rng_state()
    answer(model, seed=1, **job)
    assert answer(model, **job) != answer(model, **job)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "asked", [{"seed": 3}, {"temperature": 0, "top_p": 0.5}, {"temperature": 1e-44}]
)
def test_it_is_greedy_unless_asked_to_sample(gpt2, asked):
    model, direct = gpt2
    expected = direct.answer(direct.tokenizer("Hello", return_tensors="pt"), max_new_tokens=8)
    assert answer(model, prompt="Hello", max_tokens=8, **asked) == expected


def test_text_ends_before_the_first_stop_string():
    tokenizer, texts = byte_tokenizer(), st.text("ab\né", max_size=12)

    @settings(max_examples=200)
    @given(texts, st.lists(st.text("ab\né", min_size=1, max_size=3), max_size=3))
    def check(text, stops):
        tokens, pieces, made = tokenizer.encode(text), Detokenizer(tokenizer, stops), []
        for count, token in enumerate(tokens, 1):
            made.append(pieces.add(token, last=count == len(tokens)))
            if pieces.stopped:
                break
        starts = (text[:end] for end in range(len(text) + 1))
        read = next((start for start in starts if start.endswith(tuple(stops))), text)
        assert len(made) == len(read.encode())
        assert (
            "".join(made) == read[: min((read.find(s) for s in stops if s in read), default=None)]
        )

    check()


def test_a_special_token_may_be_a_stop():
    tokenizer = byte_tokenizer()
    pieces = Detokenizer(tokenizer, ["ab", tokenizer.eos_token])
    assert [pieces.add(t, last=False) for t in [*tokenizer.encode("a"), 256]] == ["", "a"]
    assert pieces.stopped


def test_a_stop_ends_the_job(gpt2):
    model = gpt2[0]
    tokens, text = answer(model, prompt="Hello", max_tokens=40)
    stop = next(letter for letter in text[5:] if letter.isascii() and letter not in text[:5])
    for asked in (stop, ["never", stop]):
        cut, start = answer(model, prompt="Hello", max_tokens=40, stop=asked)
        assert start == text[: text.index(stop)]
        assert cut == tokens[: tokens.index(model._prompts.tokenizer.encode(stop)[0]) + 1]


@pytest.mark.parametrize(
    "wrong",
    [
        {"temperature": -1}, {"temperature": 1e39}, {"temperature": "hot"}, {"top_p": 1.1},
        {"top_k": -1}, {"seed": -1}, {"seed": 2**64}, {"stop": ""}, {"stop": ["a", 1]},
    ],
    ids=str,
)  # fmt: skip
def test_wrong_sampling_is_bad_input(gpt2, wrong):
    with pytest.raises(BadInput, match=f"parameter '{next(iter(wrong))}'"):
        answer(gpt2[0], prompt="Hello", **wrong)


def test_the_config_sets_the_context_length(tmp_path):
    checkpoint, prompt = save_tiny_gpt2(tmp_path, positions=2100), "a" * 2060
    with pytest.raises(BadInput, match=r"2048 tokens together .*context_tokens .* to 2100"):
        answer(load(checkpoint), prompt=prompt)
    direct, model = Direct(checkpoint), load(checkpoint, context_tokens=2100)
    expected = direct.answer(direct.tokenizer(prompt, return_tensors="pt"), max_new_tokens=4)
    assert answer(model, prompt=prompt, max_tokens=4) == expected
    assert len(model.worst_case["prompt"]) == 2099
    assert len(answer(load(checkpoint, context_tokens=8), prompt="abc")[0]) == 5
    with pytest.raises(ScheddError, match="set context_tokens = 2100"):
        load(checkpoint, context_tokens=2101)


@pytest.mark.parametrize("size", [(1, 1), (50, 3), (200, 120), (120, 200)], ids=str)
def test_a_picture_of_any_size_is_answered_by_the_step(smolvlm, size):
    model, direct = smolvlm
    image, tools, steps = picture(*size), tools_for(model), []
    counting = tools._replace(run_step=lambda given: steps.append(1) or tools.run_step(given))
    found = answer(model, counting, image=image, prompt="What?", max_tokens=10)
    assert found == direct.about(image, "What?", max_new_tokens=10)
    assert found != answer(model, image=picture(*size, seed=1), prompt="What?", max_tokens=10)
    assert len(steps) == 9


def test_messages_come_with_a_picture_or_without(smolvlm):
    model, direct = smolvlm
    image, marked = picture(40, 30), [{"type": "image"}, {"type": "text", "text": "What?"}]
    for content, shown in [("What?", image), (marked, image), ("What?", None)]:
        job = {"messages": [{"role": "user", "content": content}], "temperature": 0.7, "seed": 4}
        job["image"] = np.zeros((0, 0, 3), np.uint8) if shown is None else shown
        expected = direct.about(
            shown, "What?", seed=4, do_sample=True, temperature=0.7, max_new_tokens=8
        )
        assert answer(model, max_tokens=8, **job) == expected


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({}, "give a question about the picture"),
        ({"prompt": "Is <image> red?"}, "processor refuses"),
        ({"prompt": "a" * 230}, "with its picture it has 338 tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}] * 2}]}, "has one picture"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "has no 'text'"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "'video'"),
    ],
)
def test_wrong_questions_are_bad_input(smolvlm, job, message):
    with pytest.raises(BadInput, match=message):
        answer(smolvlm[0], image=picture(40, 30), **job)


def test_a_picture_comes_only_from_the_job(smolvlm, tmp_path):
    Image.fromarray(picture(8, 8)).save(tmp_path / "private.png")
    piece = {"type": "image", "path": str(tmp_path / "private.png")}
    with pytest.raises(BadInput, match="has no picture"):
        answer(smolvlm[0], messages=[{"role": "user", "content": [piece]}])


def test_the_worst_case_has_a_picture_and_fills_the_context(smolvlm):
    model = smolvlm[0]
    assert model.worst_case["image"].shape == (4096, 4096, 3)
    assert 250 < len(model._prompts.read(model.worst_case["prompt"], picture(64, 64)).ids) < 256


def test_a_context_too_short_for_a_picture_is_named(smolvlm):
    with pytest.raises(ScheddError, match=r"picture takes \d+ tokens, but .*context_tokens"):
        load(smolvlm[1].checkpoint, context_tokens=64)


def test_a_model_that_numbers_a_pictures_tokens_in_its_own_way(tmp_path):
    checkpoint, image = checkpoints.save_tiny_qwen(tmp_path), picture(168, 112)
    model, direct = load(checkpoint), Direct(checkpoint)
    pixels = transformers.Qwen2VLImageProcessorPil()(Image.fromarray(image), return_tensors="pt")
    text = f"user:<|vision_start|>{'<|image_pad|>' * 24}<|vision_end|>What?assistant:"
    given = direct.tokenizer(text, return_tensors="pt")
    pixels |= {**given, "mm_token_type_ids": (given["input_ids"] == 257).int()}
    assert model.step
    assert answer(model, image=image, prompt="What?", max_tokens=12) == direct.answer(
        pixels, max_new_tokens=12
    )
    assert answer(model, prompt=text[-9:], max_tokens=6) == Direct(checkpoint).answer(
        direct.tokenizer(text[-9:], return_tensors="pt"), max_new_tokens=6
    )


def test_a_base_model_continues_text_with_a_picture_or_without(tmp_path):
    checkpoint, image = checkpoints.save_tiny_gemma(tmp_path), picture(50, 40)
    model, direct = load(checkpoint), Direct(checkpoint)
    given = direct.processor(images=image, text="<boi>This is", return_tensors="pt")
    expected = direct.answer(given, max_new_tokens=8)
    for prompt in ("This is", "<boi>This is"):
        assert answer(model, image=image, prompt=prompt, max_tokens=8) == expected
    (checkpoint / "processor_config.json").unlink()
    plain = direct.answer(direct.tokenizer("This is", return_tensors="pt"), max_new_tokens=8)
    for each in (model, load(checkpoint)):
        assert answer(each, prompt="This is", max_tokens=8) == plain != expected


def test_a_captioner_takes_a_picture_alone(tmp_path):
    checkpoint, image = checkpoints.save_tiny_captioner(tmp_path), picture(50, 40)
    model, images = load(checkpoint), transformers.ViTImageProcessorPil.from_pretrained(checkpoint)
    expected = Direct(checkpoint).answer(images(image, return_tensors="pt"), max_new_tokens=8)
    assert answer(model, image=image, max_tokens=8) == expected
    assert model.sizes["height"].least == 1
    assert model.footprint().flops
    with pytest.raises(BadInput, match="takes a picture alone"):
        answer(model, image=image, prompt="What?")


@pytest.mark.parametrize("seconds", [1 / 16_000, 2, 2.25, 7])
def test_whisper_hears_the_whole_of_a_clip(whisper, seconds):
    (model, direct), sent = whisper, []
    (last,) = parts(model, tools_for(model)._replace(send=sent.append), audio=sound(seconds))
    assert last == {
        "text": direct.transcript(sound(seconds)),
        "seconds": pytest.approx(seconds, abs=1e-4),
    }
    heard = [0, *(part["seconds"] for part in sent), seconds]
    assert all(0 < after - before <= 2.001 for before, after in itertools.pairwise(heard))


def test_what_an_english_model_cannot_do_is_bad_input(whisper):
    model, audio = whisper[0], sound(1)
    told = parts(model, audio=audio, language="English", task="transcribe")
    assert list(told) == list(parts(model, audio=audio))
    for wrong in ({"language": "fr"}, {"task": "translate"}, {"audio": audio * np.nan}):
        with pytest.raises(BadInput, match=r"only transcribes|got NaN"):
            next(parts(model, **{"audio": audio} | wrong))


def test_a_ctc_model_transcribes(tmp_path):
    checkpoint = checkpoints.save_tiny_wav2vec2(tmp_path)
    model = load(checkpoint)
    (part,) = parts(model, audio=sound(2))
    assert part["text"] == Direct(checkpoint).transcript(sound(2)) != ""
    assert next(parts(model, audio=sound(0.001)))["seconds"] == 0.001


def test_a_missing_processor_is_named(tmp_path):
    checkpoint = checkpoints.save_tiny_whisper(tmp_path)
    (checkpoint / "preprocessor_config.json").unlink()
    with pytest.raises(ScheddError, match="has no feature extractor: save one there"):
        load(checkpoint)


def test_several_pairs_of_texts_are_padded_as_the_tokenizer_pads_them(tmp_path):
    checkpoint, texts = checkpoints.save_tiny_tagger(tmp_path), TensorSpec("string", (2,), 10)
    questions, answers = ["Who?", "Where to?"], ["Ann", "Up"]
    model = load(checkpoint, inputs={"text": texts, "text_pair": texts})
    result = model.call({"text": encode_text(questions, 10), "text_pair": encode_text(answers, 10)})
    np.testing.assert_array_equal(result["logits"], Direct(checkpoint).logits(questions, answers))
    assert result["attention_mask"].sum(axis=1).tolist() == [7, 11]
    with pytest.raises(ScheddError, match="call the string 'text'"):
        load(checkpoint, inputs={"sentence": texts})
    with pytest.raises(ScheddError, match="one dimension, or none"):
        load(checkpoint, inputs={"text": texts.with_shape((1, 2))})


@pytest.mark.parametrize(
    ("kind", "padding", "scores"),
    [
        ("CLIPModel", {"padding": True}, "logits_per_image"),
        ("SiglipModel", {"padding": "max_length", "max_length": 16}, "logits_per_image"),
        ("OwlViTForObjectDetection", {"padding": True}, "logits"),
    ],
)
def test_labels_are_padded_as_their_model_expects(tmp_path, kind, padding, scores):
    checkpoint, labels = checkpoints.save_tiny_zero_shot(tmp_path, kind), ["a cup", "the door"]
    pixels, direct = torch.rand(1, 3, 32, 32), Direct(checkpoint)
    tokens = direct.tokenizer(labels, **padding, return_tensors="pt")
    with torch.inference_mode():
        expected = direct.model(**tokens, pixel_values=pixels)[scores]
    picture = TensorSpec("float32", (1, 3, 32, 32))
    model = load(
        checkpoint, inputs={"pixel_values": picture, "text": TensorSpec("string", (2,), 9)}
    )
    result = model.call({"pixel_values": pixels.numpy(), "text": encode_text(labels, 9)})
    np.testing.assert_array_equal(result[scores], expected)
    with pytest.raises(ScheddError, match="have `schedd init` declare its inputs"):
        load(checkpoint)


def test_a_detector_takes_no_more_tokens_than_it_scores(tmp_path):
    checkpoint, pixels = checkpoints.save_tiny_grounding_dino(tmp_path), torch.rand(1, 3, 128, 128)
    picture, direct = TensorSpec("float32", (1, 3, 128, 128)), Direct(checkpoint)
    model = load(checkpoint, inputs={"pixel_values": picture, "text": TensorSpec("string", (), 40)})
    with torch.inference_mode():
        tokens = direct.tokenizer("a cup", return_tensors="pt")
        expected = direct.model(**tokens, pixel_values=pixels).pred_boxes
    result = model.call({"pixel_values": pixels.numpy(), "text": encode_text("a cup", 40)})
    np.testing.assert_allclose(result["pred_boxes"], expected, atol=1e-6)
    with pytest.raises(BadInput, match="1 to 24 tokens; got 25"):
        model.call({"pixel_values": pixels.numpy(), "text": encode_text("x" * 25, 40)})


def test_outputs_picks_from_a_forward_pass(tmp_path):
    checkpoint, inputs = save_tiny_bert(tmp_path), {"input_ids": TensorSpec("int64", (1, 5))}
    picked = load(checkpoint, inputs=inputs, outputs=("pooler_output", "hidden_states.1"))
    assert list(picked.outputs) == ["pooler_output", "hidden_states.1"]
    with pytest.raises(ScheddError, match="context_tokens is not for one forward pass"):
        load(checkpoint, inputs=inputs, context_tokens=9)
