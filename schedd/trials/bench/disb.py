"""Plays DISB's workloads, in turns with and without their best-effort clients."""

import bisect
import contextlib
import importlib.util
from collections.abc import Mapping, Sequence

from schedd.errors import ScheddError
from schedd.trials.bench.contender import Load, Part, play
from schedd.trials.bench.disb_workloads import (
    BACKGROUNDS,
    MODELS,
    WARMUP_S,
    Schedule,
    schedule,
    tables,
)
from schedd.trials.bench.records import Round
from schedd.trials.bench.served import served
from schedd.trials.bench.session import Session, transport_url
from schedd.trials.catalog import Table
from schedd.trials.remote import Remote

_WARM_UP_S = 1.4  # for each client to send every frame twice, after which it is pinned


def measure(bench: Session, workloads: Sequence[str], seconds: float, transport: str) -> None:
    if bench.on_gpu and not importlib.util.find_spec("torchvision"):
        raise ScheddError("DISB's models need torchvision: install schedd with its [disb] extra")
    warm_up = schedule("D", _WARM_UP_S, {})
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(bench.daemon(_config(bench, warm_up)))
        senders = {model: stack.enter_context(served()) for model in MODELS}
        loader = stack.enter_context(served())
        status = bench.wait_ready(daemon)
        url = transport_url(transport, daemon, status)
        loader.tell("connect", url, daemon.node, "best-effort")
        for model, sender in senders.items():
            sender.tell("connect", url, daemon.node, model)
            sender.tell("prepare", model)
            loader.tell("prepare", _best_effort(model))
        for process in (loader, *senders.values()):
            process.answer()
        _play(Round("warm-up"), warm_up, warm_up.rounds[0], senders, None)

        run_ms = {model: status.workloads[model].run_ms or 0 for model in MODELS}
        for name in workloads:
            with bench.attempt(f"DISB {name}"):
                bench.say(f"DISB {name}")
                planned = schedule(name, seconds, run_ms)
                bench.reload(daemon, _config(bench, planned))
                load = Load(loader, [_best_effort(model) for model in BACKGROUNDS[name]], 1)
                _interleave(bench, f"{name}, {transport}", planned, senders, load)


def _interleave(
    bench: Session, name: str, planned: Schedule, senders: Mapping[str, Remote], load: Load
) -> None:
    turns = [(None, None), ("best-effort", load)]
    for arrivals in planned.rounds:
        for background, beside in turns:
            blank = Round("disb", name, background)
            bench.write(_play(blank, planned, arrivals, senders, beside))
        turns.reverse()


def _play(
    blank: Round,
    planned: Schedule,
    arrivals: Mapping[str, Sequence[float]],
    senders: Mapping[str, Remote],
    load: Load | None,
) -> Round:
    parts = {
        model: Part(senders[model], model, times, bisect.bisect_left(times, WARMUP_S))
        for model, times in arrivals.items()
    }
    return play(blank, parts, load, (WARMUP_S, planned.round_s))


def _config(bench: Session, planned: Schedule) -> dict[str, Table]:
    workloads = {}
    for model, table in tables(bench.on_gpu).items():
        terms = planned.terms[model]
        workloads[model] = table | terms | {"deadline_ms": bench.deadline_ms(terms["deadline_ms"])}
        workloads[_best_effort(model)] = table
    return workloads


def _best_effort(model: str) -> str:
    return f"{model}-best-effort"
