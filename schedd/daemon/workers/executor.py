"""Takes one workload's launches to their end, whether the daemon or the worker starts them."""

import asyncio
import os
import signal
import textwrap
from collections.abc import Callable, Mapping, Sequence

from schedd.daemon.workers.chain import Chain
from schedd.daemon.workers.channel import WorkerChannel
from schedd.daemon.workers.commands import run_command
from schedd.daemon.workers.doorbells import Doorbell, Doorbells, Rung
from schedd.daemon.workers.results import Results
from schedd.protocol.doorbell import Page
from schedd.protocol.messages import Failure
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.executor import Executor, Launch, Permit
from schedd.scheduler.job import Job
from schedd.scheduler.workload import Workload
from schedd.tensors import Arrays
from schedd.worker import messages
from schedd.worker.arming import ArmingWords
from schedd.worker.messages import (
    Answer,
    Done,
    Failed,
    OpenDoorbell,
    Part,
    Prewake,
    Ready,
    Stage,
    Took,
)
from schedd.worker.slot import ControlWords, Slot, new_slot_file


class WorkerExecutor(Executor):
    _results: Results  # once it is attached

    def __init__(
        self,
        workload: Workload,
        driver: Driver,
        on_lost: Callable[[str | None], None],
        send_signal: Callable[[signal.Signals], None],
    ) -> None:
        self._channel = WorkerChannel(self._receive, on_lost)
        self.far_end = self._channel.far_end
        self.slot_descriptor = new_slot_file()
        self._words = ControlWords(self.slot_descriptor)
        self._workload = workload
        self._driver = driver
        self._on_lost = on_lost
        self._send_signal = send_signal
        self._slot: Slot | None = None
        self._by_signal = False
        self._launch: Launch | None = None
        self._is_sent = False  # that launch
        arming = ArmingWords(self.slot_descriptor)
        self._doorbells = Doorbells(workload, arming, self._rearm)
        self._chain = Chain(workload, arming, self._channel)
        self._permits: Mapping[object, Permit] = {}
        self._adopted: Rung | None = None  # the launch, if the worker has started it itself
        self._is_held_back = False  # a job that the worker took while it was being disarmed
        self._singly: list[Arrays | Failure] | None = None  # results so far, of a batch that failed
        self._awaited: asyncio.Future[Answer] | None = None

    async def ask(self, command: messages.Load | messages.Warm) -> Answer:
        self._awaited = asyncio.get_running_loop().create_future()
        self._channel.send(command)
        return await self._awaited

    def attach(self, ready: Ready, largest_batch: int) -> None:
        self._slot = Slot(self.slot_descriptor, ready.layout, lazily=True)
        self._results = Results(self._slot, ready, largest_batch)
        self._overlaps = ready.overlaps
        self._by_signal = ready.execution.pausing == "signal"

    def start(self, launch: Launch) -> None:
        self._launch, self._is_sent, self._permits, job = launch, False, {}, launch.batch[0]
        self._doorbells.withdraw()
        if self._is_held_back:
            self._hold_back(False)
        rung = self._rung_of(job)
        self._adopted = rung if rung and rung.adopt(job.state) else None
        self._proceed()

    def arm(self, permits: Mapping[object, Permit]) -> None:
        self._permits = permits
        if permits:
            self._rearm()
        else:
            self._doorbells.withdraw()
            take = self._doorbells.running
            self._hold_back(bool(take and take.permit.pausable and not take.doorbell.closed))

    def open_doorbell(
        self, page: Page, descriptors: Sequence[int], hang_up: Callable[[], None]
    ) -> Doorbell | None:
        if self._channel.takes_hints and (doorbell := self._doorbells.add(page, hang_up)):
            self._channel.hand_over(OpenDoorbell(doorbell.row), descriptors)
            return doorbell
        return None

    def set_paused(self, paused: bool) -> None:
        if paused and self._adopted:  # only the daemon can say for how long, so it will answer
            self._adopted.is_claimed()
        if self._by_signal:
            self._send_signal(signal.SIGSTOP if paused else signal.SIGCONT)
        else:
            self._words.set(ControlWords.GATE, not paused)

    def stop_stream(self) -> None:
        self._words.set(ControlWords.CANCEL, True)

    def chain(self, job: Job | None, until_ns: float) -> None:
        adopted = self._adopted
        in_worker = adopted.take is self._doorbells.running if adopted else self._is_sent
        if self._chain.make_way_for(job, until_ns) and job and in_worker:
            self._chain.offer(job, self._rung_of(job))

    def prefetch(self, job: Job) -> None:
        all_shared = job.request.shared_inputs and not job.request.inputs
        if self._overlaps and all_shared and not self._workload.busy_poll:
            places = dict(job.request.shared_inputs)
            self._channel.hint(Stage(job.number, job.request.variant, places))

    def prewake(self, spin_at_ns: float | None, until_ns: float) -> None:
        if self._workload.model.may_busy_poll and not self._doorbells.running:
            self._words.set(ControlWords.EXPECTING, True)
            spin_ns = None if spin_at_ns is None else int(spin_at_ns)
            self._channel.hint(Prewake(spin_ns, int(until_ns)))

    def cancel_prewake(self) -> None:
        self._words.set(ControlWords.EXPECTING, False)

    def stop_listening(self) -> None:
        self._channel.stop_listening()
        self._permits, self._launch, self._adopted = {}, None, None
        self._doorbells.close()

    def close(self) -> None:
        self._channel.close()
        os.close(self.slot_descriptor)

    def _rung_of(self, job: Job) -> Rung | None:
        rung = job.rung
        return rung if isinstance(rung, Rung) and rung.doorbell.owner is self._doorbells else None

    def _proceed(self) -> None:
        """With the launch, once nothing else uses the slot."""
        launch, take = self._launch, self._adopted.take if self._adopted else None
        if launch is None:
            self._rearm()
        elif self._is_sent or self._results.borrowers or self._doorbells.running:
            pass
        elif take and take.result is not None:
            self._end(take.steps_ns, take.result)
        else:
            self._is_sent, self._adopted = True, None
            self._run(launch, launch.batch, launch.variant)

    def _rearm(self) -> None:
        take = self._doorbells.running
        if self._permits or (take and take.doorbell.closed):
            self._hold_back(False)
        if self._permits and not self._results.borrowers:
            self._doorbells.offer(self._permits)

    def _hold_back(self, held: bool) -> None:
        if held != self._is_held_back:
            self._is_held_back = held
            self.set_paused(held)

    def _run(self, launch: Launch, jobs: Sequence[Job], variant: int) -> None:
        assert self._slot is not None
        for row, each in enumerate(jobs):
            self._slot.write(each.request.inputs, row)
        model, job = self._workload.model, jobs[0]
        if model.streams:
            self._words.set(ControlWords.CANCEL, False)
        rung = self._rung_of(job)
        self._channel.send(run_command(model, launch, jobs, variant, rung, pausable=job.pausable))

    def _receive(self) -> None:
        if not self._workload.critical and self._driver.is_quiet():
            return
        answer = self._channel.receive()
        if answer is None:
            self.stop_listening()
            self._on_lost(None)
        elif self._slot is None:
            if self._awaited and not self._awaited.done():
                self._awaited.set_result(answer)
        elif isinstance(answer, Part):
            self._driver.post(events.PartMade(self._workload, answer.payload))
        elif isinstance(answer, Failed) and answer.fatal:
            self._on_lost(f"lost its CUDA context ({textwrap.shorten(answer.detail, 160)})")
        elif isinstance(answer, Took):
            self._on_took(answer)
        else:
            assert isinstance(answer, Done | Failed)
            assert self._launch is not None
            self._finish(self._launch, answer)

    def _on_took(self, took: Took) -> None:
        take = self._doorbells.end_take()
        self._hold_back(False)
        if done := took.answer:
            take.result = (self._results.of if take.adopted else self._results.copy_of)(done)
            take.ended_ns, take.steps_ns = took.ended_ns, _steps_of(done)
        self._chain.settle(done)
        self._proceed()

    def _finish(self, launch: Launch, answer: Done | Failed) -> None:
        self._chain.settle(answer)
        if self._singly is not None:
            self._singly.append(self._results.copy_of(answer))
        elif len(launch.batch) == 1:
            self._end(_steps_of(answer), self._results.of(answer))
            return
        elif isinstance(answer, Done):
            self._end(_steps_of(answer), *self._results.of_batch(answer, len(launch.batch)))
            return
        else:  # one job's fault must not be the others'
            self._singly = []
        if len(self._singly) < len(launch.batch):
            self._run(launch, [launch.batch[len(self._singly)]], 0)
        else:
            self._end(_steps_of(answer), *self._singly)

    def _end(self, steps_ns: Mapping[str, int], *results: Arrays | Failure) -> None:
        self._singly = self._adopted = chained = None
        self._launch = self._chain.advance()
        if self._launch:
            self._is_sent = True
            chained = events.Chained(self._launch.batch[0], self._chain.began_ns)
        lent = [self._results.lend(result, self._on_return) for result in results]
        self._driver.post(events.Finished(self._workload, lent, steps_ns, chained))

    def _on_return(self) -> None:
        if self._workload.executor is self:
            self._proceed()


def _steps_of(answer: Done | Failed) -> Mapping[str, int]:
    return answer.steps_ns if isinstance(answer, Done) else {}
