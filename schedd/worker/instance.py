"""One workload inside a worker: loads it, warms it, and then serves its jobs."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import cast

from msgspec.structs import replace

from schedd.protocol.messages import BadInput
from schedd.runtimes.base import Generative, Model
from schedd.system.locked_memory import lock_libraries
from schedd.worker import messages
from schedd.worker.channel import Channel, describe
from schedd.worker.files.model_files import ModelFiles
from schedd.worker.inference import Inference
from schedd.worker.jobs import JobLoop
from schedd.worker.loading import load_model
from schedd.worker.messages import (
    Done,
    Failed,
    GatesBroken,
    Load,
    Ready,
    Warm,
)
from schedd.worker.pipeline.model import load_pipeline
from schedd.worker.runner import GatesUnusable, Runner
from schedd.worker.shapes import signature_of
from schedd.worker.slot import ControlWords
from schedd.worker.streaming import Streaming
from schedd.worker.unwarmed import Unwarmed

_SM_LIMITED_FROM_MS = 0.5  # of blocking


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
        self._channel, self._slot_descriptor, self._new_runner = Channel(channel), slot, new_runner
        self.words = ControlWords(slot)
        self._jobs: JobLoop | None = None

    @property
    def busy(self) -> bool:
        return bool(self._jobs and self._jobs.busy)

    def serve(self) -> None:
        """Until the daemon hangs up."""
        answer = None
        while not isinstance(answer, Ready):
            command, _ = self._channel.receive()
            assert isinstance(command, Load | Warm)
            self._channel.send(answer := self._start(command))
        steps_ns = cast("Model", self._model).steps_ns if self._load.source.steps else None
        parts = self._service, self._runner, self._files, steps_ns
        self._jobs = JobLoop(self._channel, self._slot_descriptor, *parts)
        self._jobs.serve()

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
        except (Exception, SystemExit) as error:
            return Failed(describe(error))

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
        gc.freeze()  # a full collection over a framework's objects would stall a job for 50 ms
        if not self._load.low_priority:
            lock_libraries()
        return ready

    def _warm_here(self) -> Ready:
        parts = self._load, self._runner, self._slot_descriptor
        with self._loading():
            if isinstance(self._model, Generative):
                self._service = Streaming(self._model, *parts, self._channel.send)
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


def _load_model(load: Load, runner: Runner) -> Model | Generative:
    source = load.source
    model = load_pipeline(source, runner) if source.steps else load_model(source, runner.target)
    if not source.image:
        return model
    from schedd.worker.frames.model import with_frames  # only now, as it loads Pillow

    return with_frames(model, source, load.state, runner)
