"""The job that a worker may go on to by itself, from its offer until the worker has started it."""

import os
from typing import NamedTuple

from schedd.daemon.workers.channel import WorkerChannel
from schedd.daemon.workers.commands import run_command
from schedd.daemon.workers.doorbells import Rung
from schedd.protocol import segments
from schedd.scheduler.executor import Launch
from schedd.scheduler.job import Job
from schedd.scheduler.workload import Workload
from schedd.tensors import total_bytes
from schedd.transport.spool import Spool
from schedd.worker.arming import ArmingWords
from schedd.worker.messages import Done, Failed, Next


class _Offer(NamedTuple):
    launch: Launch
    spool: Spool | None  # has the inputs that would go in the slot, which is in use


class Chain:
    def __init__(self, workload: Workload, words: ArmingWords, channel: WorkerChannel) -> None:
        self._workload, self._channel = workload, channel
        self._token, self._until_ns = words.chain, words.chain_until_ns
        self._token.reset(offered=False)
        self._offered: _Offer | None = None
        self._underway: _Offer | None = None  # kept for its spool
        self.began_ns = 0  # of the job that the worker last went on to

    def make_way_for(self, job: Job | None, until_ns: float) -> bool:
        """Withdraws any other offer. False if one still stands, or the worker has taken it."""
        self._until_ns[0] = until_ns
        offered = self._offered
        if offered and offered.launch.batch[0] is not job and self._token.take():
            self._offered = None
        return self._offered is None

    def offer(self, job: Job, rung: Rung | None) -> None:
        """A job that cannot be offered starts in the ordinary way."""
        workload, model, variant = self._workload, self._workload.model, job.request.variant
        if not self._channel.takes_hints or (rung and rung.take):
            return
        launch, spool = Launch([job], variant, workload.busy_poll, None, None), None
        run = run_command(model, launch, [job], variant, rung, pausable=workload.pausable)
        if job.request.inputs:
            try:
                spool, places = segments.spooled(job.request.inputs)
                if model.signature.pictures:  # a JPEG is read with its room
                    os.ftruncate(spool.descriptor, len(spool) + total_bytes(model.signature.room))
            except OSError:
                return
            run.shared_inputs[0] |= places
        self._channel.hint(Next(run))
        self._offered = _Offer(launch, spool)
        self._token.offer()

    def settle(self, answer: Done | Failed | None) -> None:
        """The worker's answer for the job before says whether it went on."""
        self.began_ns = answer.chained_ns if isinstance(answer, Done) else 0
        if self._offered and not self.began_ns:
            self._token.take()
            self._offered = None

    def advance(self) -> Launch | None:
        """The job before has ended. Gives the one that the worker has gone on to, if any."""
        self._underway, self._offered = self._offered, None
        return self._underway.launch if self._underway else None
