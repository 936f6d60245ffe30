"""Workloads and summaries that the benchmarks share."""

import math
from pathlib import Path

from schedd.trials.traffic import percentile

MODEL_DIR = str(Path(__file__).parent)
BATCH = 32


def classifier(factory, batch, **args):
    return {
        "model": f"python:schedd.trials.models:{factory}",
        "args": {"half": True, **args},
        "inputs": {"image": {"dtype": "uint8", "shape": [batch, 224, 224, 3]}},
    }


HEAVY = classifier("vit", BATCH, large=True)
DECODE = {"model": "python:loads:decode", "inputs": {"x": {"dtype": "float16", "shape": [1, 8192]}}}


def critical(rate_hz, deadline_ms, **settings):
    return {"class": "critical", "rate_hz": rate_hz, "deadline_ms": deadline_ms, **settings}


def timed(ms):
    inputs = {"x": {"dtype": "float32", "shape": [1024]}}
    return {"model": "python:loads:timed", "args": {"ms": ms}, "inputs": inputs}


def summary(latencies):
    tails = {f"p{p}": round(percentile(latencies, p), 3) for p in (50, 99, 100)}
    return {"jobs": len(latencies), **tails, "misses": latencies.count(math.inf)}
