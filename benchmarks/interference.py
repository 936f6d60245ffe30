"""What closed-loop ViT-L/16 adds to ResNet-50's latency at 100 Hz, and whether both stay right.

Needs a GPU and a running broker. Rounds alone and loaded take turns, so that drift hits both.
"""

import argparse
import json
import time

import numpy as np
from common import BATCH, HEAVY, classifier, critical, summary

from schedd.tensors import TensorSpec, sample
from schedd.trials.daemon import trial_daemon
from schedd.trials.traffic import Stream, closed_loop, percentile, send_streams

SETUPS = {
    "gates": {"device": {}},
    "host": {"device": {"gates": False}},
    "fifo": {"policy": "fifo"},
    "green": {
        "device": {"split": "green", "gates": False},
        "partitions": {"control": {"sms": 32}, "rest": {}},
    },
}
CAMERA = classifier("resnet50", 1) | critical(100, 20)


def images(count):
    """Noise of varied strength, so that each image has logits of its own."""
    rng = np.random.default_rng(0)
    shape = (1, 224, 224, 3)
    return [
        {"image": rng.integers(0, rng.integers(32, 256), shape, np.uint8)} for _ in range(count)
    ]


def measure(setup, broker, jobs, rounds):
    camera = {**CAMERA, "deadline_ms": 100} if setup == "fifo" else CAMERA  # or most would miss
    settings = {**SETUPS[setup], "workloads": {"camera": camera, "heavy": HEAVY}}
    if broker != "embedded":
        settings["broker"] = {"url": broker}
    alone, loaded, rates, batches = [], [], [], []
    with trial_daemon(settings) as daemon:
        daemon.wait_ready()
        print(daemon.log, end="")
        with closed_loop(daemon, "heavy") as solo:
            time.sleep(2)
        size = len(jobs) // rounds
        for part in (jobs[n * size : (n + 1) * size] for n in range(rounds)):
            alone += send_streams(daemon, [Stream("camera", part, 100)])[0]
            with closed_loop(daemon, "heavy", keep=True) as load:
                loaded += send_streams(daemon, [Stream("camera", part, 100)])[0]
            rates.append(load.jobs_per_s)
            batches += load.results
    report = {"setup": setup, "broker": broker}
    for name, answers in (("alone", alone), ("loaded", loaded)):
        report[name] = summary([a.latency_ms for a in answers])
        ok = [(a.latency_ms, a.timing.transit_ms, a.timing.total_ms) for a in answers if a.timing]
        parts = [(way_in, inside, whole - way_in - inside) for whole, way_in, inside in ok]
        for part, times in zip(
            ("way_in", "in_daemon", "rest"), zip(*parts, strict=True), strict=True
        ):
            report[name][part] = [round(percentile(times, p), 3) for p in (50, 99)]
    report["problems"] = [a.problem for a in alone + loaded if a.problem][:5]
    report["added_p99"] = round(report["loaded"]["p99"] - report["alone"]["p99"], 3)
    report["background_images_per_s"] = {
        "alone": round(solo.jobs_per_s * BATCH),
        "loaded": round(np.mean(rates) * BATCH),
    }
    return report, loaded, batches


def worst_errors(jobs, answers, batches):
    """The largest difference from a direct run, as a share of the largest logit."""
    import torch

    from schedd.trials import models

    def direct(model, inputs):
        with torch.inference_mode():
            return model(torch.from_numpy(inputs["image"]).cuda())["logits"].float().cpu().numpy()

    def error(got, expected):
        return float(np.abs(got["logits"] - expected).max() / np.abs(expected).max())

    resnet, vit = models.resnet50(half=True).cuda(), models.vit(half=True, large=True).cuda()
    specs = {"image": TensorSpec("uint8", (BATCH, 224, 224, 3))}
    by_seed = {seed: direct(vit, sample(specs, seed)) for seed in dict(batches)}
    pairs = [(a.result, direct(resnet, j)) for j, a in zip(jobs, answers, strict=False) if a.result]
    return {
        "camera": float(np.max([error(*pair) for pair in pairs])),
        "camera_against_another_image": error(pairs[0][0], pairs[1][1]),
        "heavy": float(np.max([error(got, by_seed[seed]) for seed, got in batches])),
        "heavy_jobs": len(batches),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="+", choices=SETUPS)
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883", help='a URL, or "embedded"')
    parser.add_argument("--jobs", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--check", action="store_true", help="compare outputs with a direct run")
    options = parser.parse_args()
    jobs = images(options.jobs)
    for setup in options.setups:
        report, answers, batches = measure(setup, options.broker, jobs, options.rounds)
        if options.check:
            report["errors"] = worst_errors(jobs, answers, batches)
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
