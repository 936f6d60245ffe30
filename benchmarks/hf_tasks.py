"""Speech, pictures and sampled chat through schedd, against transformers called directly.

It downloads real checkpoints and needs espeak-ng. It exits 1 if any text differs.
"""

import argparse
import asyncio
import io
import os
import subprocess
import sys
import time

import numpy as np
import soundfile
import soxr
import torch
import transformers
from matplotlib.cbook import get_sample_data
from medians import cpu_clock
from PIL import Image

from schedd.client import Client
from schedd.trials.daemon import trial_daemon

CHECKPOINTS = {
    "whisper": "openai/whisper-tiny",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
ORDER = "Please open the door, and bring me the red cup from the kitchen table."
ROUND = " ".join(f"The robot went to room number {n}, and opened the window." for n in range(1, 13))
SAMPLED = {"temperature": 0.8, "top_p": 0.9}


def spoken(text, voice="en-us", rate=22_050, channels=1, subtype="PCM_16"):
    """A WAV file."""
    made = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    samples, its_rate = soundfile.read(io.BytesIO(made), always_2d=True)
    samples = soxr.resample(samples, its_rate, rate).repeat(channels, 1)
    soundfile.write(file := io.BytesIO(), samples.clip(-1, 1), rate, subtype, format="WAV")
    return file.getvalue()


def jobs_for(name):
    if name == "chat":
        messages = [{"role": "user", "content": "What is a robot?"}]
        greedy = {"messages": messages, "max_tokens": 32}
        return {
            "greedy": greedy,
            "sampled": greedy | SAMPLED | {"seed": 7},
            "sampled, to a stop": greedy | SAMPLED | {"seed": 7, "stop": ","},
        }
    if name == "smolvlm":
        with get_sample_data("grace_hopper.jpg") as file:
            asked = {"image": file.read(), "prompt": "What is this person wearing?"}
        return {"a 512 x 600 JPEG": asked | {"max_tokens": 24}}
    jobs = {"5 s, 16 kHz": {"audio": spoken(ORDER, rate=16_000)}}
    if name == "whisper":
        french = spoken("Bonjour, je voudrais un verre d'eau.", "fr", 8000, 1, "PCM_U8")
        jobs |= {
            "5 s, 48 kHz stereo": {"audio": spoken(ORDER, "en-us", 48_000, 2, "PCM_24")},
            "French, translated": {"audio": french, "language": "fr", "task": "translate"},
            "50 s": {"audio": spoken(ROUND, subtype="FLOAT")},
        }
    return jobs


def transcribe(model, processor, audio, **options):
    samples, rate = soundfile.read(io.BytesIO(audio), dtype="float32", always_2d=True)
    samples, whole = soxr.resample(samples.mean(1), rate, 16_000), {}
    if len(samples) > 30 * 16_000:
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        options["return_timestamps"] = True
    given = processor(audio=samples, sampling_rate=16_000, return_tensors="pt", **whole)
    given = given.to(model.device)
    if not model.can_generate():
        return processor.batch_decode(model(**given).logits.argmax(-1))[0]
    return processor.batch_decode(model.generate(**given, **options), skip_special_tokens=True)[0]


def answer(model, processor, max_tokens, messages=None, image=None, prompt=None, **options):
    if image:
        pieces = [{"type": "image", "image": Image.open(io.BytesIO(image))}]
        messages = [{"role": "user", "content": [*pieces, {"type": "text", "text": prompt}]}]
    given = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    torch.manual_seed(options.pop("seed", 0))
    if stop := options.pop("stop", None):
        options |= {"stop_strings": stop, "tokenizer": processor}
    tokens = model.generate(**given, **options, do_sample=bool(options), max_new_tokens=max_tokens)
    text = processor.decode(tokens[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
    return text.partition(stop)[0] if stop else text


async def compare(name, daemon, url, options):
    checkpoint, alike = CHECKPOINTS[name], True
    kind = transformers.AutoConfig.from_pretrained(checkpoint).architectures[0]
    model = getattr(transformers, kind).from_pretrained(checkpoint).to(options.device)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    cpu_s = cpu_clock(daemon)

    def clocks_ms():
        return np.array([time.perf_counter(), cpu_s()]) * 1e3

    async with Client(url, node=daemon.node, timeout_s=600) as client:
        for label, job in jobs_for(name).items():
            runs = []
            for _ in range(options.runs):  # in turn, so that both see the same machine
                began = clocks_ms()
                with torch.inference_mode():
                    expected = (transcribe if "audio" in job else answer)(model, processor, **job)
                between = clocks_ms()
                text = await client.stream(name, job).text()
                runs.append([between - began, clocks_ms() - between])
                alike &= text == expected
            times = " | ".join(f"{wall:.0f} ({cpu:.0f})" for wall, cpu in np.median(runs, 0))
            same = "the same" if text == expected else f"differs from {expected!r}"
            print(f"| {checkpoint} | {label} | {times} | {same}: {text!r} |", flush=True)
    return alike


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CHECKPOINTS, action="append")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=5)
    options, alike = parser.parse_args(), True
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # as many as the worker has
    print(
        "| Checkpoint | Job | Direct, ms (CPU time) | Through schedd | Text |\n" + "|---" * 5 + "|"
    )
    for name in options.only or CHECKPOINTS:
        workloads = {name: {"model": f"hf:{CHECKPOINTS[name]}"}}
        with trial_daemon({"device": {"id": options.device}, "workloads": workloads}) as daemon:
            socket = daemon.wait_ready(1200).socket
            alike &= asyncio.run(compare(name, daemon, socket, options))
    sys.exit(not alike)


if __name__ == "__main__":
    main()
