"""Runs one workload on a GPU, by the best mechanism that the model and the device allow."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from schedd.errors import ScheddError
from schedd.protocol.status import Execution, Pausing
from schedd.runtimes.base import Model, Target
from schedd.tensors import sample
from schedd.worker.cuda.context import open_context, pin
from schedd.worker.cuda.driver import call, cu
from schedd.worker.cuda.graph import Graph
from schedd.worker.cuda.selftest import prove_gates
from schedd.worker.cuda.spacing import pause_points
from schedd.worker.messages import Load, Setup
from schedd.worker.slot import Slot

GATE_SPACING_MS = 0.12
HOST_SPACING_MS = 0.08  # closer, since two pieces are in flight when the gate shuts
_COPY_BYTES = 1 << 20  # a large copy gets pause points too
_WARM_UP_RUNS = 3


class CudaRunner:
    def __init__(self, setup: Setup, load: Load) -> None:
        self._load = load
        self._context = open_context(setup.green, load.partition)
        if load.pausable and not load.without_gates:
            prove_gates(self._context)
        self._stream = self._context.new_stream(load.urgency if load.critical else None)
        self.target = Target(int(self._stream), threads=1)

        flags = cu.CUevent_flags
        self._in_flight = itertools.cycle(
            itertools.permutations(
                [call(cu.cuEventCreate, flags.CU_EVENT_DISABLE_TIMING) for _ in range(2)]
            )
        )
        # Spinning answers sooner. Only the most urgent work is worth a core.
        sleep = flags.CU_EVENT_BLOCKING_SYNC if load.pausable or not load.critical else 0
        self._finished = call(cu.cuEventCreate, flags.CU_EVENT_DISABLE_TIMING | sleep)
        self._launch: Callable[[], None] = self._enqueue

    def prepare(self, model: Model, slot: Slot) -> Execution:
        self._context.enter()  # a framework may have made the primary context current
        self._model, self._slot = model, slot
        gate_address = pin(slot.address, slot.size)
        self._device_copy = int(call(cu.cuMemAlloc, slot.size))
        model.bind(*slot.addresses(self._device_copy))
        for _ in range(_WARM_UP_RUNS):  # lazy loading and tuning cannot happen in a capture
            self.run()
        describe = functools.partial(
            Execution, device=self._context.device_name, sms=self._context.sms
        )
        try:
            graph = self._capture()
        except Exception as error:
            if not self.recover():
                raise
            note = f"cannot be captured: {str(error).partition(chr(10))[0][:300]}"
            return describe(launch="eager", pausing=self._run_eagerly(), note=note)
        if not self._load.pausable:
            return describe(launch="graph", pausing="none")

        note_on_gates = self._load.without_gates
        spacing_ms = HOST_SPACING_MS if note_on_gates else GATE_SPACING_MS
        chosen, longest_ms = pause_points(graph.stretches_ms(), spacing_ms)
        points = [graph.breaks[index] for index in chosen]
        if note_on_gates:
            self._launch = functools.partial(self._launch_pieces, graph.pieces(points))
        else:
            self._replay(graph.gated(points, gate_address))
        return describe(
            launch="graph",
            pausing="host" if note_on_gates else "gates",
            pause_points=len(points),
            longest_stretch_ms=round(longest_ms, 3),
            note=note_on_gates,
        )

    def run(self) -> None:
        self._launch()
        call(cu.cuEventRecord, self._finished, self._stream)
        call(cu.cuEventSynchronize, self._finished)

    def recover(self) -> bool:
        (code,) = cu.cuStreamSynchronize(self._stream)
        return bool(code == cu.CUresult.CUDA_SUCCESS)

    def _enqueue(self, between_ops: Callable[[], None] | None = None) -> None:
        host, device = self._slot.address, self._device_copy
        self._copy(cu.cuMemcpyHtoDAsync, device, host, self._slot.input_bytes)
        self._model.enqueue(between_ops)
        self._copy(cu.cuMemcpyDtoHAsync, host, device, self._slot.output_bytes)

    def _copy(self, function: Any, to: int, source: int, span: range) -> None:
        step = _COPY_BYTES if self._load.pausable else max(len(span), 1)
        for offset in span[::step]:
            size = min(step, span.stop - offset)
            call(function, to + offset, source + offset, size, self._stream)

    def _capture(self) -> Graph:
        """A capture freezes whatever the model does on the host, so it is checked on new inputs."""
        with self._model.capturing():
            graph = Graph(self._context, self._stream, self._enqueue)
        for name, values in sample(self._model.inputs, 2).items():
            self._slot.inputs[name][...] = values
        self.run()
        expected = {name: array.astype(float) for name, array in self._slot.outputs.items()}
        # Wipes the eager results, or a graph that computes nothing would pass.
        span = self._slot.output_bytes
        call(cu.cuMemsetD8Async, self._device_copy + span.start, 0xFF, len(span), self._stream)
        self._replay(graph.whole())
        self.run()
        for name, values in expected.items():
            scale = np.abs(values[np.isfinite(values)]).max(initial=0)
            if not np.allclose(self._slot.outputs[name], values, 0, scale * 2e-3, equal_nan=True):
                raise ScheddError(f"a replay gave another {name!r} than the model did")
        return graph

    def _replay(self, executable: Any) -> None:
        self._launch = functools.partial(call, cu.cuGraphLaunch, executable, self._stream)

    def _run_eagerly(self) -> Pausing:
        paced = self._load.pausable and self._model.yields
        self._launch = functools.partial(self._enqueue, self._pace if paced else None)
        return "host" if paced else "between_jobs" if self._load.pausable else "none"

    def _launch_pieces(self, pieces: list[Any]) -> None:
        for piece in pieces:
            self._pace()
            call(cu.cuGraphLaunch, piece, self._stream)

    def _pace(self) -> None:
        """Host-side pausing: at most two steps are in flight, and none is added at a shut gate."""
        latest, previous = next(self._in_flight)
        call(cu.cuEventRecord, latest, self._stream)
        call(cu.cuEventSynchronize, previous)
        self._slot.wait_at_gate()
