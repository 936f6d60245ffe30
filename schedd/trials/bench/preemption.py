"""Preempting what was never captured: outside programs, eager models, and the blocking stated."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from schedd.errors import ScheddError
from schedd.trials import catalog
from schedd.trials.bench import calls
from schedd.trials.bench.contender import Contender, Load, solo
from schedd.trials.bench.interference import interleave
from schedd.trials.bench.outside import Outside
from schedd.trials.bench.plan import DEADLINE_MS, InterferencePlan
from schedd.trials.bench.records import Checksum, Round, Skipped
from schedd.trials.bench.served import TIMEOUT_S, served
from schedd.trials.bench.session import LOAD_S, Session, transport_url
from schedd.trials.bench.setups import ALONE, GPU, ONNX_RUNTIME, PLAIN, PREEMPTED, SETUPS, TIMED
from schedd.trials.bench.timer import timer
from schedd.trials.catalog import Table
from schedd.trials.daemon import TrialDaemon

_FILES = {"llama": "llama", "first-token": "llama", "rt-detr": "rt-detr.onnx", "cublas": "cublas"}
_PROMPT = "The robot picked up the cup. " * 60  # a token for each byte
_PROMPT_TOKENS, _ANSWER_TOKENS = 1500, 32
_BEHIND_S = 20  # for a first step under schedd, once the other copies have taken theirs
_CALLING_S = 0.2
_TURN_S, _TURN_STEPS = 0.4, 4  # the least of each


def measure(bench: Session, plan: InterferencePlan, seconds: float) -> None:
    """The plan's backgrounds are the rows. `seconds` is for each rate, and each call's time."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="schedd-")))
        rows = _with_files(bench, [row for row in plan.backgrounds if _can_run(bench, row)], folder)
        if rows:
            _Run(bench, stack, plan._replace(backgrounds=rows), folder).measure(seconds)
        bench.say("stopping")


def _can_run(bench: Session, row: str) -> bool:
    missing = [
        need
        for need in (PREEMPTED[row].needs if row in PREEMPTED else ())
        if not _is_there(need, bench.on_gpu)
    ]
    if missing:
        bench.write(Skipped(row, f"it needs {' and '.join(missing)}"))
    return not missing


def _is_there(need: str, on_gpu: bool) -> bool:
    if need == GPU:
        return on_gpu
    if need == "nvcc":
        return bool(shutil.which(need))
    if need != ONNX_RUNTIME:
        return bool(importlib.util.find_spec(need))
    with contextlib.suppress(ImportError):
        import onnxruntime

        return not on_gpu or "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return False


def _with_files(bench: Session, rows: Sequence[str], folder: Path) -> list[str]:
    """Makes the files that the rows need, side by side, and gives the rows that have theirs."""

    def make(file: str) -> None:
        device = "cuda" if bench.on_gpu else "cpu"
        command: list[str | Path] = [sys.executable, "-m", f"{__package__}.files", device]
        if file == "cublas":
            command = ["nvcc", Path(__file__).with_name("cublas_loop.cu"), "-lcublas", "-o"]
        try:
            subprocess.run(
                [*command, folder / file],
                stdout=sys.stderr,
                env=os.environ | bench.visible,
                timeout=LOAD_S,
                check=True,
            )
        except subprocess.SubprocessError as error:
            raise ScheddError(f"{file} could not be made: {error}") from None

    with ThreadPoolExecutor() as pool:
        made = {file: pool.submit(make, file) for file in {*map(_FILES.get, rows)} if file}
    errors = {row: made[_FILES[row]].exception() for row in rows if row in _FILES}
    for row in filter(errors.get, rows):
        bench.fail(row, errors[row])
    bench.say("loading")
    return [row for row in rows if not errors.get(row)]


