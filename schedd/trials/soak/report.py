"""What a soak saw, and whether all is well. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

Fault: TypeAlias = Literal["wrong", "doubled", "missing", "hanging", "undeserved"]
Gauges: TypeAlias = Mapping[str, float]
_NOTICED_WITHIN_S = 1  # by a client, that its broker has gone
# Bounded caches and the allocator need some room. A gauge that is not listed gets none.
_MAY_GROW = {
    "daemon_mib": 4,
    "children_mib": 16,
    "daemon_descriptors": 2,
    "children_descriptors": 8,
    "series": 3,
}


class Silence(NamedTuple):
    """A call that ended with an error in place of an outcome."""

    transport: str
    began: float
    ended: float
    detail: str


class Span(NamedTuple):
    first: float
    last: float


@dataclass
class Counts:
    sent: int = 0
    right: Counter[str] = field(default_factory=Counter)  # by transport and encoding
    not_ok: Counter[str] = field(default_factory=Counter)  # by reason
    silences: list[Silence] = field(default_factory=list)
    faults: Counter[Fault] = field(default_factory=Counter)
    examples: dict[Fault, str] = field(default_factory=dict)
    slowest_s: float = 0  # of the right answers
    steps: int = 0  # among the right answers
    given_up: int = 0  # calls that were given too little time, on purpose
    # For each version of the weights: when its first answer came, and its last call began.
    versions: dict[int, Span] = field(default_factory=dict)

    def fault(self, kind: Fault, example: str) -> None:
        self.faults[kind] += 1
        self.examples.setdefault(kind, example)

    def saw_version(self, version: int, span: Span) -> None:
        first, last = self.versions.get(version, span)
        self.versions[version] = Span(min(first, span.first), max(last, span.last))

    def __add__(self, other: "Counts") -> "Counts":
        both = Counts(
            self.sent + other.sent,
            self.right + other.right,
            self.not_ok + other.not_ok,
            self.silences + other.silences,
            self.faults + other.faults,
            other.examples | self.examples,
            max(self.slowest_s, other.slowest_s),
            self.steps + other.steps,
            self.given_up + other.given_up,
        )
        for version, span in (*self.versions.items(), *other.versions.items()):
            both.saw_version(version, span)
        return both


@dataclass(frozen=True)
class Report:
    sent: int
    right: dict[str, int]
    slowest_s: float
    steps: int
    given_up: int
    not_ok: dict[str, int]
    lost_with_the_broker: int  # their callers were told so
    faults: dict[Fault, int]
    injected: dict[str, int]
    gauges: dict[str, list[float]]  # after each round
    problems: list[str]


def judge(
    counts: Counts,
    outages: Sequence[tuple[float, float]],
    injected: Mapping[str, int],
    rounds: Sequence[Gauges],
    mishaps: Sequence[str],
    weight_reloads: Sequence[Span] = (),
) -> Report:
    """`outages` are the times when the broker was down, and `mishaps` what else went wrong.

    `weight_reloads` are the reloads that brought each version of the weights.
    """
    counts, excused = counts + Counts(), 0
    for transport, began, ended, detail in counts.silences:
        cut_off = any(began <= up + _NOTICED_WITHIN_S and down <= ended for down, up in outages)
        if transport == "mqtt" and cut_off:
            excused += 1
        else:
            counts.fault("missing", detail)
    for version, (first, last) in counts.versions.items():
        if version not in range(len(weight_reloads)) or first < weight_reloads[version].first:
            counts.fault("wrong", f"version {version} of the weights answered before its reload")
        elif any(last > later.last for later in weight_reloads[version + 1 :]):
            counts.fault(
                "wrong", f"version {version} of the weights answered after the next reload"
            )
    gauges = {name: [each[name] for each in rounds] for name in (rounds[0] if rounds else ())}
    problems = [f"{n} {kind}, such as {counts.examples[kind]}" for kind, n in counts.faults.items()]
    problems += filter(None, (_growth(name, values) for name, values in gauges.items()))
    return Report(
        counts.sent,
        dict(sorted(counts.right.items())),
        round(counts.slowest_s, 3),
        counts.steps,
        counts.given_up,
        dict(counts.not_ok),
        excused,
        {kind: counts.faults[kind] for kind in get_args(Fault)},
        dict(injected),
        gauges,
        [*problems, *mishaps],
    )


def _growth(name: str, values: Sequence[float]) -> str | None:
    """The first half of the rounds fills the caches. A leak then lifts both of the last two."""
    half = (len(values) + 1) // 2
    before, after = max(values[:half]), min(values[half:][-2:], default=0)
    if after > before + _MAY_GROW.get(name, 0):
        return f"{name} grew from {before:g} to {after:g}"
    return None
