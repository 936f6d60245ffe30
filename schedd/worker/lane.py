"""One workload inside a worker: loads it, warms it, and runs its jobs one at a time."""

import gc
import hashlib
import importlib
import logging
import socket
from collections.abc import Callable

from schedd.budgets.profile import Profile, Times
from schedd.budgets.traffic import off_chip_bytes
from schedd.errors import ScheddError
from schedd.protocol import segments
from schedd.runtimes import runtime_for
from schedd.runtimes.base import Footprint, Model, Source, Target
from schedd.tensors import sample
from schedd.worker import messages
from schedd.worker.messages import Done, Failed, GatesBroken, Load, Ready, Run, Warm
from schedd.worker.runner import GatesUnusable, Runner
from schedd.worker.slot import Slot

log = logging.getLogger(__name__)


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
                self._runner.run(pausable=command.pausable, spin=command.spin)
            case Load():
                self._runner = self._new_runner(command)
                self._model = _load_model(command.source, self._runner.target)
            case Warm():
                return self._warm()
        return Done()

    def _warm(self) -> Ready:
        model, runner = self._model, self._runner
        slot = self.slot = Slot(self._slot_descriptor, model.inputs, model.outputs)
        for name, values in sample(model.inputs, 1).items():
            slot.inputs[name][...] = values
        runner.bind(model, slot)
        runner.run()
        # Other weights give other outputs, and other code gives other accesses.
        fingerprint = hashlib.sha256(b"".join(array.tobytes() for array in slot.outputs.values()))
        footprint = _footprint(model, slot)
        sizes = [size for _, size in footprint.accesses]
        fingerprint.update(repr(sizes).encode())

        prepared = runner.prepare()
        runner.run(pausable=True)
        gc.freeze()  # a full collection over a framework's objects would stall a job for 50 ms
        profile = Profile(
            origin="measured",
            fingerprint=fingerprint.hexdigest(),
            back_to_back=Times(0, 0),
            blocking_ms=prepared.execution.blocking_ms,
            kernels=prepared.kernels,
            requested_bytes=sum(sizes),
            off_chip_bytes=off_chip_bytes(footprint.accesses, runner.cache_bytes),
            flops=footprint.flops,
            memory_bytes=prepared.memory_bytes,
            context_bytes=prepared.context_bytes,
        )
        return Ready(dict(model.inputs), dict(model.outputs), prepared.execution, profile)


def _footprint(model: Model, slot: Slot) -> Footprint:
    try:
        return model.footprint()
    except Exception as error:  # it has just run, so only the tracing is at fault
        log.warning("its bytes cannot be counted (%r): declare profile.traffic_mib", error)
        return Footprint([(0, slot.size)], None)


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
