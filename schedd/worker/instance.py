"""One workload inside a worker: loads it, warms it, and runs its jobs one at a time."""

import contextlib
import gc
import logging
import math
import select
import socket
import time
from collections.abc import Callable, Iterator
from typing import cast

from msgspec.structs import replace

from schedd.errors import ScheddError
from schedd.protocol import segments
from schedd.protocol.messages import BadInput, BufferRef
from schedd.runtimes.base import Generative, Model
from schedd.system.locked_memory import lock_libraries
from schedd.transport.spool import Spool
from schedd.worker import messages
from schedd.worker.arming import ArmingWords
from schedd.worker.doorbells import Doorbells, Taken
from schedd.worker.files.model_files import FileChanged, ModelFiles
from schedd.worker.inference import Inference
from schedd.worker.loading import load_model
from schedd.worker.messages import (
    Done,
    Failed,
    GatesBroken,
    Load,
    Next,
    OpenDoorbell,
    Prewake,
    Ready,
    Run,
    Stage,
    Took,
    Warm,
)
from schedd.worker.pipeline.model import load_pipeline
from schedd.worker.runner import GatesUnusable, Runner
from schedd.worker.shapes import signature_of
from schedd.worker.slot import ControlWords
from schedd.worker.streaming import Streaming
from schedd.worker.unwarmed import Unwarmed

log = logging.getLogger(__name__)
_SM_LIMITED_FROM_MS = 0.5  # of blocking
_SWEEP_S = 5
_ANCILLARY_BYTES = socket.CMSG_SPACE(8)  # for two descriptors
_STAGE_POLL_S = 200e-6


