"""Detect, crop and classify: as a pipeline, as one hand-made module, and chained by the client.

The target is at most 1.10 times the module's time, and half the chain's. All three run the same
code with seeded weights, in turn, and their answers are compared. The chain has one workload for
each model and one for the work between them. Frames and crops lie in shared memory.
Then the pipeline runs alone and beside ViT-L, which should add at most 0.15 ms to its p99.
"""

import argparse
import contextlib
import itertools
import time

import numpy as np
import torch
import uvloop
from common import MODEL_DIR, summary
from torch import nn

from schedd.client import Client
from schedd.config import builtins
from schedd.runtimes.builtin import Crop, Nms
from schedd.trials.bench.arrivals import periodic
from schedd.trials.bench.sender import Sender, with_misses
from schedd.trials.bench.served import closed_loop
from schedd.trials.catalog import CPU_MODELS, GPU_MODELS, critical
from schedd.trials.daemon import trial_daemon

NMS = {"format": "cxcywh", "transposed": True, "max_boxes": 8}
ROUNDS, UNCOUNTED = 2, 5


def backbone(width):
    torch.manual_seed(0)
    widths = [3, width, 2 * width, 4 * width, 8 * width]
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.ReLU()]
        layers += [nn.Conv2d(after, after, 3, 1, 1), nn.ReLU()]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)  # or the answers would hardly depend on the frame
    return layers


class Detector(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(*backbone(width), nn.Conv2d(8 * width, 84, 1))

    def forward(self, image):
        cells = self.layers(image).flatten(2).sigmoid()
        return {"predictions": torch.cat([cells[:, :4] * image.shape[-1], cells[:, 4:]], 1)}


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        pooled = [*backbone(width), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.layers = nn.Sequential(*pooled, nn.Linear(8 * width, 1000))

    def forward(self, crops):
        return {"logits": self.layers(crops)}


class Between(nn.Module):
    def __init__(self, crop):
        super().__init__()
        self.best, self.crop = Nms(builtins.Nms(**NMS)), Crop(builtins.Crop(size=[crop, crop]))

    def forward(self, image, predictions):
        boxes = self.best(predictions=predictions)["boxes"]
        return {"boxes": boxes, **self.crop(boxes, image)}


class Whole(nn.Module):
    def __init__(self, width, crop):
        super().__init__()
        self.detect, self.between, self.classify = Detector(width), Between(crop), Classifier(width)

    def forward(self, image):
        found = self.between(image, **self.detect(image))
        return {"boxes": found["boxes"], **self.classify(found["crops"])}


def workloads(side, crop, width):
    def model(name, **args):
        return {"model": f"python:pipeline:{name}", "args": {"width": width, **args}}

    def builtin(name, args, **feed):
        return {"name": name, "model": f"builtin:{name}", "args": args, "feed": feed}

    image = {"inputs": {"image": {"dtype": "float32", "shape": [1, 3, side, side]}}}
    crops = {"inputs": {"crops": {"dtype": "float32", "shape": [NMS["max_boxes"], 3, crop, crop]}}}
    cells = {"predictions": {"dtype": "float32", "shape": [1, 84, (side // 16) ** 2]}}
    between = {"model": "python:pipeline:Between", "args": {"crop": crop}}
    steps = [
        model("Detector") | {"name": "detect", "feed": {"image": "image"}},
        builtin("nms", NMS, predictions="detect.predictions"),
        builtin("crop", {"size": [crop, crop]}, image="image", boxes="nms.boxes"),
        model("Classifier") | {"name": "classify", "feed": {"crops": "crop.crops"}},
    ]
    return {
        "pipeline": {"steps": steps, "outputs": ["nms.boxes", "classify.logits"]} | image,
        "whole": model("Whole", crop=crop) | image,
        "detect": model("Detector") | image,
        "between": between | {"inputs": image["inputs"] | cells},
        "classify": model("Classifier") | crops,
    }


def ways(client, side, crop):
    image = client.shared_array((1, 3, side, side), "float32")
    crops = client.shared_array((NMS["max_boxes"], 3, crop, crop), "float32")
    image[:] = np.random.default_rng(0).random(image.shape)

    async def chain():
        predictions = (await client.infer("detect", image=image))["predictions"]
        crops[:] = (await client.infer("between", image=image, predictions=predictions))["crops"]
        return await client.infer("classify", crops=crops)

    return {
        "pipeline": lambda: client.infer("pipeline", image=image),
        "one module": lambda: client.infer("whole", image=image),
        "chained": chain,
    }


async def measure(daemon, side, crop, jobs, rate_hz):
    sender, times_ms, logits = Sender(), {}, {}

    async def play(name, row, count, rate_hz):
        dues = periodic(rate_hz, count + UNCOUNTED, time.monotonic() + 0.02)
        latencies = await sender.play(name, dues, UNCOUNTED)
        times_ms.setdefault(row, []).extend(with_misses(latencies.client))

    async with Client("unix://", node=daemon.node) as client:
        how = (await client.wait_ready()).workloads["pipeline"].execution
        for name, call in ways(client, side, crop).items():

            async def job(_, name=name, call=call):
                result = await call()
                logits[name] = result.get("classify.logits", result.get("logits"))
                return result.timing

            sender.jobs[name] = job
        for name in [*sender.jobs] * ROUNDS:
            await play(name, name, jobs // 10 // ROUNDS, rate_hz / 4)
        for each in logits.values():
            expected = logits["one module"]
            np.testing.assert_allclose(each, expected, atol=0.02 * np.abs(expected).max())
        for row in ("alone", "beside ViT-L"):
            with contextlib.nullcontext() if row == "alone" else closed_loop(daemon, "vit") as load:
                await play("pipeline", row, jobs, rate_hz)
    return how, {row: summary(each) for row, each in times_ms.items()}, load.jobs_per_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--jobs", type=int, default=2000, help="for a p99; a median gets a tenth")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    side, crop, width, rate_hz = (256, 64, 8, 10) if on_cpu else (640, 224, 32, 100)
    tables = {
        name: table | critical(rate_hz if name == "pipeline" else rate_hz / 4, 4000 / rate_hz)
        for name, table in workloads(side, crop, width).items()
    }
    tables["vit"] = (CPU_MODELS if on_cpu else GPU_MODELS)["vit"]
    config = {"device": {"id": options.device}, "model_dir": MODEL_DIR, "workloads": tables}
    with trial_daemon(config) as daemon:
        daemon.wait_ready()
        how, rows, vit_rate = uvloop.run(measure(daemon, side, crop, options.jobs, rate_hz))
    print(f"{how.device}, {how.launch}: a frame of {side}, crops of {crop}")
    for name, row in rows.items():
        print(f"{name:14}{row}")
    for name in ("one module", "chained"):
        print(f"the pipeline takes {rows['pipeline']['p50'] / rows[name]['p50']:.2f} of {name}")
    added_ms = rows["beside ViT-L"]["p99"] - rows["alone"]["p99"]
    print(f"ViT-L adds {added_ms:.3f} ms to its p99, and runs {vit_rate:.1f} jobs/s")


if __name__ == "__main__":
    main()
