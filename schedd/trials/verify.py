"""`schedd verify`: each critical workload alone, beside aggressors, and with all the others."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from schedd.client import BlockingClient
from schedd.config import Config
from schedd.daemon.workers.specs import source_of
from schedd.devices.partitions.layout import partition_names
from schedd.errors import ScheddError
from schedd.protocol.status import Status
from schedd.samples import Samples
from schedd.tensors import Arrays, decode_text
from schedd.trials.bench.served import closed_loop
from schedd.trials.daemon import TrialDaemon, trial_daemon
from schedd.trials.traffic import Answer, Stream, percentile, send_streams

ALLOWED_MISSES = 0.001
_Setting = tuple[str, list[str], list[str]]
_AGGRESSORS = ("compute", "memory")
_LEAST_JOBS = 3


class Trial(NamedTuple):
    workload: str
    beside: str
    jobs: int
    misses: int
    slowdown: float | None  # of the median run time, against alone
    p99_ms: float | None  # None where that was a miss
    worst_ms: float | None
    predicted_ms: float | None
    deadline_ms: float | None
    kept: bool


def verify(whole: Config, seconds: float, broker: str | None, console: Console) -> list[Trial]:
    if not any(workload.critical for workload in whole.workloads.values()):
        raise ScheddError("workloads: none is critical, so there is no promise to verify")
    trials = []
    alone_ms: dict[str, float | None] = {}
    with trial_daemon(_with_aggressors(whole, broker)) as daemon:
        with console.status("Loading and profiling"):
            first = daemon.wait_ready()
        for config, status, (label, critical, background) in _in_each_mode(daemon, whole, first):
            console.print(f"{', '.join(critical)}: {label}", highlight=False)
            streams = [s for n in critical for s in streams_of(n, config, status, seconds)]
            with contextlib.ExitStack() as loads:
                for name in background:
                    loads.enter_context(closed_loop(daemon, name, **_load(name, config, status)))
                results = send_streams(daemon, streams)
            for name in critical:
                pairs = zip(streams, results, strict=True)
                answers = [a for stream, part in pairs if stream.workload == name for a in part]
                runs = [answer.timing.run_ms for answer in answers if answer.timing]
                run_ms = percentile(runs, 50) if runs else None
                solo_ms = alone_ms.setdefault(name, run_ms)
                slowdown = run_ms / solo_ms if run_ms and solo_ms else None
                trials.append(_trial(name, label, answers, slowdown, status))
    return trials


def streams_of(name: str, config: Config, status: Status, seconds: float) -> list[Stream]:
    """Every source at its full rate, all starting at once, by the slowest way promised."""
    workload = config.workloads[name]
    assert workload.rate_hz is not None
    count = max(_LEAST_JOBS, math.ceil(seconds * workload.rate_hz))
    samples = _inputs(name, config, status, _LEAST_JOBS)
    jobs = [samples[number % len(samples)] for number in range(count)]
    hold_ms = workload.run_ms and workload.run_ms / 2  # the rest is the broker's, both ways
    url = status.socket if status.workloads[name].promised_via == "socket" else None
    return [
        Stream(name, jobs, workload.rate_hz, f"source-{n}", "shm", hold_ms=hold_ms, url=url)
        for n in range(workload.sources)
    ]


def _samples(name: str, config: Config, status: Status) -> Samples:
    workload = config.workloads.get(name)  # an aggressor is not in it
    example = source_of(config, workload).samples.example if workload and workload.model else None
    return Samples(example, status.workloads[name].sizes)


def _inputs(name: str, config: Config, status: Status, count: int) -> list[Arrays]:
    """As in the daemon's own trials, at their largest."""
    samples = _samples(name, config, status)
    return [samples.get(status.workloads[name].inputs, seed) for seed in range(count)]


def _load(name: str, config: Config, status: Status) -> dict[str, Any]:
    """What keeps a background workload busy."""
    if not status.workloads[name].streams:
        return {"inputs": _inputs(name, config, status, 2)}
    samples, signature = _samples(name, config, status), status.workloads[name].signature
    smallest = samples.get(signature.variants()[-1])
    tensors = {key: decode_text(a) if a.dtype.kind == "S" else a for key, a in smallest.items()}
    return {"stream": {**samples.parameters(signature.inputs), **tensors}}


def table(trials: Sequence[Trial]) -> Table:
    def ms(value: float | None, otherwise: str = "-") -> str:
        return otherwise if value is None else f"{value:.2f}"

    result = Table("workload", "beside", caption="Times are in ms, at the client.")
    for heading in ("slow-\ndown", "p99", "worst", "pre-\ndicted", "due", "misses"):
        result.add_column(heading, justify="right")
    for t in trials:
        observed = (ms(value, "missed") for value in (t.p99_ms, t.worst_ms))
        promised = (ms(value) for value in (t.predicted_ms, t.deadline_ms))
        misses = f"{t.misses}/{t.jobs}" + ("" if t.kept else " BROKEN")
        result.add_row(t.workload, t.beside, ms(t.slowdown), *observed, *promised, misses)
    return result


def _with_aggressors(config: Config, broker: str | None) -> dict[str, Any]:
    own = {"node", "broker", "metrics"}
    settings = config.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=own)
    settings["model_dir"] = str(config.model_dir)
    for partition in partition_names(config):
        for kind in _AGGRESSORS:
            where = {"partition": partition} if partition in config.partitions else {}
            aggressor = {"model": f"aggressor:{kind}", **where}
            settings["workloads"][_aggressor(kind, partition)] = aggressor
    return settings | ({"broker": {"url": broker}} if broker else {})


def _aggressor(kind: str, partition: str) -> str:
    return f"verify-{kind}-{partition}"[:64]


def _in_each_mode(
    daemon: TrialDaemon, config: Config, status: Status
) -> Iterator[tuple[Config, Status, _Setting]]:
    for mode in list(config.modes) or [""]:
        if mode:
            with BlockingClient(daemon.url, node=daemon.node) as client:
                status = client.set_mode(mode)
        own = config.in_mode(mode or None)
        for label, critical, background in _settings(own, status):
            yield own, status, (f"{label}, in {mode}" if mode else label, critical, background)


def _settings(config: Config, status: Status) -> Iterator[_Setting]:
    """Each trial's label, its critical workloads, and those that run in the background."""
    ready = {name for name, each in status.workloads.items() if each.ready and not each.inactive}
    served = {name: workload for name, workload in config.workloads.items() if name in ready}
    critical = [name for name, workload in served.items() if workload.critical]
    for name in critical:
        yield "alone", [name], []
        home = status.workloads[name].partition
        for partition in sorted(status.partitions, key=lambda partition: partition != home):
            where = "here" if partition == home else f"on {partition}"
            for kind in _AGGRESSORS:
                yield f"{kind} {where}", [name], [_aggressor(kind, partition)]
    if len(served) > 1:
        models = [name for name, workload in served.items() if workload.model]
        yield "all", critical, [name for name in models if name not in critical]


def _trial(
    name: str, beside: str, answers: Sequence[Answer], slowdown: float | None, status: Status
) -> Trial:
    promise, latencies = status.workloads[name], [answer.latency_ms for answer in answers]
    misses = latencies.count(math.inf)
    p99, worst = (None if math.isinf(ms := percentile(latencies, p)) else ms for p in (99, 100))
    kept = misses <= ALLOWED_MISSES * len(answers)
    promised = promise.predicted_ms, promise.deadline_ms
    return Trial(name, beside, len(answers), misses, slowdown, p99, worst, *promised, kept)