class ModelInstance:
    _load: Load
    _preemptible: bool
    _files: ModelFiles
    _runner: Runner
    _model: Model | Generative
    _service: Inference | Unwarmed | Streaming

    def __init__(
        self, channel: int, slot: int, new_runner: Callable[[Load, ControlWords], Runner]
    ) -> None:
        self._channel = socket.socket(fileno=channel)
        self._channel.setblocking(True)
        self._sweep_at = math.inf
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        arming = ArmingWords(slot)
        self._doorbells, self._chain = Doorbells(arming, self._poll), arming.chain
        self._next: Run | None = None
        self._quickest_s: dict[tuple[int, bool], float] = {}  # by variant, and whether gated
        self._packet = memoryview(bytearray(messages.MAX_BYTES))
        self._slot_descriptor = slot
        self._new_runner = new_runner
        self.words = ControlWords(slot)
        self.busy = False
        self._trial: tuple[Spool, dict[str, BufferRef]] | None = None  # until a real job comes

    def serve(self) -> None:
        """Until the daemon hangs up."""
        while True:
            while not self._has_command(_SWEEP_S):
                self._sweep_segments()
            match command := self._receive():
                case Run():
                    self._run(command)
                case Prewake():
                    self._doorbells.say_polling(True)
                    self._prewake(command)
                    self._doorbells.say_polling(False)
                case Load() | Warm():
                    self._send(self._start(command))

    def _has_command(self, within_s: float) -> bool:
        """Meanwhile it runs a job that a client has rung for."""
        ready = self._poll.poll(within_s * 1e3)
        if taken := self._doorbells.take():
            if taken.run:
                self._run(taken.run, taken)
            else:
                self._send(Took(None, 0))
            return False
        return bool(ready) and self._doorbells.drain([each for each, _ in ready])

    def _run(self, run: Run | None, taken: Taken | None = None) -> None:
        """With all the jobs that are chained to it."""
        is_chained = False
        while run:
            self.busy, began = True, time.monotonic()
            quickest_s = self._quickest_s.get(kind := (run.variant, run.pausable), 0)
            try:
                done, ended_ns = self._perform(run, taken, began + quickest_s * is_chained)
                took_s = ended_ns / 1e9 - began
                self._quickest_s[kind] = min(took_s, quickest_s or took_s)
                answer: Done | Failed
                answer, run = self._go_on(done)
            except Exception as error:
                self.words.set(ControlWords.EXPECTING, False)
                fatal, ended_ns, run = not self._runner.recover(), 0, None
                answer = Failed(_describe(error), fatal, isinstance(error, BadInput))
                taken = None if fatal else taken
            self.busy = False
            self._send(Took(answer, ended_ns) if taken else answer)
            is_chained, taken = True, None
            self._runner.when_idle()
            self._sweep_segments()

    def _perform(self, run: Run, taken: Taken | None, likely_end: float) -> tuple[Done, int]:
        """With the time at which it ended."""
        service, deliver = self._service, None
        if run.trial:
            run = self._with_trial_inputs(run)
        else:
            self._trial = None
        if run.key and isinstance(service, Inference):
            self._doorbells.learn(run, service)
        done = service.launch(run)
        self.words.set(ControlWords.EXPECTING, False)
        if taken and isinstance(service, Inference) and (results := service.results(done)):
            deliver = taken.delivery(results)
        if not run.spin:
            if service.ready.overlaps:
                self._stage_the_next()
            self._runner.poll_around(likely_end)
        self._runner.wait(spin=run.spin)
        self._files.check()
        ended_ns = time.monotonic_ns()
        if deliver:
            deliver(ended_ns)
        if self._load.source.steps:
            done = replace(done, steps_ns=cast("Model", self._model).steps_ns())
        return done, ended_ns

    def _go_on(self, done: Done) -> tuple[Done, Run | None]:
        """To a chained job. At a shut gate, its launch would take the GPU from a critical one."""
        may_chain = self.words.is_set(ControlWords.GATE) and not done.spilled
        if not (may_chain and self._chain.is_offered and self._chain.take()):
            return done, None
        assert isinstance(self._service, Inference)
        while self._has_mail(0):
            self._receive()
        return self._service.set_aside(done), self._next

    def _with_trial_inputs(self, run: Run) -> Run:
        """In shared memory, since reading from there is part of a job's time."""
        if isinstance(self._service, Streaming):
            return run
        if self._trial is None:
            spool, inputs = Spool(), self._service.trial_inputs(run.variant)
            offsets, _ = segments.write_packed(spool.descriptor, inputs)
            self._trial = spool, {name: BufferRef(spool.path, at) for name, at in offsets.items()}
        return replace(run, shared_inputs=[self._trial[1]])

    def _sweep_segments(self) -> None:
        """A segment that its client has removed takes memory for as long as it is held here."""
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_S
            segments.forget_removed()
            self._runner.forget_removed()

    def _stage_the_next(self) -> None:
        assert isinstance(self._service, Inference)
        while self._runner.is_busy():
            if self._has_mail(_STAGE_POLL_S) and isinstance(command := self._receive(), Stage):
                self._service.stage(command)
                return

    def _has_mail(self, within_s: float) -> bool:
        return bool(select.select([self._channel], [], [], within_s)[0])

    def _prewake(self, command: Prewake) -> None:
        spin_at_ns = command.spin_at_ns
        while not self._has_command(0) and self.words.is_set(ControlWords.EXPECTING):
            now_ns = time.monotonic_ns()
            if now_ns > command.until_ns:
                return
            if spin_at_ns is not None and now_ns >= spin_at_ns:
                self._runner.prewarm_context()
                spin_at_ns = None

    def _start(self, command: Load | Warm) -> messages.Answer:
        self._preemptible = command.preemptible
        try:
            if isinstance(command, Warm):
                with self._files.starting(loading=False):
                    return self._warm()
            self._load, self._runner = command, self._new_runner(command, self.words)
            self._files = ModelFiles(command.source, command.manifest)
            with self._files.starting(loading=True), self._loading():
                self._model = _load_model(command, self._runner)
            return Done()
        except GatesUnusable as error:
            return GatesBroken(str(error))
        except BadInput as error:
            return Failed(f"example: {error}")
        except Exception as error:
            if not isinstance(error, ScheddError | OSError):
                log.exception("the model failed to load")
            return Failed(_describe(error))

    def _warm(self) -> Ready:
        gc.set_threshold(700)  # Python's own
        ready = self._warm_here()
        blocking_ms = ready.execution.blocking_ms
        long_kernels = self._load.may_limit_sms and (blocking_ms or 0) > _SM_LIMITED_FROM_MS
        if long_kernels and (sm_limited := self._runner.sm_limited()):
            del self._service, self._model
            gc.collect()
            self._runner = sm_limited
            with self._loading():
                self._model = _load_model(self._load, sm_limited)
            ready = self._warm_here()
            note = f"fenced to {ready.execution.sms} SMs, as its kernels ran {blocking_ms:g} ms"
            ready = replace(ready, execution=replace(ready.execution, sms=None, note=note))
        self._sweep_at = 0
        gc.freeze()  # a full collection over a framework's objects would stall a job for 50 ms
        if not self._load.low_priority:
            lock_libraries()
        return ready

    def _warm_here(self) -> Ready:
        parts = self._load, self._runner, self._slot_descriptor
        with self._loading():
            if isinstance(self._model, Generative):
                self._service = Streaming(self._model, *parts, self._send)
            else:
                signature = signature_of(self._model, self._load.source)
                serving = Inference if signature.is_warmed else Unwarmed
                self._service = serving(self._model, signature, *parts)
        return self._service.ready

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        with self._runner.preemptible() if self._preemptible else contextlib.nullcontext():
            yield
        self._runner.when_loaded()

    def _receive(self) -> messages.Command:
        size, ancillary, *_ = self._channel.recvmsg_into(
            [self._packet], _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC
        )
        if not size:
            raise ConnectionResetError
        command = messages.decode_command(self._packet[:size])
        if isinstance(command, Next):
            self._next = command.run
        elif isinstance(command, OpenDoorbell) and ancillary:
            assert isinstance(self._service, Inference)
            descriptors = memoryview(ancillary[0][-1]).cast("i")
            self._doorbells.open(command.row, descriptors, self._service)
        return command

    def _send(self, answer: messages.Answer) -> None:
        self._channel.send(messages.encode(answer))


def _load_model(load: Load, runner: Runner) -> Model | Generative:
    source = load.source
    model = load_pipeline(source, runner) if source.steps else load_model(source, runner.target)
    if not source.image:
        return model
    from schedd.worker.frames.model import with_frames  # only now, as it loads Pillow

    return with_frames(model, source, load.state, runner)


def _describe(error: Exception) -> str:
    known = isinstance(error, ScheddError | BadInput | FileChanged)
    text = str(error) if known else f"{type(error).__name__}: {error}"
    return text[:2000].encode(errors="replace").decode()
