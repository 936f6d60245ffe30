"""The ways of sharing that the benchmark compares. Pure."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from schedd.errors import ScheddError, suggest

BACKGROUNDS = {"vit": "ViT-L/16, batch 32", "decode": "decode", "gemm": "GEMM"}
TRANSPORTS = {"socket": "socket", "mqtt": "MQTT"}
PLAIN = "plain"  # in place of a set-up: the copy of a program that runs with no schedd
ALONE = " alone"  # after a model's name: nothing outranks it
GPU, ONNX_RUNTIME = "a GPU", "ONNX Runtime for this device"
POLICY, ECHO = "policy", "echo"
_POLICY_STEPS = 60_000
_UNTUNED = {"detr": "DETR", "whisper": "Whisper-tiny", "distilbert": "DistilBERT", "gpt2": "GPT-2"}


class Seat(NamedTuple):
    """Where a model runs without schedd."""

    urgent: bool
    eighths: int = 0  # of the SMs, split off for urgent work, with the rest for the other; or all


class Setup(NamedTuple):
    label: str
    transport: str | None = None  # schedd's; an alternative has none
    baseline: str | None = None  # an alternative's
    poisson: bool = False
    grouped: bool = False
    gates: bool = True
    critical: str = "resnet"
    rate_hz: float = 100

    @property
    def default(self) -> bool:
        """Whether it is schedd as the headline figures have it."""
        return self.transport is not None and self == Setup(self.label, self.transport)

    @property
    def reference(self) -> bool:
        """Whether it only runs alone, for others to be measured against."""
        return not (self.transport or self.baseline)

    @property
    def bare(self) -> str | None:
        """The set-up that replays the same model alone, at the same times."""
        if self.critical == POLICY:
            return None
        model = "" if self.critical == "resnet" else f"-{self.critical}"
        return f"bare{model}" + "-poisson" * self.poisson

    @property
    def feeding(self) -> tuple[str | None, bool, bool]:
        """How its backgrounds are run. Set-ups that agree in this have the same solo rates."""
        return self.transport, self.grouped, self.gates

    @property
    def workload(self) -> str:
        return self.critical + ("-grouped" if self.grouped else "-poisson" if self.poisson else "")

    def workload_for(self, background: str) -> str:
        return background + "-grouped" * self.grouped


def _through(transport: str) -> dict[str, Setup]:
    label = f"schedd, {TRANSPORTS[transport]}"
    return {
        transport: Setup(label, transport),
        f"{transport}-poisson": Setup(f"{label}, Poisson", transport, poisson=True),
        f"{transport}-group": Setup(
            f"{label}, Poisson, one group", transport, poisson=True, grouped=True
        ),
        f"{transport}-host": Setup(f"{label}, gates off", transport, gates=False),
    }


_COMPARED = {
    **_through("socket"),
    **_through("mqtt"),
    "processes": Setup("separate processes", baseline="processes"),
    "processes-poisson": Setup("separate processes, Poisson", baseline="processes", poisson=True),
    "streams": Setup("priority streams", baseline="streams"),
    "mps": Setup("MPS, client priority", baseline="mps"),
    "green": Setup("green contexts", baseline="green"),
    **{
        name: Setup(f"schedd, socket, {label}", "socket", critical=name, rate_hz=rate_hz)
        for (name, label), rate_hz in zip(_UNTUNED.items(), (50, 100, 100, 100), strict=True)
    },
    POLICY: Setup("schedd, socket, a recurrent policy", "socket", critical=POLICY, rate_hz=1000),
}
SETUPS = {
    **_COMPARED,
    **{
        each.bare: Setup(
            "bare replay, alone", poisson=each.poisson, critical=each.critical, rate_hz=each.rate_hz
        )
        for each in _COMPARED.values()
        if each.bare
    },
    ECHO: Setup("the broker's echo"),
}
_TUNED = {name: setup for name, setup in _COMPARED.items() if name not in _UNTUNED}
_FAMILIES = {
    "all": list(_TUNED),
    "schedd": [name for name, setup in _TUNED.items() if setup.transport],
    "alternatives": [name for name, setup in _TUNED.items() if setup.baseline],
    "untuned": list(_UNTUNED),
}


class Preempted(NamedTuple):
    """A background of `bench preemption`, with its targets. Each has its blocking time judged."""

    periodic_ms: float | None = None  # the most added p99; with none, it has no periodic rounds
    poisson_ms: float | None = None
    least_rate: float | None = None  # an outside program's, in % of its rate with no schedd
    needs: tuple[str, ...] = ()


_PROGRAM = Preempted(0.15, 0.35, 90)
_PROGRAMS = {  # up to any "-", each is named after its function in programs.py
    "vit-eager": _PROGRAM,
    "decode-graph": _PROGRAM,
    "generate": _PROGRAM._replace(least_rate=70),
    "train": Preempted(0.45, None, 90),
    "cublas": _PROGRAM._replace(needs=(GPU, "nvcc")),
}
_UNTUNED_PROGRAMS = {
    "cupy": _PROGRAM._replace(needs=(GPU, "cupy")),
    "compiled": _PROGRAM,
    "streams": _PROGRAM._replace(needs=(GPU,)),
    "update": _PROGRAM._replace(needs=(GPU,)),
}
_IN_WORKERS = {
    "detector": Preempted(0.25, 0.25, needs=("torchvision",)),
    "rt-detr": Preempted(0.25, 0.25, needs=("onnx", ONNX_RUNTIME)),
    **dict.fromkeys([*BACKGROUNDS, "llama"], Preempted()),
}
PREEMPTED = _PROGRAMS | _UNTUNED_PROGRAMS | _IN_WORKERS
TIMED = ("uncaptured", "denoise", "first-token")  # against the same model with no schedd
ROW_FAMILIES = {
    "all": [*PREEMPTED, *TIMED],
    "programs": list(_PROGRAMS),
    "untuned": list(_UNTUNED_PROGRAMS),
    "workers": list(_IN_WORKERS),
    "timed": list(TIMED),
}


def choose(words: Iterable[str], headline_jobs: int, other_jobs: int) -> dict[str, int]:
    """Each chosen set-up's number of jobs. A word is a name or a family, with `=JOBS` or not."""
    chosen = {}
    for word in words:
        name, given, count = word.partition("=")
        if name not in _COMPARED | _FAMILIES:
            raise ScheddError(
                f"no set-up is called {name!r}; {suggest(name, [*_COMPARED, *_FAMILIES])}"
            )
        if given and not (count.isdecimal() and int(count) > 1):
            raise ScheddError(f"{word}: write a number of jobs above 1, such as {name}=1000")
        for each in _FAMILIES.get(name, [name]):
            usual = headline_jobs if SETUPS[each].default else other_jobs
            chosen[each] = int(count) if given else _POLICY_STEPS if each == POLICY else usual
    return chosen


def references(name: str) -> list[str]:
    """What a set-up is measured against."""
    return [each for each in (SETUPS[name].bare, ECHO if name == "mqtt" else None) if each]


def with_references(chosen: Mapping[str, int]) -> dict[str, int]:
    """Each gets as many jobs as any set-up that is measured against it."""
    jobs = dict(chosen)
    for name, count in chosen.items():
        for each in references(name):
            jobs[each] = max(count, jobs.get(each, 0))
    return jobs
