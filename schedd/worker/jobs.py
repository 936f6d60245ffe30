"""Runs a warm workload's jobs one at a time: sent by the daemon, rung by a client, or chained."""

import math
import select
import time
from collections.abc import Callable

from msgspec.structs import replace

from schedd.protocol import segments
from schedd.protocol.messages import BadInput, BufferRef
from schedd.transport.spool import Spool
from schedd.worker import messages
from schedd.worker.arming import ArmingWords
from schedd.worker.channel import Channel, describe
from schedd.worker.doorbells import Doorbells, Taken
from schedd.worker.files.model_files import ModelFiles
from schedd.worker.inference import Inference
from schedd.worker.messages import (
    Done,
    Failed,
    Next,
    OpenDoorbell,
    Prewake,
    Run,
    Stage,
    Took,
)
from schedd.worker.runner import Runner
from schedd.worker.slot import ControlWords
from schedd.worker.streaming import Streaming
from schedd.worker.unwarmed import Unwarmed

_SWEEP_S = 5
_STAGE_POLL_S = 200e-6
_LINGER_S = 0.002


class JobLoop:
    def __init__(
        self,
        channel: Channel,
        slot: int,
        service: Inference | Unwarmed | Streaming,
        runner: Runner,
        files: ModelFiles,
        steps_ns: Callable[[], dict[str, int]] | None,
    ) -> None:
        self._channel, self._service, self._runner = channel, service, runner
        self._files, self._steps_ns = files, steps_ns
        self._words, self._arming = ControlWords(slot), ArmingWords(slot)
        self._poll = select.poll()
        self._poll.register(channel.socket, select.POLLIN)
        self._doorbells = Doorbells(self._arming, self._poll)
        self.busy = False
        self._next: Run | None = None
        self._quickest_s: dict[tuple[int, bool], float] = {}  # by variant, and whether gated
        self._trial: tuple[Spool, dict[str, BufferRef]] | None = None  # until a real job comes
        self._sweep_at = self._awake_until = 0.0
        # Such work is bound by the host, and a core that has slept can run a third slower.
        is_eager = service.ready.execution.launch == "eager" or isinstance(service, Streaming)
        self._lingers_s = _LINGER_S if is_eager and runner.may_poll else 0

    def serve(self) -> None:
        is_there = False  # the next command
        while True:
            while not is_there:
                self._sweep_segments()
                is_there = self._has_command(
                    0 if time.monotonic() < self._awake_until else _SWEEP_S
                )
            command, is_there = self._receive(), False
            if isinstance(command, Run):
                self._run(command)
            elif isinstance(command, Prewake):
                is_there = self._prewake(command)

    def _receive(self) -> messages.Command:
        command, descriptors = self._channel.receive()
        if isinstance(command, Next):
            self._next = command.run
        elif isinstance(command, OpenDoorbell) and descriptors:
            assert isinstance(self._service, Inference)
            self._doorbells.open(command.row, descriptors, self._service)
        return command

    def _has_command(self, within_s: float) -> bool:
        """Meanwhile it runs a job that a client has rung for."""
        ready = self._poll.poll(within_s * 1e3)
        if not self._doorbells.rows:
            return bool(ready)
        if taken := self._doorbells.take():
            if taken.run:
                self._run(taken.run, taken)
            else:
                self._channel.send(Took(None, 0))
            return False
        return bool(ready) and self._doorbells.drain([each for each, _ in ready])

    def _run(self, run: Run | None, taken: Taken | None = None) -> None:
        """With all the jobs that are chained to it."""
        likely_end = 0.0
        while run:
            self.busy, began, this = True, time.monotonic(), run
            answer: Done | Failed
            try:
                answer, ended_ns = self._perform(run, taken, likely_end)
                answer, run = (
                    self._go_on(answer) if self._arming.chain.is_offered else (answer, None)
                )
            except (Exception, SystemExit) as error:
                self._words.set(ControlWords.EXPECTING, False)
                fatal, ended_ns, run = not self._runner.recover(), 0, None
                answer = Failed(describe(error), fatal, isinstance(error, BadInput))
                taken = None if fatal else taken
            self.busy = False
            self._channel.send(Took(answer, ended_ns) if taken else answer)
            self._runner.when_idle()
            self._sweep_segments()
            quickest, kind = self._quickest_s, (this.variant, this.pausable)
            if ended_ns:
                quickest[kind] = min(ended_ns / 1e9 - began, quickest.get(kind, math.inf))
            if run:
                likely_end = time.monotonic() + quickest.get((run.variant, run.pausable), 0)
                taken = None
            # A control loop's next step may be due before the daemon has said to expect it.
            lingers_s = _LINGER_S if this.spin else self._lingers_s
            self._awake_until = time.monotonic() + lingers_s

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
        self._words.set(ControlWords.EXPECTING, False)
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
        if self._steps_ns:
            done = replace(done, steps_ns=self._steps_ns())
        return done, ended_ns

    def _go_on(self, done: Done) -> tuple[Done, Run | None]:
        """To a chained job. At a shut gate, its launch would take the GPU from a critical one."""
        arming = self._arming
        goes_on = (
            not done.spilled
            and self._words.is_set(ControlWords.GATE)
            and time.monotonic_ns() < arming.chain_until_ns[0]
            and arming.chain.take()
        )
        if not goes_on:
            return done, None
        assert isinstance(self._service, Inference)
        while self._channel.is_readable(0):
            self._receive()
        return self._service.set_aside(done), self._next

    def _with_trial_inputs(self, run: Run) -> Run:
        """In shared memory, since reading from there is part of a job's time."""
        if isinstance(self._service, Streaming):
            return run
        if self._trial is None:
            self._trial = segments.spooled(self._service.trial_inputs(run.variant))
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
            if self._channel.is_readable(_STAGE_POLL_S) and isinstance(
                command := self._receive(), Stage
            ):
                self._service.stage(command)
                return

    def _prewake(self, command: Prewake) -> bool:
        """True if it ends because a command has come."""
        spin_at_ns = command.spin_at_ns
        self._doorbells.say_polling(True)
        while not (is_there := self._has_command(0)) and self._words.is_set(ControlWords.EXPECTING):
            now_ns = time.monotonic_ns()
            if now_ns > command.until_ns:
                break
            if spin_at_ns is not None and now_ns >= spin_at_ns:
                self._runner.prewarm_context()
                spin_at_ns = None
        self._doorbells.say_polling(False)
        return is_there
