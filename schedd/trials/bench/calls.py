"""Round trips through each transport and encoding, beside the broker and the model without schedd.

Jobs are 10 ms apart, as a robot's are, so that every process on the way has gone to sleep.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from schedd.trials import catalog
from schedd.trials.bench.arrivals import periodic
from schedd.trials.bench.contender import Part, play
from schedd.trials.bench.records import Round
from schedd.trials.bench.sender import Latencies
from schedd.trials.bench.session import LOAD_S, Session
from schedd.trials.bench.setups import Seat
from schedd.trials.catalog import Table
from schedd.trials.remote import Remote

_SIZES = {"tiny": (8, 8), "224x224": (224, 224), "1080p": (1080, 1920)}
_RATE_HZ = 100
_ROUNDS = 2
_WARMUP_JOBS = 8
HANDLE_BYTES = 256  # a little less than an `shm` request
_BUSY = 0.6  # a slow call is made less often, or it would queue behind the last


class Case(NamedTuple):
    name: str
    process: Remote
    order: tuple[Any, ...] = ()  # that prepares it


def models(bench: Session) -> dict[str, Table]:
    glances = {
        name: catalog.model("loads:Glance", {"x": ("uint8", [1, *size, 3])})
        for name, size in _SIZES.items()
    }
    return glances | {"resnet": bench.models["resnet"]}


def workloads(bench: Session) -> dict[str, Table]:
    terms = catalog.critical(_RATE_HZ, bench.deadline_ms(10_000))
    hold = {"kind": "external", "run_ms": 0.5}
    return {name: table | terms for name, table in (models(bench) | {"hold": hold}).items()}


def measure(
    bench: Session,
    urls: Mapping[str, str],
    callers: Mapping[str, Remote],
    bare: Remote,
    echoer: Remote,
    seconds: float,
) -> None:
    cases = [*_through_schedd(urls, callers)]
    for model in models(bench):
        name = f"{model}, bare replay"
        cases.append(Case(name, bare, ("prepare", name, model, Seat(urgent=True))))
    if "mqtt" in callers:
        with bench.attempt("broker echo"):
            sizes = {f"{name}, broker echo": math.prod(size) * 3 for name, size in _SIZES.items()}
            sizes["handle, broker echo"] = HANDLE_BYTES
            prepare_echoes(bench, urls["mqtt"], callers["mqtt"], echoer, sizes)
            cases += [Case(name, callers["mqtt"]) for name in sizes]

    parts = {}
    for case in sorted(cases, key=lambda case: case.name):
        with bench.attempt(case.name):
            if case.order:
                case.process.ask(*case.order, timeout_s=LOAD_S)
            rough_s = case.process.ask("rough_s", case.name, _BUSY / _RATE_HZ)
            if rough_s > seconds:  # there is no time for another
                bench.write(Round("call", case.name, None, {case.name: Latencies([rough_s * 1e3])}))
            else:
                parts[case.name] = _paced(case, rough_s, seconds / _ROUNDS)
    for number in range(_ROUNDS):
        bench.say(f"calls, round {number + 1} of {_ROUNDS}")
        for name, part in parts.items():
            with bench.attempt(name):
                bench.write(play(Round("call", name), {name: part}, None, (0, part.times[-1])))


def prepare_echoes(
    bench: Session, url: str, sender: Remote, echoer: Remote, sizes: Mapping[str, int]
) -> None:
    """`sizes` gives each job's name and bytes."""
    topic = f"schedd-bench/{bench.run.replace(':', '')}"
    echoer.ask("answer_echoes", url, topic)
    sender.ask("prepare_echoes", url, topic, sizes)


def _through_schedd(urls: Mapping[str, str], callers: Mapping[str, Remote]) -> Iterator[Case]:
    for transport, process in callers.items():
        ways: dict[tuple[str, str], tuple[str, ...]] = {}
        for workload in (*_SIZES, "resnet"):
            ways[workload, "shm"] = ("prepare_shm",)
            ways[workload, "tensors"] = ("prepare_encoded", "tensors")
        for workload in _SIZES:
            ways[workload, "json"] = ("prepare_encoded", "json")
            ways[workload, "image"] = ("prepare_image",)
        ways["tiny", "blocking client"] = ("prepare_blocking", urls[transport])
        ways["hold", "granted and released"] = ("prepare_hold",)
        for (workload, way), (method, *more) in ways.items():
            name = f"{workload}, {transport}, {way}"
            yield Case(name, process, (method, name, workload, *more))


def _paced(case: Case, rough_s: float, seconds: float) -> Part:
    rate_hz = min(_RATE_HZ, _BUSY / rough_s)
    skip = math.floor(_WARMUP_JOBS * rate_hz / _RATE_HZ)
    return Part(
        case.process, case.name, periodic(rate_hz, skip + math.ceil(seconds * rate_hz)), skip
    )
