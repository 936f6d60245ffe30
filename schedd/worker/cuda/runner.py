"""Runs one workload on a GPU, by the best mechanism that the model and the device allow."""

import contextlib
import functools
import logging
import mmap
import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from schedd.admission.profile import CONTEXT_BYTES
from schedd.devices.partitions.shares import SmRequest
from schedd.devices.readings import process_gpu_bytes
from schedd.errors import ScheddError
from schedd.hook.cupti import HookUnusable
from schedd.hook.driver import Driver
from schedd.hook.gates import Gate, HostWait
from schedd.hook.page import Row
from schedd.protocol.messages import BufferRef
from schedd.protocol.status import Execution, Pausing
from schedd.runtimes.base import Target
from schedd.system.cuda_driver import attribute, call, cu
from schedd.system.host import has_cores_to_spare, peak_resident_bytes
from schedd.tensors import Arrays
from schedd.worker.cuda.context import Context, open_context, pin
from schedd.worker.cuda.hooked import Hooked
from schedd.worker.cuda.replay import Replayer
from schedd.worker.cuda.selftest import prove_gates, prove_hooked_gates
from schedd.worker.cuda.spinner import Spinner
from schedd.worker.cuda.stopwatch import EventStopwatch
from schedd.worker.cuda.transfers import PinnedSegments, SideStream
from schedd.worker.messages import Load, WorkerSetup
from schedd.worker.runner import GatesUnusable, Paced, Prepared, Runner, quickest_ms
from schedd.worker.slot import ControlWords, Slot
from schedd.worker.variant import Variant

log = logging.getLogger(__name__)
_SM_LIMIT = {"inside": SmRequest(None, 5), "outside": SmRequest(None, 3)}
_ROOM_FOR_SIDE_STREAMS = 10  # workloads in a process; more would share hardware queues
_POLL_S = 400e-6  # to either side. A thread that sleeps until the end starts the next job late
_prove_once = functools.cache(prove_gates)
_prove_hook_once = functools.cache(prove_hooked_gates)
_pin_once = functools.cache(pin)


