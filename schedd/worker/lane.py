"""One workload inside a worker: loads it, times it, and runs its jobs one at a time."""

import gc
import importlib
import logging
import socket
import time
from collections.abc import Callable

from schedd.errors import ScheddError
from schedd.protocol import segments
from schedd.runtimes import runtime_for
from schedd.runtimes.base import Model, Source, Target
from schedd.tensors import sample
from schedd.worker import messages
from schedd.worker.messages import Done, Failed, GatesBroken, Load, Ready, Run, Warm
from schedd.worker.runner import GatesUnusable, Runner
from schedd.worker.slot import Slot

log = logging.getLogger(__name__)
_WARM_UP_RUNS = 2
_TIMED_RUNS = range(3, 31)
_TIMING_BUDGET_NS = 300_000_000


class Lane:
    _runner: Runner
    _model: Model

    def __init__(self, channel: int, slot: int, new_runner: Callable[[Load], Runner]) -> None:
        self._channel = socket.socket(fileno=channel)
        self._channel.setblocking(True)
        self._slot_descriptor = slot
        self._new_runner = new_runner
        self.slot: Slot | None = None
        self.busy = False

    def serve(self) -> None:
        """Until the daemon hangs up."""
        while packet := self._channel.recv(messages.MAX_BYTES):
            command = messages.decode_command(packet)
            answer: messages.Answer
            self.busy = isinstance(command, Run)
            try:
                answer = self._perform(command)
            except GatesUnusable as error:
                answer = GatesBroken(str(error))
            except Exception as error:
                if not isinstance(command, Run) and not isinstance(error, ScheddError | OSError):
                    log.exception("the model failed to load")
                answer = Failed(_describe(error), self.busy and not self._runner.recover())
            self.busy = False
            self._channel.send(messages.encode(answer))

    def _perform(self, command: messages.Command) -> messages.Answer:
        match command:
            case Run():
                assert self.slot is not None
                for name, place in command.shared_inputs.items():
                    segments.read_into(self.slot.inputs[name], place)
                self._runner.run()
            case Load():
                self._runner = self._new_runner(command)
                self._model = _load_model(command.source, self._runner.target)
            case Warm():
                return self._warm()
        return Done()

    def _warm(self) -> Ready:
        model = self._model
        slot = self.slot = Slot(self._slot_descriptor, model.inputs, model.outputs)
        for name, values in sample(model.inputs, 1).items():
            slot.inputs[name][...] = values
        execution = self._runner.prepare(model, slot)
        for _ in range(_WARM_UP_RUNS):
            self._runner.run()
        times: list[int] = []
        while len(times) < _TIMED_RUNS.start or (
            len(times) in _TIMED_RUNS and sum(times) < _TIMING_BUDGET_NS
        ):
            start = time.monotonic_ns()
            self._runner.run()
            times.append(time.monotonic_ns() - start)
        gc.freeze()  # a full collection over a framework's objects would stall a job for 50 ms
        return Ready(dict(model.inputs), dict(model.outputs), times, execution)


def _load_model(source: Source, target: Target) -> Model:
    runtime = runtime_for(source.model)
    assert runtime is not None  # the config was checked
    try:
        module = importlib.import_module(runtime.module)
    except ModuleNotFoundError as error:
        raise ScheddError(f"{error}: install schedd with its [{runtime.extra}] extra") from None
    model: Model = module.load(source, target)
    return model


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, ScheddError) else f"{type(error).__name__}: {error}"
    return text[:2000].encode(errors="replace").decode()
