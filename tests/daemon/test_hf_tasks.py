"""Speech, pictures and text through the daemon, on the CPU and on a GPU, against transformers."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image

from schedd.client import JobRefused
from tests import checkpoints
from tests.checkpoints import Direct, picture, sound
from tests.support import connect, metric, serving

WHISPER = "openai/whisper-tiny"
# Made by: espeak-ng -s 150 -w speech.wav "Please open the door."
SPEECH = Path(__file__).with_name("speech.wav")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {
        "ears": checkpoints.save_tiny_whisper(folder),
        "eyes": checkpoints.save_tiny_smolvlm(folder),
        "tags": checkpoints.save_tiny_tagger(folder),
    }


@pytest.fixture(scope="module")
def daemon(mosquitto, device, folders):
    """A GPU's machine may be offline."""
    workloads = {name: {"model": f"hf:{each}"} for name, each in folders.items()}
    if device == "cpu":  # finding the language would double the time of its trials
        workloads["whisper"] = {"model": f"hf:{WHISPER}", "example": {"language": "en"}}
    workloads = {name: {**workload, "group": "all"} for name, workload in workloads.items()}
    with serving(mosquitto, workloads, device={"id": device}) as daemon:
        yield daemon


async def test_real_whisper_transcribes_a_wav_file(daemon, device):
    if device != "cpu":
        pytest.skip("it needs the Hub")
    samples, rate = soundfile.read(SPEECH, dtype="float32")
    expected = Direct(WHISPER).transcript(soxr.resample(samples, rate, 16_000), language="en")
    async with connect(daemon) as client:
        text = await client.stream("whisper", audio=SPEECH, language="English").text()
        assert text == expected == " Please open the door."
        with pytest.raises(JobRefused, match="did you mean 'french'"):
            await client.stream("whisper", audio=SPEECH, language="frensh").text()


async def test_an_encoder_takes_a_text_whole_or_refuses_it(daemon, device, folders):
    direct = Direct(folders["tags"], device)
    async with connect(daemon) as client:
        assert client.status.workloads["tags"].outputs["logits"].shape == (1, 48, 3)  # in trials
        for text in ("a", "Öffne die Tür", "x" * 48):
            result = await client.infer("tags", text=text)
            np.testing.assert_allclose(result["logits"], direct.logits(text), atol=1e-5)
        assert result["offset_mapping"].tolist() == [[[at, at + 1] for at in range(48)]]
        for text in ("", "x" * 49):
            with pytest.raises(JobRefused, match=f"1 to 48 tokens; got {len(text)}"):
                await client.infer("tags", text=text)


async def test_a_long_clip_is_heard_whole_or_refused(daemon, device, folders):
    expected = Direct(folders["ears"], device).transcript(sound(7))
    async with connect(daemon) as client:
        parts = [part async for part in client.stream("ears", audio=sound(7))]
        assert parts[-1] == {"text": expected, "seconds": 7}
        assert len(parts) >= 4
        with pytest.raises(JobRefused, match="audio"):
            await client.stream("ears", audio=np.zeros(9_600_001, "f"), encoding="shm").text()


async def test_a_long_clip_is_cancelled_between_its_windows(daemon):
    def parts_made():
        return metric(daemon, "schedd_tokens_total", workload="ears")

    before = parts_made()
    async with connect(daemon) as client:
        stream = client.stream("ears", audio=np.zeros(9_600_000, "f"), encoding="shm")
        assert (await anext(stream))["text"] == ""
        await stream.aclose()
        assert (await anext(client.stream("ears", audio=sound(1))))["seconds"] == 1
    assert parts_made() - before < 300  # that the whole would take


async def test_a_question_about_a_picture_or_none(daemon, device, folders):
    direct, image, file = Direct(folders["eyes"], device), picture(201, 120), io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    sampled = {"temperature": 0.8, "top_p": 0.9, "seed": 7}
    cases = [
        ({"image": file.getvalue()}, image, {}),
        ({"image": image}, image, sampled),
        ({}, None, sampled),
    ]
    texts = [
        direct.about(shown, "What?", max_new_tokens=10, do_sample=bool(how), **how)[1]
        for _, shown, how in cases
    ]
    chat = [{"role": "user", "content": "What?"}]
    async with connect(daemon) as client:
        launch = client.status.workloads["eyes"].execution
        for (given, _, how), text in zip(cases, texts, strict=True):
            assert (
                await client.stream("eyes", given | how, messages=chat, max_tokens=10).text()
                == text
            )
        assert launch.launch == ("eager" if device == "cpu" else "graph"), launch
