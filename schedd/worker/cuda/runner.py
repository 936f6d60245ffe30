"""Runs one workload on a GPU, by the best mechanism that the model and the device allow."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from schedd.budgets.profile import CONTEXT_BYTES
from schedd.budgets.residency import Kernel
from schedd.devices.readings import process_gpu_bytes
from schedd.errors import ScheddError
from schedd.host import peak_resident_bytes
from schedd.protocol.status import Execution
from schedd.runtimes.base import Model, Target
from schedd.tensors import sample
from schedd.worker.cuda.context import open_context, pin
from schedd.worker.cuda.driver import attribute, call, cu
from schedd.worker.cuda.graph import Graph
from schedd.worker.cuda.selftest import prove_gates
from schedd.worker.cuda.spacing import pause_points
from schedd.worker.messages import Load, Setup
from schedd.worker.runner import Prepared, longest_step_ms
from schedd.worker.slot import Slot

GATE_SPACING_MS = 0.12
HOST_SPACING_MS = 0.08  # closer, since two pieces are in flight when the gate shuts
_COPY_BYTES = 1 << 20  # a large copy gets pause points too
_WARM_UP_RUNS = 3
_REPLAY_TOLERANCE = 1e-2  # libraries may pick other half-precision kernels in a capture
_prove_once = functools.cache(prove_gates)


class CudaRunner:
    def __init__(self, setup: Setup, load: Load) -> None:
        self._without_gates = load.without_gates
        self._alone = len(setup.channels) == 1
        self._context = open_context(setup.green, load.partition)
        if not load.without_gates:
            _prove_once(self._context)
        self._stream = self._context.new_stream(urgent=not load.gives_way)
        self.target = Target(int(self._stream), threads=1)
        # Large GPUs have two halves of L2, and each keeps its own copy of what its SMs read.
        self.cache_bytes = attribute("L2_CACHE_SIZE") // 2

        untimed = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        sleeping = untimed | cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        pair = [call(cu.cuEventCreate, untimed) for _ in range(2)]
        self._in_flight = itertools.cycle([pair, pair[::-1]])
        self._finished = {True: pair[0], False: call(cu.cuEventCreate, sleeping)}
        self._launch: Callable[[], None] = self._enqueue
        self._launch_pausably: Callable[[], None] = functools.partial(self._enqueue, self._pace)

    def bind(self, model: Model, slot: Slot) -> None:
        self._context.enter()  # a framework may have made the primary context current
        self._model, self._slot = model, slot
        self._gate_address = pin(slot.address, slot.size)
        self._device_copy = int(call(cu.cuMemAlloc, slot.size))
        model.bind(*slot.addresses(self._device_copy))

    def prepare(self) -> Prepared:
        for _ in range(_WARM_UP_RUNS):  # lazy loading and tuning cannot happen in a capture
            self.run()
        try:
            graph = self._capture()
        except Exception as error:
            if not self.recover():
                raise
            return self._prepared(self._use_eager(str(error).partition("\n")[0][:300]))
        stretches_ms = graph.stretches_ms()
        return self._prepared(self._use_graph(graph, stretches_ms), graph.kernels(stretches_ms))

    def run(self, *, pausable: bool = False, spin: bool = True) -> None:
        (self._launch_pausably if pausable else self._launch)()
        call(cu.cuEventRecord, self._finished[spin], self._stream)
        call(cu.cuEventSynchronize, self._finished[spin])

    def recover(self) -> bool:
        (code,) = cu.cuStreamSynchronize(self._stream)
        return bool(code == cu.CUresult.CUDA_SUCCESS)

    def _enqueue(self, between_ops: Callable[[], None] | None = None) -> None:
        host, device = self._slot.address, self._device_copy
        self._copy(cu.cuMemcpyHtoDAsync, device, host, self._slot.input_bytes)
        self._model.enqueue(between_ops)
        self._copy(cu.cuMemcpyDtoHAsync, host, device, self._slot.output_bytes)

    def _copy(self, function: Any, to: int, source: int, span: range) -> None:
        for offset in span[::_COPY_BYTES]:
            size = min(_COPY_BYTES, span.stop - offset)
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
        self._launch = self._replay(graph.whole())
        self.run()
        for name, values in expected.items():
            margin = _REPLAY_TOLERANCE * np.abs(values[np.isfinite(values)]).max(initial=0)
            if not np.allclose(self._slot.outputs[name], values, 0, margin, equal_nan=True):
                raise ScheddError(f"a replay gave another {name!r} than the model did")
        return graph

    def _use_graph(self, graph: Graph, stretches_ms: list[float]) -> Execution:
        on_host = self._without_gates is not None
        chosen, longest_ms = pause_points(
            stretches_ms, HOST_SPACING_MS if on_host else GATE_SPACING_MS
        )
        points = [graph.breaks[index] for index in chosen]
        if on_host:
            self._launch_pausably = functools.partial(self._launch_pieces, graph.pieces(points))
        else:
            self._launch_pausably = self._replay(graph.gated(points, self._gate_address))
        return Execution(
            self._context.device_name,
            "graph",
            "host" if on_host else "gates",
            sms=self._context.sms,
            pause_points=len(points),
            blocking_ms=round(max(longest_ms, 0.001) * (2 if on_host else 1), 3),
            note=self._without_gates,
        )

    def _use_eager(self, why: str) -> Execution:
        def paced(mark: Callable[[], None]) -> None:
            def step() -> None:
                self._pace()
                mark()

            self._enqueue(step)
            call(cu.cuStreamSynchronize, self._stream)

        self._launch = self._enqueue
        yields = self._model.yields
        return Execution(
            self._context.device_name,
            "eager",
            "host" if yields else "between_jobs",
            sms=self._context.sms,
            blocking_ms=round(2 * longest_step_ms(paced), 3) if yields else None,
            note=f"cannot be captured: {why}",
        )

    def _prepared(self, how: Execution, kernels: tuple[tuple[Kernel, float], ...] = ()) -> Prepared:
        memory = self._model.gpu_bytes() + self._slot.size
        process = process_gpu_bytes(os.getpid()) if self._alone else None
        context = max(0, process - memory) if process else CONTEXT_BYTES
        if attribute("INTEGRATED"):  # then the process's own RAM comes out of the same pool
            context += peak_resident_bytes()
        return Prepared(how, memory, context, kernels)

    def _replay(self, executable: Any) -> Callable[[], None]:
        return functools.partial(call, cu.cuGraphLaunch, executable, self._stream)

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
