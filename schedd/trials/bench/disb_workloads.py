"""DISB's workloads, and the settings with which schedd admits them.

DISB is by Mingcong Han, Weihang Shen and Rong Chen of IPADS, Shanghai Jiao Tong University, and
Shanghai AI Laboratory (github.com/SJTU-IPADS/disb). disb-real.csv is its REAL.json at 7ad5fba,
with the five lists merged and sorted, under the Apache License 2.0 in disb-real.LICENSE.
"""

import csv
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

from schedd.trials import catalog
from schedd.trials.bench.arrivals import admitting, periodic, poisson
from schedd.trials.catalog import Table

_TORCHVISION = {
    "vgg19": "vgg19",
    "resnet152": "resnet152",
    "densenet201": "densenet201",
    "inceptionv3": "inception_v3",
}
MODELS = (*_TORCHVISION, "distilbert")
BACKGROUNDS = {"A": ("resnet152",), "C": MODELS, "D": MODELS, "E": MODELS, "REAL": MODELS}
WARMUP_S = 0.4  # at each round's start, not counted
_ROUND_S = 2
_REAL_S = 38
_EACH_HZ = 20
_MS_A_JOB = 10  # DISB sets no deadlines. Ours allows this for each job that may come at once


class Schedule(NamedTuple):
    rounds: list[dict[str, list[float]]]  # each critical model's arrivals
    round_s: float  # with the warm-up
    terms: dict[str, Table]


def tables(on_gpu: bool) -> dict[str, Table]:
    if not on_gpu:
        return dict.fromkeys(MODELS, catalog.small())
    classifiers = {
        model: catalog.model("zoo:Classifier", {"image": ("float32", [1, 224, 224, 3])}, name=name)
        for model, name in _TORCHVISION.items()
    }
    text = catalog.distilbert("tokens", half=False) | {"sizes": {"tokens": [12, 25]}}
    return classifiers | {"distilbert": text}


def schedule(workload: str, seconds: float, run_ms: Mapping[str, float]) -> Schedule:
    """`seconds` count. D's clients are staggered by `run_ms`, each model's time alone."""
    seconds = min(seconds, _REAL_S - WARMUP_S) if workload == "REAL" else seconds
    count = math.ceil(seconds / _ROUND_S)
    round_s = WARMUP_S + seconds / count
    rates = {"vgg19": 100.0} if workload in ("A", "C") else dict.fromkeys(MODELS, _EACH_HZ)
    phases = itertools.accumulate((run_ms.get(model, 0) / 1e3 for model in rates), initial=0.0)
    phase_s = dict(zip(rates, phases, strict=False))

    def arrivals(model: str, number: int) -> Sequence[float]:
        most = math.ceil(4 * rates[model] * round_s)
        if workload == "E":
            return poisson(rates[model], most, [MODELS.index(model), number])
        if workload == "REAL":  # a short run samples the whole trace
            start = number * (_REAL_S - round_s) / max(1, count - 1)
            return [time - start for time in real_trace()[model]]
        return periodic(rates[model], most, phase_s[model])

    rounds = [
        {model: [t for t in arrivals(model, number) if 0 <= t < round_s] for model in rates}
        for number in range(count)
    ]
    paces: dict[str, Table] = {model: {"rate_hz": rates.get(model, 1)} for model in MODELS}
    if workload in ("E", "REAL"):
        for model in MODELS:
            twice = [each[model] for each in rounds for _ in ("alone", "loaded")]
            mean_hz = sum(map(len, twice)) / (len(twice) * round_s)
            paces[model] = admitting(twice, max(1, mean_hz))
    deadline_ms = _MS_A_JOB * sum(pace.get("burst", 1) for pace in paces.values())
    terms = {m: catalog.critical(deadline_ms=deadline_ms, **pace) for m, pace in paces.items()}
    return Schedule(rounds, round_s, terms)


@functools.cache
def real_trace() -> dict[str, list[float]]:
    trace: dict[str, list[float]] = {model: [] for model in MODELS}
    for row in csv.DictReader((files(__package__) / "disb-real.csv").read_text().splitlines()):
        trace[row["model"]].append(int(row["arrival_ms"]) / 1e3)
    return trace
