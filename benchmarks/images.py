"""What a 1080p frame or JPEG adds to ResNet-50's answer at the client, over a ready tensor.

The targets are 0.35 ms for a raw frame in shared memory, and 2.5 ms for a JPEG. With --codec, it
gives the CPU time that the codec process takes for a file, and what `draft` changes.
"""

import argparse
import functools
import io
import time
import timeit

import numpy as np
import uvloop
from common import MODEL_DIR, summary
from matplotlib.cbook import get_sample_data
from PIL import Image

from schedd.client import Client
from schedd.config.image import FrameConfig, ImageConfig
from schedd.protocol.image_conversion import conversion_of
from schedd.protocol.image_encoding import decode_request
from schedd.protocol.image_files import ImageFile
from schedd.protocol.image_frames import RawFrame, filmed
from schedd.signature import Signature
from schedd.tensors import TensorSpec
from schedd.trials.bench.arrivals import periodic
from schedd.trials.bench.sender import Sender, with_misses
from schedd.trials.catalog import GPU_MODELS, critical
from schedd.trials.daemon import trial_daemon
from schedd.trials.traffic import share

SIZE = (1920, 1080)
FRAMES = [{"format": f, "width": SIZE[0], "height": SIZE[1]} for f in ("bgr", "nv12", "jpeg")]
CROP = {"resize": "crop", "crop_fraction": 0.875}
ROUNDS, UNCOUNTED = 2, 5
CODEC_CASES = [
    ("JPEG", (224, 224), 224, {"resize": "stretch"}),
    ("JPEG", SIZE, 224, {"resize": "stretch"}),
    ("JPEG", SIZE, 224, CROP | {"filter": "bicubic"}),
    ("JPEG", SIZE, 640, {"resize": "letterbox"}),
    ("PNG", SIZE, 224, {"resize": "stretch"}),
]


def photograph(kind, size, quality=90):
    tiles = np.tile(np.asarray(Image.open(get_sample_data("grace_hopper.jpg"))), (2, 4, 1))
    file = io.BytesIO()
    Image.fromarray(tiles).crop((0, 0, *size)).save(file, kind, quality=quality)
    return file.getvalue()


def thumbnail():
    """Takes ResNet-50's place on the CPU."""
    return lambda image: {"logits": image[:, ::16, ::16].flatten(1).float()}


def settings(device, rate_hz):
    network = GPU_MODELS["resnet"]
    if device == "cpu":
        network = {"model": "python:images:thumbnail", "inputs": network["inputs"]}
    plain = network | critical(rate_hz, 20_000 / rate_hz) | {"image": CROP}
    workloads = {
        "plain": plain,
        "raw": plain | {"image": CROP | {"frames": FRAMES[:-1]}},
        "jpeg": plain | {"image": CROP | {"frames": FRAMES[-1]}},
    }
    return {"device": {"id": device}, "model_dir": MODEL_DIR, "workloads": workloads}


def ways(client):
    """Each one's call, and the tensor that the CPU makes of its picture."""
    signature = client.status.workloads["plain"].signature

    def tensor(source):
        return conversion_of("image", source, signature, ImageConfig(**CROP)).tensor(source)

    def sending(workload, image):
        given = {"image": image} if isinstance(image, bytes) else share(client, {"image": image})
        return lambda: client.infer(workload, given)

    jpeg, small = photograph("JPEG", SIZE), photograph("JPEG", SIZE, 75)
    ready = tensor(ImageFile(jpeg))
    found = {"a ready tensor": (sending("plain", ready), ready)}
    for frame in (FrameConfig(**table).frame for table in FRAMES[:-1]):
        data = filmed(frame, jpeg)
        found[frame.format] = sending("raw", data), tensor(RawFrame(frame, data))
    for file in (small, jpeg):
        found[f"JPEG, {len(file) // 1000} KB"] = sending("jpeg", file), tensor(ImageFile(file))
    found["the same by infer_image"] = (lambda: client.infer_image("jpeg", jpeg)), ready
    by_shm = functools.partial(client.infer, "jpeg", {"image": jpeg}, encoding="shm")
    found["the same in shared memory"] = by_shm, ready
    found["the same, undeclared"] = sending("plain", jpeg), ready
    return found


async def measure(daemon, jobs, rate_hz):
    async with Client("unix://", node=daemon.node) as client:
        status = await client.wait_ready()
        sender, rows = Sender(), {}
        for name, (call, ready) in ways(client).items():

            async def job(_, call=call):
                return (await call()).timing

            sender.jobs[name] = job
            got = (await call())["logits"].astype(float)
            expected = (await client.infer("plain", image=ready))["logits"]
            rows[name] = [], [], np.abs(got - expected).max() / np.abs(expected).max()
        for _ in range(ROUNDS):
            for name, (at_client, running, _) in rows.items():
                slower = 5 if "undeclared" in name else 1
                count = jobs // ROUNDS // slower + UNCOUNTED
                dues = periodic(rate_hz / slower, count, time.monotonic() + 0.02)
                latencies = await sender.play(name, dues, UNCOUNTED)
                if latencies.problem:
                    print(f"{name}: {latencies.problem}")
                at_client += with_misses(latencies.client)
                running += with_misses(latencies.running)
    return status.workloads["jpeg"], rows


def report_frames(device, jobs):
    rate_hz = 10 if device == "cpu" else 60
    with trial_daemon(settings(device, rate_hz)) as daemon:
        daemon.wait_ready()
        served, rows = uvloop.run(measure(daemon, jobs, rate_hz))
        print(*(line for line in daemon.log.splitlines() if "JPEG" in line), sep="\n")
    how = served.execution
    print(f"{how.device}, {how.launch}, {how.describe_pausing()}; admitted at {served.run_ms} ms")
    print("| Input | p50 ms | p99 | Added p50 | Run p50 | Misses | Logits differ by |")
    print("|---|---|---|---|---|---|---|")
    ready_ms = summary(rows["a ready tensor"][0])["p50"]
    for name, (at_client, running, gap) in rows.items():
        took = summary(at_client)
        print(
            f"| {name} | {took['p50']} | {took['p99']} | {took['p50'] - ready_ms:.3f} "
            f"| {summary(running)['p50']} | {took['misses']} | {gap:.2%} |"
        )


def decoding_ms(payload, side, config):
    signature = Signature({"x": TensorSpec("float32", (1, 3, side, side))})

    def decode():
        return decode_request(payload, signature, config).inputs["x"]

    times = timeit.repeat(decode, timer=time.thread_time, number=1, repeat=100)
    return float(np.median(times)) * 1e3, decode()


def report_codec():
    print("| File | To float32 | ms | ms with `draft` | Its difference, mean / worst |")
    print("|---|---|---|---|---|")
    for kind, size, side, table in CODEC_CASES:
        payload = photograph(kind, size)
        full_ms, full = decoding_ms(payload, side, ImageConfig(scale=1, **table))
        draft_ms, draft = decoding_ms(payload, side, ImageConfig(scale=1, draft=True, **table))
        gap = np.abs(full - draft)
        drafted = (
            f"{draft_ms:.1f} | {gap.mean():.1f} / {gap.max():.0f}" if gap.any() else "same | none"
        )
        print(
            f"| {size[0]} x {size[1]} {kind} | {side} x {side}, {table['resize']} "
            f"| {full_ms:.1f} | {drafted} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--jobs", type=int, default=1000, help="of each kind")
    parser.add_argument("--codec", action="store_true")
    options = parser.parse_args()
    if options.codec:
        report_codec()
    else:
        report_frames(options.device, options.jobs)


if __name__ == "__main__":
    main()
