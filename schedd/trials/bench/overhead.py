"""schedd's own costs, on one daemon: time a call, jobs a second, footprint, and options' gains."""

import contextlib
import time
from collections.abc import Collection, Mapping, Sequence

from schedd.errors import ScheddError
from schedd.trials import catalog
from schedd.trials.bench import calls, footprint
from schedd.trials.bench.caller import caller
from schedd.trials.bench.contender import Load, busy
from schedd.trials.bench.records import Figure, Pace, per_second
from schedd.trials.bench.session import Session, transport_url
from schedd.trials.bench.setups import TRANSPORTS
from schedd.trials.catalog import Table
from schedd.trials.daemon import TrialDaemon
from schedd.trials.remote import Remote

PARTS = ("calls", "small-jobs", "gains", "compile", "footprint")
_LEAST_SMALL_JOBS = {"socket": 5000, "mqtt": 3000}
_CLIENTS = 4
_IN_FLIGHT = 16
_WARMUP_S = 0.2


def measure(bench: Session, parts: Collection[str], seconds: float) -> None:
    workloads = _workloads(bench, parts)
    with contextlib.ExitStack() as stack:
        start = time.monotonic()
        daemon = stack.enter_context(bench.daemon(workloads))
        bare = stack.enter_context(bench.bare(calls.models(bench) if "calls" in parts else {}))
        crowds = {
            transport: [stack.enter_context(caller()) for _ in range(_CLIENTS)]
            for transport in TRANSPORTS
        }
        status = bench.wait_ready(daemon)
        name = f"start-up, {len(workloads)} workloads"
        bench.write(Figure(name, time.monotonic() - start, "s"))
        if "footprint" in parts:
            footprint.memory(bench, daemon, status, "at start")

        urls = {}
        for transport, crowd in crowds.items():
            with bench.attempt(transport):
                url = transport_url(transport, daemon, status)
                for number, process in enumerate(crowd):
                    process.ask("connect", url, daemon.node, f"{transport}-{number}")
                urls[transport] = url
        crowds = {transport: crowds[transport] for transport in urls}
        if not crowds:
            raise ScheddError("no client could connect")
        first = next(iter(crowds.values()))

        if "calls" in parts:
            callers = {transport: crowd[0] for transport, crowd in crowds.items()}
            calls.measure(bench, urls, callers, bare, first[-1], seconds)
        if "small-jobs" in parts:
            _small_jobs(bench, crowds, seconds)
        if "gains" in parts:
            _gain(bench, first, "ResNet-50", "batch", "frames", "frames-batched", seconds)
            _gain(bench, first, "transformer", "half", "whole", "half", seconds)
        if "footprint" in parts:
            with bench.attempt("footprint"):
                bench.say("footprint")
                footprint.idling(bench, daemon, status, 4 * seconds)
                footprint.memory(bench, daemon, status, "after the calls")
                footprint.commands(bench, daemon)
                changed = workloads | {"small": workloads["small"] | {"weight": 2}}
                _timed_reload(bench, daemon, "with new terms", changed)
        if "compile" in parts:
            with bench.attempt("compile"):
                compiled = workloads | {"compiled": workloads["half"] | {"compile": True}}
                _timed_reload(bench, daemon, "that compiles a model", compiled)
                _gain(bench, first, "transformer, half", "compile", "half", "compiled", seconds)


def _workloads(bench: Session, parts: Collection[str]) -> dict[str, Table]:
    small, frames = calls.models(bench)["tiny"], bench.models["resnet"]
    size = {"width": 768, "layers": 12} if bench.on_gpu else {"width": 128, "layers": 1}
    images = [4, 448, 448, 3] if bench.on_gpu else [1, 56, 56, 3]
    whole = catalog.model("loads:VisionLanguage", {"images": ("uint8", images)}, passes=1, **size)
    half = whole | {"half": True}
    by_part: dict[str, dict[str, Table]] = {
        "calls": calls.workloads(bench),
        "small-jobs": {"small-batched": small | {"batch": [1, 4, 16, 32]}},
        "gains": {
            "frames": frames,
            "frames-batched": frames | {"batch": [1, 4, 16]},
            "whole": whole,
            "half": half,
        },
        "compile": {"half": half},
    }
    wanted = {name: table for part in parts for name, table in by_part.get(part, {}).items()}
    return wanted | {"small": small}


def _small_jobs(bench: Session, crowds: Mapping[str, Sequence[Remote]], seconds: float) -> None:
    for transport, crowd in crowds.items():
        for workload, label in {"small": "", "small-batched": ", with batch"}.items():
            with bench.attempt(name := f"small jobs, {transport}{label}"):
                bench.say(name)
                rate = _jobs_per_s(crowd, workload, ("prepare_encoded", "tensors"), seconds)
                bench.write(Figure(name, rate, "a second", at_least=_LEAST_SMALL_JOBS[transport]))


def _gain(
    bench: Session,
    crowd: Sequence[Remote],
    model: str,
    option: str,
    plain: str,
    better: str,
    seconds: float,
) -> None:
    with bench.attempt(option):
        bench.say(f"the gain from {option}")
        for workload, label in {plain: "without", better: "with"}.items():
            rate = _jobs_per_s(crowd[:2], workload, ("prepare_shm",), seconds)
            bench.write(Figure(f"{model}, {label} {option}", rate, "a second"))


def _jobs_per_s(
    crowd: Sequence[Remote], workload: str, order: tuple[str, ...], seconds: float
) -> float:
    for process in crowd:
        process.ask(order[0], workload, workload, *order[1:])
    with busy([Load(process, [workload], _IN_FLIGHT) for process in crowd]) as finished:
        start = time.monotonic() + _WARMUP_S
        time.sleep(_WARMUP_S + seconds)
    return per_second([Pace.of(finished, start, start + seconds)]) or 0


def _timed_reload(
    bench: Session, daemon: TrialDaemon, what: str, workloads: Mapping[str, Table]
) -> None:
    bench.say(name := f"reload {what}")
    start = time.monotonic()
    bench.reload(daemon, workloads)
    bench.write(Figure(name, time.monotonic() - start, "s"))
