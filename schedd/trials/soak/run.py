"""A soak goes in rounds: jobs under faults, then a pause in which the gauges are read."""

import contextlib
import functools
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from schedd.client import BlockingClient
from schedd.errors import ScheddError
from schedd.system.processes import describe_exit
from schedd.trials.broker import TrialBroker
from schedd.trials.daemon import TrialDaemon, trial_daemon
from schedd.trials.remote import Remote
from schedd.trials.soak.caller import ENCODINGS
from schedd.trials.soak.chaos import Chaos
from schedd.trials.soak.gauges import read_gauges
from schedd.trials.soak.report import Counts, Gauges, Report, judge
from schedd.trials.soak.workloads import ROLES, SoakWorkloads

_TRANSPORTS = ("mqtt", "socket")
_PATIENCE_S = 120
_UNEXPLAINED = re.compile(r"Traceback.*(\n .*)*\n.*|its worker (hung|exited|was stopped from).*")


class SoakPlan(NamedTuple):
    jobs: int  # that must be answered right
    rounds: int
    clients: int
    seed: int
    most_s: float
    log: Path | None = None  # where to save the daemon's


def soak(plan: SoakPlan, broker: TrialBroker, tell: Callable[[str], None]) -> Report:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="schedd-soak-")))
        workloads = SoakWorkloads(folder, sources=plan.clients * len(_TRANSPORTS))
        place = {"device": {"id": "cpu"}, "admission": {"profile_dir": str(folder)}}
        daemon = stack.enter_context(trial_daemon(workloads.settings() | place | broker.settings))
        if log := plan.log:
            log.write_text("")  # fails now, if it is going to
            stack.callback(lambda: log.write_text(daemon.log))
        first = daemon.wait_ready(_PATIENCE_S)
        watcher = stack.enter_context(BlockingClient(first.socket, node=daemon.node))
        chaos = Chaos(daemon, broker, watcher, workloads, Random(plan.seed))
        urls = dict(zip(_TRANSPORTS, (daemon.url, first.socket), strict=True))
        caller = functools.partial(Remote, "schedd.trials.soak.caller:connected", urls, daemon.node)
        callers = [stack.enter_context(caller(f"{plan.seed}/{n}")) for n in range(plan.clients)]
        rounds: list[Gauges] = []
        mishaps: list[str] = []
        give_up = time.monotonic() + plan.most_s
        try:
            for number in range(1, plan.rounds + 1):
                tell(f"round {number} of {plan.rounds}")
                _load(callers, chaos, plan.jobs * number / plan.rounds, give_up)
                now = chaos.replace_weights().workloads
                _ask_all(callers, "finish")
                rounds.append(read_gauges(daemon))
            spared = (name for name, role in ROLES.items() if role.spared)
            lost = (n for n in spared if now[n].worker_pid != first.workloads[n].worker_pid)
            mishaps += (f"{name} was spared, yet lost its worker" for name in lost)
        except ScheddError as error:
            mishaps.append(str(error))
            _ask_all(callers, "finish")
        counts = sum(_ask_all(callers, "counts"), Counts())
        ways = (f"{transport}/{encoding}" for transport in _TRANSPORTS for encoding in ENCODINGS)
        mishaps += (f"no job was ok by {way}" for way in ways if not counts.right[way])
        mishaps += _stop(daemon)
        return judge(counts, chaos.outages, chaos.injected, rounds, mishaps, chaos.weight_reloads)


def _load(callers: Sequence[Remote], chaos: Chaos, jobs: float, give_up: float) -> None:
    _ask_all(callers, "begin")
    while True:
        chaos.inject_faults()
        if (done := sum(_ask_all(callers, "right_answers"))) >= jobs:
            return
        if time.monotonic() > give_up:
            raise ScheddError(f"the time ran out after {done:,} right answers: raise --minutes")


def _ask_all(callers: Sequence[Remote], method: str) -> list[Any]:
    for caller in callers:
        caller.tell(method)
    return [caller.answer(_PATIENCE_S) for caller in callers]


def _stop(daemon: TrialDaemon) -> list[str]:
    daemon.process.terminate()
    mishaps = []
    try:
        if code := daemon.process.wait(_PATIENCE_S):
            mishaps.append(f"the daemon {describe_exit(code)}")
    except subprocess.TimeoutExpired:
        mishaps.append("the daemon did not stop")
    if found := _UNEXPLAINED.search(daemon.log):
        mishaps.append(f"no fault explains this in the log: {found[0]}")
    return mishaps
