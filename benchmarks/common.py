"""Workloads and summaries that the benchmarks share."""

import math
from pathlib import Path

from schedd.trials.bench.arrivals import periodic
from schedd.trials.bench.contender import Part
from schedd.trials.bench.sender import with_misses
from schedd.trials.catalog import GPU_MODELS
from schedd.trials.traffic import percentile

MODEL_DIR = str(Path(__file__).parent)
HEAVY = GPU_MODELS["vit"]


def summary(latencies):
    tails = {f"p{p}": round(percentile(latencies, p), 3) for p in (50, 99, 100)}
    return {"jobs": len(latencies), **tails, "misses": latencies.count(math.inf)}


def at_full_rate(process, name, rate_hz, seconds):
    return Part(process, name, periodic(rate_hz, math.ceil(seconds * rate_hz)), 0)


def verdict(played, name, status):
    """Of a round whose parts go by workload and source. A job that is late is a miss too."""
    latencies = [each for (owner, _), each in played.latencies.items() if owner == name]
    times = [ms for each in latencies for ms in with_misses(each.client)]
    return {
        **summary(times),
        "misses": sum(ms > status.deadline_ms for ms in times),
        "predicted": status.predicted_ms,
        "deadline": status.deadline_ms,
        "run_ms": status.run_ms,
        "problem": next((each.problem for each in latencies if each.problem), None),
    }