class _Run:
    """The daemon, its clients and both copies of each program start loading at once."""

    def __init__(
        self, bench: Session, stack: contextlib.ExitStack, plan: InterferencePlan, folder: Path
    ) -> None:
        self._bench, self._plan, self._folder = bench, plan, folder
        self._prompt = _PROMPT[: _PROMPT_TOKENS if bench.on_gpu else 20]
        self._beside = [row for row in plan.backgrounds if row in PREEMPTED]
        self._timed = [row for row in plan.backgrounds if row in TIMED]
        self._timed += ["tiny"] * ("denoise" in self._timed)
        programs = [row for row in self._beside if PREEMPTED[row].least_rate]

        llama = {"model": f"hf:{folder / 'llama'}", "example": self._request(_ANSWER_TOKENS)}
        self._models: dict[str, Table] = {
            **bench.models,
            **catalog.uncaptured(bench.on_gpu),
            **{row: {"kind": "external"} for row in programs},
            "tiny": calls.models(bench)["tiny"],
            "llama": llama,
            "rt-detr": {"model": str(folder / "rt-detr.onnx")},
        }
        names = dict.fromkeys(map(_workload, [*self._beside, *self._timed]))
        self._workloads = plan._replace(backgrounds=list(names)).workloads(
            list(plan.jobs), self._models, bench.deadline_ms(DEADLINE_MS)
        )
        for name in names:
            self._workloads[name]["required"] = False  # so that a broken model fails alone
        self._daemon: TrialDaemon = stack.enter_context(bench.daemon(self._workloads))
        self._sender, self._loader = (stack.enter_context(served()) for _ in range(2))
        self._timer = stack.enter_context(timer())
        if self._timed:
            tables = {row: self._models[row] for row in self._timed if row != "first-token"}
            self._bare = stack.enter_context(bench.bare(tables))
            if "first-token" in self._timed:
                self._bare.tell("load_language", str(folder / "llama"))

        self._programs = stack.enter_context(contextlib.ExitStack())
        self._hooked = {row: self._copy(row, hooked=True) for row in programs}
        self._plain = {row: self._copy(row, hooked=False) for row in programs}
        for copy in (*self._hooked.values(), *self._plain.values()):
            self._programs.callback(copy.dismiss)  # so that they leave side by side

    def measure(self, seconds: float) -> None:
        bench, daemon = self._bench, self._daemon
        self._status = bench.wait_ready(daemon)
        url = transport_url("socket", daemon, self._status)
        # A job that rings starts before the gates shut, so its run would not show the blocking.
        self._sender.ask("connect", url, daemon.node, "camera", TIMEOUT_S, False)
        self._loader.ask("connect", url, daemon.node, "background")
        loads = self._loads()
        self._rates([row for row in loads if row in self._hooked], seconds)
        if loads:
            contenders = [self._contender(name, loads) for name in self._plan.jobs]
            interleave(bench, self._plan, contenders, self._timer)
        self._programs.close()
        self._time(self._timed, "", seconds)
        if rows := [row for row in self._timed if row in TIMED]:
            with bench.attempt("the models" + ALONE):  # which shows what preemption costs them
                kept = {name: self._workloads[name] for name in map(_workload, rows)}
                bench.replace(daemon, kept, policy="fifo")
                self._time(rows, ALONE, seconds)

    def _request(self, tokens: int) -> dict[str, object]:
        return {"prompt": self._prompt, "max_tokens": tokens}

    def _copy(self, row: str, *, hooked: bool) -> Outside:
        bench, device = self._bench, "cuda" if self._bench.on_gpu else "cpu"
        command = [sys.executable, "-m", f"{__package__}.programs", row.split("-")[0], device]
        if row in _FILES:
            command = [str(self._folder / _FILES[row])]
        if hooked:
            words = "exec", str(self._daemon.config_path), "--workload", row
            command = [sys.executable, "-m", "schedd", *words, "--", *command]
        copy = Outside(
            command,
            {} if hooked else bench.visible,
            lambda value: bench.write(Checksum(row, hooked, value)),
        )
        return self._programs.enter_context(copy)

    def _first_steps(self) -> set[str]:
        """They would have spoilt the profiling. Gives the programs whose copies both took one."""
        bench, failed = self._bench, set()
        for copy in (*self._hooked.values(), *self._plain.values()):
            copy.order_step()
        behind_s = _BEHIND_S if bench.on_gpu else LOAD_S  # on a CPU they get only idle time
        for copies, most_s in ((self._plain, LOAD_S), (self._hooked, behind_s)):
            give_up = time.monotonic() + most_s
            for row, copy in copies.items():
                try:
                    copy.answer(max(1, give_up - time.monotonic()))
                except ScheddError as error:
                    bench.fail(row if copies is self._hooked else f"{row}, with no schedd", error)
                    failed.add(row)
        return self._hooked.keys() - failed

    def _loads(self) -> dict[str, Load]:
        running, loads = self._first_steps(), {}
        for row in self._beside:
            with self._bench.attempt(row):
                if row in running:
                    self._sender.ask("wait_attached", row)
                    loads[row] = Load(self._hooked[row], [row])
                elif row not in self._hooked:
                    self._prepare(row, row, _ANSWER_TOKENS)
                    loads[row] = Load(self._loader, [row], 1 if row == "llama" else 2)
        return loads

    def _prepare(self, name: str, row: str, tokens: int) -> None:
        status = self._status.workloads[workload := _workload(row)]
        if not status.ready:
            raise ScheddError(status.problem or "it was left out")
        if status.streams:
            self._loader.ask("prepare_generation", name, workload, self._request(tokens))
        else:
            self._loader.ask("prepare", workload, 2, name)

    def _rates(self, rows: Iterable[str], seconds: float) -> None:
        """The two copies take turns, and no critical job comes."""
        for row in rows:
            self._bench.say(f"the rate of {row}")
            turns = [(PLAIN, self._plain[row]), ("socket", self._hooked[row])]
            with self._bench.attempt(f"the rate of {row}"):
                turn_s = max(_TURN_S, _TURN_STEPS * max(copy.step_s() for _, copy in turns))
                for _ in range(max(1, round(seconds / _TURN_S))):
                    for setup, copy in turns:
                        load = Load(copy, [row])
                        self._bench.write(solo(Round(setup, None, row), load, turn_s))
                    turns.reverse()

    def _contender(self, name: str, loads: Mapping[str, Load]) -> Contender:
        setup = SETUPS[name]
        self._sender.ask("prepare", setup.workload)
        own = {r: load for r, load in loads.items() if setup.poisson or PREEMPTED[r].periodic_ms}
        solos = {row: load for row, load in loads.items() if row not in self._hooked}
        return Contender(name, setup.critical, self._sender, setup.workload, own, solos)

    def _time(self, rows: Iterable[str], suffix: str, seconds: float) -> None:
        """Closed loop, since calls that were due on a clock could queue behind each other."""
        for row in rows:
            ours, theirs = f"{row}{suffix}, schedd", f"{row}{suffix}, directly"
            with self._bench.attempt(row + suffix):
                self._bench.say(f"calls to {row}{suffix}")
                self._prepare(ours, row, 1)
                if row == "first-token":
                    self._bare.ask("prepare_first_token", theirs, self._prompt, timeout_s=LOAD_S)
                else:
                    graphed = row != "uncaptured"
                    self._bare.ask("prepare_plain", theirs, row, graphed, timeout_s=LOAD_S)
                turns = [(ours, self._loader), (theirs, self._bare)]
                for _ in range(max(1, round(seconds / _CALLING_S))):
                    for name, process in turns:
                        latencies = process.ask("one_by_one", name, _CALLING_S)
                        self._bench.write(Round("call", name, None, {name: latencies}))
                    turns.reverse()


def _workload(row: str) -> str:
    return "llama" if row == "first-token" else row