class CudaRunner(Runner):
    def __init__(
        self, setup: WorkerSetup, load: Load, words: ControlWords, context: Context | None = None
    ) -> None:
        self._setup, self._load, self._words = setup, load, words
        self._alone = len(setup.channels) == 1
        self.may_poll = self._alone and has_cores_to_spare()
        self._roomy = len(setup.channels) <= _ROOM_FOR_SIDE_STREAMS
        self._context = context or open_context(setup.green, load.partition)
        if not load.without_gates:
            _prove_once(self._context)
        new_stream = functools.partial(self._context.new_stream, urgent=not load.low_priority)
        self._stream = new_stream()
        self.target = Target(int(self._stream), 1, lambda: int(new_stream()))
        # Large GPUs have two halves of L2, and each keeps its own copy of what its SMs read.
        self.cache_bytes = attribute("L2_CACHE_SIZE") // 2

        page = _pin_once(words.address, mmap.PAGESIZE)
        self._spinner = (
            Spinner(self._context, page + ControlWords.EXPECTING) if self._roomy else None
        )
        self._segments = PinnedSegments()
        self._allocations: dict[int, int] = {}
        self._slots: list[Slot] = []
        self._scratch = self.allocate(4)

        untimed = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        sleeping = untimed | cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        self._finished = {
            spin: call(cu.cuEventCreate, untimed if spin else sleeping) for spin in (True, False)
        }

        # A call that waits for a parked stream may hold a lock that a neighbour's launch needs.
        gate = Gate(words.address, Row(), on_host=bool(load.without_gates) or not self._alone)
        self._wait_on_host = HostWait(Driver(), gate)
        self._hooked = Hooked(gate, all_threads=self._alone)
        self._keeps_hook = False
        self._replayer = Replayer(
            self._context,
            self._stream,
            None if load.without_gates else page + ControlWords.GATE,
            self._wait_on_host,
            lambda: None if self._unhooked_because else self._hooked,
        )

    def mirror(self, slot: Slot) -> int:
        self._context.enter()  # a framework may have made the primary context current
        pin(slot.address, slot.layout.size)
        self._slots.append(slot)
        return self.allocate(slot.layout.size)

    def allocate(self, nbytes: int) -> int:
        address = int(call(cu.cuMemAlloc, nbytes))
        self._allocations[address] = nbytes
        return address

    def upload(self, to: int, host: int, nbytes: int) -> None:
        call(cu.cuMemcpyHtoDAsync, to, host, nbytes, self._stream)

    def download(self, host: int, source: int, nbytes: int) -> None:
        call(cu.cuMemcpyDtoHAsync, host, source, nbytes, self._stream)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        call(cu.cuMemcpyDtoDAsync, to, source, nbytes, self._stream)

    def fill(self, to: int, byte: int, nbytes: int) -> None:
        call(cu.cuMemsetD8Async, to, byte, nbytes, self._stream)

    def reachable(self, place: BufferRef, nbytes: int) -> int | None:
        # Pinning may wait for the whole context, and so for a neighbour's shut gate.
        return self._segments.find(place, nbytes) if self._alone else None

    def stopwatch(self, marks: int) -> EventStopwatch:
        return EventStopwatch(marks, self._stream)

    def side_copier(self) -> SideStream | None:
        return SideStream(self._context, self._stream) if self._roomy else None

    def prepare(self, variant: Variant) -> Prepared:
        try:
            prepared = self._replayer.prepare(variant)
            unhooked = prepared.execution.pausing == "between_jobs"
            note = self._unhooked_because if unhooked else self._load.without_gates
            return prepared._replace(execution=replace(prepared.execution, note=note))
        except Exception as error:
            if not self.recover():
                raise
            why = str(error).partition("\n")[0][:300]

        def launch_pausably() -> Arrays | None:
            with self.preemptible():
                return variant.enqueue()

        variant.launch, variant.launch_pausably = variant.enqueue, launch_pausably
        with contextlib.suppress(Exception):  # a failed capture leaves its error to the next launch
            variant.warm()
        execution = self.eagerly(lambda _: variant.warm())
        note = "; ".join(filter(None, [f"cannot be captured: {why}", execution.note]))
        return Prepared(replace(execution, note=note), quickest_ms(variant.warm))

    def eagerly(self, work: Paced, *, yields: bool = True) -> Execution:
        name, sms = self._context.device_name, self._context.sms
        if note := self._unhooked_because:
            return Execution(name, "eager", "between_jobs", sms, note=note)
        self._keeps_hook = True

        def run() -> None:
            work(None)
            self.wait(spin=True)

        blocking_ms = round(max(self._hooked.blocking_ms(run), 0.001), 3)
        pausing: Pausing = "host" if self._hooked.gate.on_host else "gates"
        return Execution(name, "eager", pausing, sms, blocking_ms=blocking_ms)

    def preemptible(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._unhooked_because else self._hooked

    def when_loaded(self) -> None:
        if not self._keeps_hook:
            self._hooked.release()

    def stop_preempting(self) -> None:
        if self._alone:
            self._hooked.release()

    @functools.cached_property
    def _unhooked_because(self) -> str | None:
        gate = self._hooked.gate
        try:
            try:
                _prove_hook_once(self._context, gate.on_host)
            except GatesUnusable:
                gate.on_host = True
                _prove_hook_once(self._context, True)
        except (GatesUnusable, HookUnusable) as error:
            log.warning("uncaptured work cannot be preempted: %s", error)
            return f"the launch hook is off: {error}"
        return None

    def measure_memory(self, model_bytes: Callable[[], int]) -> tuple[int, int]:
        memory = model_bytes() + sum(self._allocations.values())
        process = process_gpu_bytes(os.getpid()) if self._alone else None
        context = max(0, process - memory) if process else CONTEXT_BYTES
        if attribute("INTEGRATED"):  # then the process's own RAM comes out of the same pool
            context += peak_resident_bytes()
        return memory, context

    def sm_limited(self) -> "CudaRunner | None":
        try:
            context = open_context(_SM_LIMIT, "inside")
        except ScheddError:  # too few SMs to split
            self._context.enter()
            return None
        self._hooked.release()
        for address in self._allocations:
            call(cu.cuMemFree, address)
        for slot in self._slots:
            call(cu.cuMemHostUnregister, slot.address)
        return CudaRunner(self._setup, self._load, self._words, context)

    def pace(self) -> None:
        self._wait_on_host(int(self._stream), 0)

    def prewarm_context(self) -> None:
        if self._spinner:
            self._spinner.start()
            # The job's own first and last calls are quicker for having just been made.
            self.upload(self._scratch, self._words.address, 4)
            call(cu.cuEventRecord, self._finished[True], self._stream)

    def is_busy(self) -> bool:
        (code,) = cu.cuStreamQuery(self._stream)
        return bool(code == cu.CUresult.CUDA_ERROR_NOT_READY)

    def poll_around(self, moment: float) -> None:
        if self.may_poll and (left_s := moment - time.monotonic()) > 0:
            time.sleep(max(0, left_s - _POLL_S))
            while time.monotonic() < moment + _POLL_S and self.is_busy():
                pass

    def wait(self, *, spin: bool = False) -> None:
        call(cu.cuEventRecord, self._finished[spin], self._stream)
        call(cu.cuEventSynchronize, self._finished[spin])

    def when_idle(self) -> None:
        self._segments.catch_up()

    def forget_removed(self) -> None:
        self._segments.forget_removed()

    def recover(self) -> bool:
        (code,) = cu.cuStreamSynchronize(self._stream)
        return bool(code == cu.CUresult.CUDA_SUCCESS)
