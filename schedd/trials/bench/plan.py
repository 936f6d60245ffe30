"""Which rounds a run has, on which daemon, and what is admitted for them. Pure."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from schedd.trials.bench.arrivals import admitting, periodic, poisson
from schedd.trials.bench.setups import POLICY, SETUPS, references
from schedd.trials.catalog import Table, critical

DEADLINE_MS = 100  # room for a Poisson burst. It is the same for all, so that none outranks one
SOLO_S = 0.4
_ROUNDS_A_SOLO = 5
_POLICY_ROUND, _POLICY_SETTLE = 20, 5  # times the others' jobs, which come a tenth as often


class Turn(NamedTuple):
    """A set-up's rounds of one number, which all have these arrivals."""

    setup: str
    number: int
    times: list[float]
    skip: int
    beside: list[str | None]  # none is the round alone
    solo: bool  # whether each background's rate with no critical work is taken too


class InterferencePlan(NamedTuple):
    jobs: Mapping[str, int]  # that count, by set-up, alone and beside each background
    backgrounds: Sequence[str]
    round_jobs: int = 100
    settle_jobs: int = 8  # sent at each round's start, and not counted

    def beside(self, name: str) -> Sequence[str]:
        if SETUPS[name].reference:
            return []
        return self.backgrounds[:1] if name == POLICY else self.backgrounds

    def turns(self, name: str) -> list[Turn]:
        """A set-up with fewer jobs has the first of the arrivals of one with more."""
        setup, jobs, size, skip = SETUPS[name], self.jobs[name], self.round_jobs, self.settle_jobs
        if name == POLICY:
            size, skip = size * _POLICY_ROUND, skip * _POLICY_SETTLE
        turns = []
        for number, done in enumerate(range(0, jobs, size)):
            count = skip + min(size, jobs - done)
            rate_hz = setup.rate_hz
            times = poisson(rate_hz, count, number) if setup.poisson else periodic(rate_hz, count)
            alone = number == 0 if name == POLICY else not setup.baseline
            beside: list[str | None] = [*[None] * alone, *self.beside(name)]
            solo = name == self._takes_solos(name) and number % _ROUNDS_A_SOLO == 0
            turns.append(Turn(name, number, times, skip, beside, solo))
        return turns

    def seconds(self) -> float:
        return sum(
            len(turn.beside) * (turn.times[-1] + 0.04)
            + turn.solo * len(self.backgrounds) * (SOLO_S + 0.15)
            for name in self.jobs
            for turn in self.turns(name)
        )

    def stages(self) -> list[list[str]]:
        """The set-ups that are admitted together. A reference joins the first that needs it."""
        stages: dict[tuple[bool, bool, bool], list[str]] = {}
        for name in self.jobs:
            if not (setup := SETUPS[name]).reference:
                key = not setup.gates, name == POLICY, setup.critical != "resnet"
                stages.setdefault(key, []).append(name)
        ordered, left = [stages[key] for key in sorted(stages)], set(self.jobs)
        for names in ordered:
            needed = left & {each for name in names for each in references(name)}
            names += sorted(needed)
            left -= needed
        return ordered

    def workloads(
        self, names: Sequence[str], models: Mapping[str, Table], deadline_ms: float
    ) -> dict[str, Table]:
        workloads: dict[str, Table] = {}
        for name in names:
            setup = SETUPS[name]
            if not setup.transport:
                continue
            group = {"group": "shared"} if setup.grouped else {}
            terms = critical(setup.rate_hz, deadline_ms)
            if setup.poisson:
                repeated = [turn.times for turn in self.turns(name) for _ in turn.beside]
                terms |= admitting(repeated, setup.rate_hz)
                before = workloads.get(setup.workload, terms)  # for the other transport
                terms["burst"] = max(terms["burst"], before["burst"])
            workloads[setup.workload] = models[setup.critical] | terms | group
            for background in self.beside(name):
                workloads[setup.workload_for(background)] = models[background] | group
        return workloads

    def _takes_solos(self, name: str) -> str:
        """Of the set-ups that run their backgrounds alike, the one with the most rounds."""
        feeding = SETUPS[name].feeding
        alike = [each for each in self.jobs if SETUPS[each].feeding == feeding]
        able = [each for each in alike if SETUPS[each].transport or SETUPS[each].bare == each]
        return max(able, key=lambda each: (each != POLICY, self.jobs[each]), default="")
