"""A critical model's latency beside a background, under each way of sharing, and bare.

Short rounds take turns, so that drift hits every contender alike.
"""

import contextlib
import itertools
import random
from collections.abc import Iterator, Sequence

from schedd.errors import ScheddError
from schedd.trials.bench import calls
from schedd.trials.bench.alternatives import Alternatives
from schedd.trials.bench.arrivals import periodic
from schedd.trials.bench.caller import caller
from schedd.trials.bench.contender import Contender, Load
from schedd.trials.bench.plan import DEADLINE_MS, SOLO_S, InterferencePlan, Turn
from schedd.trials.bench.records import Round
from schedd.trials.bench.sender import DIFFERENT_INPUTS
from schedd.trials.bench.session import Session, transport_url
from schedd.trials.bench.setups import ECHO, POLICY, SETUPS
from schedd.trials.bench.timer import timer, watching
from schedd.trials.catalog import Table
from schedd.trials.daemon import TrialDaemon
from schedd.trials.remote import Remote

_WARM_UP_JOBS = 2 * DIFFERENT_INPUTS + 4  # a frame is pinned once it has come twice
_BARE_WARM_UP_JOBS = 4


def measure(bench: Session, plan: InterferencePlan) -> None:
    """Stages share a daemon, and so its imports and backgrounds, unless its gates must differ."""
    bench.say(f"the rounds will take about {plan.seconds():.0f} s, after loading")
    with timer() as watcher:
        for gates, stages in itertools.groupby(plan.stages(), lambda names: SETUPS[names[0]].gates):
            with contextlib.ExitStack() as stack:
                daemon = None
                for names in stages:
                    workloads = plan.workloads(names, bench.models, bench.deadline_ms(DEADLINE_MS))
                    if daemon and daemon.process.poll() is None:
                        _stage(bench, plan, names, daemon, workloads, watcher)
                        continue
                    if workloads:
                        daemon = stack.enter_context(bench.daemon(workloads, gates=gates))
                    _stage(bench, plan, names, daemon, {}, watcher)
                bench.say("stopping")


def _stage(
    bench: Session,
    plan: InterferencePlan,
    names: Sequence[str],
    daemon: TrialDaemon | None,
    reloaded: dict[str, Table],
    watcher: Remote,
) -> None:
    """All its processes start at once, while the daemon starts or reloads."""
    ours = [name for name in names if SETUPS[name].transport or name == ECHO]
    with contextlib.ExitStack() as stack:
        clients = {
            transport: (stack.enter_context(caller()), stack.enter_context(caller()))
            for transport in {SETUPS[name].transport or "mqtt" for name in ours}
        }
        others = None
        if any(SETUPS[name].bare == name for name in names):
            others = Alternatives(bench, stack, names, plan.backgrounds)
        contenders = []
        if daemon:
            with bench.attempt(", ".join(ours)):
                if reloaded:
                    bench.say(f"reloading for {', '.join(ours)}")
                    bench.replace(daemon, reloaded)
                contenders += _through(bench, daemon, plan, ours, clients)
        contenders += others.contenders() if others else []
        interleave(bench, plan, contenders, watcher)
        if daemon and not (daemon.process.poll() is None and bench.flawless):
            bench.say(f"the daemon's log ends with:\n{daemon.log[-3000:].rstrip()}")


def _through(
    bench: Session,
    daemon: TrialDaemon,
    plan: InterferencePlan,
    names: Sequence[str],
    clients: dict[str, tuple[Remote, Remote]],
) -> list[Contender]:
    status, contenders = bench.wait_ready(daemon), []
    for transport, (sender, loader) in clients.items():
        url = transport_url(transport, daemon, status)
        sender.tell("connect", url, daemon.node, "camera")
        loader.tell("connect", url, daemon.node, "background")
    for name in names:
        setup = SETUPS[name]
        sender, loader = clients[setup.transport or "mqtt"]
        with bench.attempt(name):
            if name == ECHO:
                calls.prepare_echoes(bench, daemon.url, sender, loader, {ECHO: calls.HANDLE_BYTES})
                contenders.append(Contender(name, ECHO, sender, ECHO, {}, {}))
                continue
            sender.ask("prepare_steps" if name == POLICY else "prepare", setup.workload)
            loads = {}
            for background in plan.beside(name):
                loader.ask("prepare", job := setup.workload_for(background), 2)
                loads[background] = Load(loader, [job])
            contenders.append(Contender(name, setup.critical, sender, setup.workload, loads, loads))
    return contenders


def interleave(
    bench: Session, plan: InterferencePlan, contenders: Sequence[Contender], watcher: Remote
) -> None:
    """A contender with fewer jobs has its rounds spread over the whole run too."""
    failed: set[tuple[int, str | None]] = set()

    @contextlib.contextmanager
    def attempt(index: int, background: str | None) -> Iterator[None]:
        try:
            yield
        except ScheddError as error:
            bench.fail(", ".join(filter(None, (contenders[index].setup, background))), error)
            failed.add((index, background))

    def works(index: int, background: str | None) -> bool:
        return not failed & {(index, None), (index, background)}

    turns = []
    for index, contender in enumerate(contenders):
        own = plan.turns(contender.setup)
        turns += [((turn.number + 0.5) / len(own), index, turn) for turn in own]
    order, told = random.Random(0), -1
    for done, (_, index, turn) in enumerate(sorted(turns, key=lambda each: each[:2])):
        if (tenth := 10 * done // len(turns)) > told:
            bench.say(f"measuring: {(told := tenth) * 10}%")
        contender, setup = contenders[index], SETUPS[turn.setup]
        if turn.number == 0:
            with attempt(index, None):
                jobs = _WARM_UP_JOBS if setup.transport else _BARE_WARM_UP_JOBS
                contender.round(None, periodic(setup.rate_hz, jobs), 0)
        for name in contender.solo_loads if turn.solo else ():
            if works(index, name):
                with attempt(index, name):
                    bench.write(contender.solo(name, SOLO_S))
        for background in order.sample(turn.beside, len(turn.beside)):
            if works(index, background) and background in (None, *contender.loads):
                with attempt(index, background):
                    bench.write(_round(contender, turn, background, watcher))


def _round(contender: Contender, turn: Turn, background: str | None, watcher: Remote) -> Round:
    setup = SETUPS[turn.setup]
    with watching(watcher) as stalls:
        played = contender.round(background, turn.times, turn.skip)
    played.number, played.stalls = turn.number, stalls
    if setup.transport and (status := contender.sender.ask("status", setup.workload)):
        played.armed, played.not_armed = status.armed, status.not_armed
    if setup.transport and background:
        status = contender.sender.ask("status", setup.workload_for(background))
        played.execution = status and status.execution
    return played
