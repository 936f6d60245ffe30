"""Bare replays; and processes, priority streams, MPS and green contexts, each at its best."""

import contextlib
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence

from schedd.errors import ScheddError
from schedd.trials.bench.arrivals import periodic
from schedd.trials.bench.contender import Contender, Load
from schedd.trials.bench.mps import mps_environment
from schedd.trials.bench.records import Figure, Model, per_second
from schedd.trials.bench.sender import with_misses
from schedd.trials.bench.session import Session
from schedd.trials.bench.setups import SETUPS, Seat
from schedd.trials.remote import Remote
from schedd.trials.traffic import percentile

_URGENT, _REST = Seat(urgent=True), Seat(urgent=False)
_LOADING_S, _CAPTURE_S = 120, 45  # after which a process counts as hung
_EIGHTHS = (1, 2, 3)
_PILOT_JOBS, _PILOT_SKIP = 24, 4
_LEAST_SHARE = 0.7  # of the background's solo rate x free time, for a split to be considered


class Alternatives:
    """Its processes start loading at once."""

    def __init__(
        self,
        bench: Session,
        stack: contextlib.ExitStack,
        setups: Collection[str],
        backgrounds: Sequence[str],
    ) -> None:
        self._bench, self._backgrounds = bench, backgrounds
        self._setups = [name for name in setups if SETUPS[name].baseline]
        self._bare = [name for name in setups if name == SETUPS[name].bare]
        self._criticals = sorted({SETUPS[name].critical for name in self._bare})
        self._loaded_by = time.monotonic() + _LOADING_S
        self._replay_ms: dict[str, float] = {}
        self._processes: dict[str, tuple[Remote, Remote]] = {}  # critical and background
        baselines = {SETUPS[name].baseline for name in self._setups}
        both = ["resnet", *backgrounds]
        started: list[Remote] = []

        def bare(models: Sequence[str], **env: str) -> Remote:
            tables = {model: bench.models[model] for model in models}
            started.append(stack.enter_context(bench.bare(tables, **env)))
            return started[-1]

        self._alone = bare(self._criticals)
        self._loader = bare(both if "streams" in baselines else backgrounds)
        for name, sender in {"processes": self._alone, "streams": self._loader}.items():
            if name in baselines:
                self._processes[name] = sender, self._loader
        if "green" in baselines:
            # With fewer hardware queues, its streams would wait for each other.
            green = bare(both, CUDA_DEVICE_MAX_CONNECTIONS="32")
            self._processes["green"] = green, green
        if "mps" in baselines:
            self._setups.remove("mps")
            with bench.attempt("mps"):
                if not bench.on_gpu:
                    raise ScheddError("MPS needs a GPU")
                env = mps_environment(stack.enter_context(tempfile.TemporaryDirectory()))
                self._mps = Remote("schedd.trials.bench.mps:control", env=env | bench.visible)
                stack.enter_context(self._mps).answer(_CAPTURE_S)
                env["CUDA_VISIBLE_DEVICES"] = "0"  # among those that the server sees
                self._processes["mps"] = (
                    bare(["resnet"], **env, CUDA_MPS_CLIENT_PRIORITY="0"),
                    bare(backgrounds, **env, CUDA_MPS_CLIENT_PRIORITY="1"),
                )
                self._setups.append("mps")
        for process in started:
            stack.callback(process.dismiss)

    def contenders(self) -> list[Contender]:
        """Captures the graphs, so a daemon must have finished profiling."""
        bench = self._bench
        wanted = {(self._alone, model, _URGENT) for model in self._criticals}
        wanted |= {(self._loader, model, _REST) for model in self._backgrounds}
        for sender, loader in self._processes.values():
            wanted |= {(sender, "resnet", _URGENT)}
            wanted |= {(loader, model, _REST) for model in self._backgrounds}
        for process, model, seat in sorted(wanted, key=lambda each: each[1:]):
            process.tell("prepare", _job(model, seat), model, seat)
        errors: dict[Remote, ScheddError] = {}
        give_up = max(self._loaded_by, time.monotonic() + _CAPTURE_S)
        for process in {process for process, _, _ in wanted}:
            try:
                process.answer(max(1, round(give_up - time.monotonic())))
            except ScheddError as error:
                errors[process] = error
        for model in self._criticals:
            with bench.attempt(f"the bare replay of {model}"):
                try:
                    self._replay_ms[model] = self._alone.ask("replay_ms", _job(model, _URGENT))
                except ScheddError as error:
                    raise errors.get(self._alone, error) from None
                bench.write(Model(model, replay_ms=self._replay_ms[model]))
        if self._loader in errors:
            bench.fail("the bare backgrounds", errors[self._loader])
        solos = {} if self._loader in errors else self._loads(self._loader)
        contenders = [
            Contender(name, model, self._alone, _job(model, _URGENT), {}, solos)
            for name in self._bare
            if (model := SETUPS[name].critical) in self._replay_ms
        ]
        return contenders + [each for name in self._setups for each in self._ready(name, errors)]

    def _loads(self, process: Remote, seat: Seat = _REST) -> dict[str, Load]:
        return {model: Load(process, [_job(model, seat)]) for model in self._backgrounds}

    def _ready(self, name: str, errors: Mapping[Remote, ScheddError]) -> list[Contender]:
        with self._bench.attempt(name):
            sender, loader = self._processes[SETUPS[name].baseline or ""]
            if error := errors.get(sender) or errors.get(loader):
                raise error
            if name == "mps":
                self._mps.ask("check_in_use")
            loads = self._loads(loader)
            whole = Contender(name, "resnet", sender, _job("resnet", _URGENT), loads, loads)
            return self._best_splits(whole) if name == "green" else [whole]
        return []

    def _splits(self, whole: Contender) -> list[Contender]:
        process, splits = whole.sender, {}
        for eighths in _EIGHTHS:
            own, rest = Seat(True, eighths), Seat(False, eighths)
            sms = {
                model: process.ask("prepare", _job(model, seat), model, seat, timeout_s=_CAPTURE_S)
                for model, seat in {"resnet": own, **dict.fromkeys(whole.loads, rest)}.items()
            }
            loads = self._loads(process, rest)
            rest_sms = sms[self._backgrounds[0]]
            splits[f"{sms['resnet']} + {rest_sms} SMs"] = _job("resnet", own), loads
            splits[f"all + {rest_sms} SMs"] = whole.job, loads
        return [
            whole._replace(variant=variant, job=job, loads=loads)
            for variant, (job, loads) in splits.items()
        ]

    def _best_splits(self, whole: Contender) -> list[Contender]:
        """A pilot finds each background's, by the 90th percentile, which few jobs can tell."""
        self._bench.say("trying splits of green contexts")
        rate_hz = SETUPS[whole.setup].rate_hz
        times = periodic(rate_hz, _PILOT_JOBS + _PILOT_SKIP)
        free = 1 - rate_hz * self._replay_ms.get("resnet", 0) / 1e3
        splits = self._splits(whole)
        winners: dict[int, list[str]] = {}
        for background in self._backgrounds:
            solo = per_second([whole.solo(background, times[-1]).pace]) or 1
            scores = []
            for split in splits:
                played = split.round(background, times, _PILOT_SKIP)
                tail = percentile(with_misses(played.latencies["resnet"].client), 90)
                share = (per_second([played.pace]) or 0) / (solo * free)
                scores.append((tail, share))
                name = f"green pilot, {background}, {split.variant}"
                self._bench.write(Figure(f"{name}: loaded p90", tail, "ms"))
                self._bench.write(Figure(f"{name}: throughput", 100 * share, "%"))
            winners.setdefault(best_split(scores), []).append(background)
        return [
            splits[index]._replace(loads={name: splits[index].loads[name] for name in won})
            for index, won in winners.items()
        ]


def best_split(scores: Sequence[tuple[float, float]]) -> int:
    """From each one's loaded latency and share: the least latency that starves nobody."""
    return min(range(len(scores)), key=lambda i: (scores[i][1] < _LEAST_SHARE, scores[i][0]))


def _job(model: str, seat: Seat) -> str:
    return f"{model} on {seat.eighths}/8" if seat.eighths else model
