"""Serves a model that has too many shapes to warm, by the runtime's own call at each job's."""

import contextlib
import functools
import logging
import statistics
import timeit

import numpy as np
from msgspec.structs import replace

from schedd.errors import ScheddError
from schedd.protocol import segments
from schedd.runtimes.base import Model, Unseedable
from schedd.signature import MOST_WARMED, Signature
from schedd.tensors import Array, Arrays, TensorSpec, describe, is_alike
from schedd.worker.measure import fingerprinted, footprint_of, profile_of
from schedd.worker.messages import Done, Load, Ready, Run
from schedd.worker.proof import TRIAL_SEED, why_unrepeatable
from schedd.worker.runner import BetweenOps, Prepared, Runner, quickest_ms
from schedd.worker.slot import Layout, Slot
from schedd.worker.state_store import check_state, next_state
from schedd.worker.variant import Variant

log = logging.getLogger(__name__)
_NOTE = f"it takes more than {MOST_WARMED} shapes, so none is captured"
_USUAL_MULTIPLE = 64  # many models take only multiples of a power of two


class Unwarmed:
    def __init__(
        self, model: Model, signature: Signature, load: Load, runner: Runner, descriptor: int
    ) -> None:
        if len(load.batches) > 1:
            raise ScheddError("its inputs have no fixed size, so remove batch")
        check_state(load.state, model.inputs, model.outputs)
        self._model, self._signature, self._runner = model, signature, runner
        self._samples, self._randomness = load.source.samples, model.randomness
        self._state = load.state
        states = {name: model.inputs[name] for name in load.state}
        self._zeros = {name: np.zeros(spec.shape, spec.stored) for name, spec in states.items()}
        self._states: dict[int, Arrays] = {}
        self._slot = Slot(descriptor, Layout.holding([signature.room], [model.outputs]))
        largest = Variant(model, runner, self._slot, runner.mirror(self._slot), load.state)
        sent = replace(signature, inputs=largest.inputs)

        results = self._check_seeds()
        self._samples.run(largest.warm, model.inputs, 1)  # it is traced on what this leaves bound
        footprint = footprint_of(model.footprint, self._slot.layout.size)
        times_ms = self._time_the_ends()
        slowest = max(times_ms, key=times_ms.__getitem__)
        new_size_ms = self._time_new_sizes()
        inputs = self._samples.get(signature.variant(slowest), 1)
        work = functools.partial(self._try, inputs)
        execution = runner.eagerly(work, yields=model.yields)
        execution = replace(execution, note="; ".join(filter(None, [_NOTE, execution.note])))
        for index in range(2 * load.max_states):  # so that their memory is counted
            model.inner.save(index)
        profile = profile_of(runner, Prepared(execution, 0), footprint, results, model.gpu_bytes)
        self.ready = Ready(
            sent,
            largest.outputs,
            self._slot.layout,
            execution,
            profile,
            slowest,
            run_ms=(min(times_ms.values()), times_ms[slowest]),
            new_size_ms=new_size_ms,
            inner_state=model.inner.names,
        )

    def trial_inputs(self, number: int) -> Arrays:
        inputs = self._samples.get(self._signature.variant(number), 1)
        return {name: array for name, array in inputs.items() if name not in self._state}

    def launch(self, run: Run) -> Done:
        inputs = self._slot.inputs(self.ready.signature.variant(run.variant))
        for name, place in run.shared_inputs[0].items():
            segments.read_into(inputs[name], place)
        state = self._zeros if run.read_state is None else self._states.get(run.read_state, {})
        self._model.inner.restore(run.read_state)
        with contextlib.ExitStack() as stack:
            if run.seed is not None:
                stack.enter_context(self._randomness.for_job(run.seed))
            if run.pausable:
                stack.enter_context(self._runner.preemptible())
            between_ops = self._runner.between_ops if run.pausable else None
            results = self._call({**inputs, **state}, between_ops)
        kept = self._take_state(results)
        if run.write_state is not None:
            self._model.inner.save(run.write_state)
            self._states[run.write_state] = kept
        return self._answer(results)

    def _call(self, inputs: Arrays, between_ops: BetweenOps) -> dict[str, Array]:
        results = self._model.call(inputs, between_ops)
        if results is None:
            raise ScheddError(f"its runtime takes at most {MOST_WARMED} shapes: narrow its sizes")
        return dict(results)

    def _take_state(self, results: dict[str, Array]) -> Arrays:
        state = {
            name: next_state(made, results[made], self._model.inputs[name]).copy()
            for name, made in self._state.items()
        }
        for made in self._state.values():
            results.pop(made, None)
        return state

    def _answer(self, results: Arrays) -> Done:
        room = self.ready.outputs
        specs = {name: TensorSpec.of(array) for name, array in results.items()}
        if any(name not in room or spec.nbytes > room[name].nbytes for name, spec in specs.items()):
            return Done(self._slot.spill(results), spilled=True)
        for name, array in self._slot.outputs(specs).items():
            array[...] = results[name]
        return Done(specs)

    def _try(self, inputs: Arrays, between_ops: BetweenOps = None) -> Arrays:
        """A new client's first job."""
        self._model.inner.restore(None)
        return self._call(inputs, between_ops or self._runner.between_ops)

    def _check_seeds(self) -> bytes:
        """Gives what the largest trial does, which a saved profile goes by."""

        def seeded(inputs: Arrays) -> Arrays:
            with self._model.randomness.seeded(TRIAL_SEED, trial=True):
                return self._try(inputs)

        first, again = (self._samples.run(seeded, self._signature.inputs, 1) for _ in range(2))
        for name in sorted(first.keys() - set(self._model.readings)):
            repeated = name in again and is_alike(again[name], first[name])
            if not (repeated or self._randomness.why_unseeded):
                self._randomness = Unseedable(why_unrepeatable(name))
        return fingerprinted(first, self._model.readings)

    def _time_the_ends(self) -> dict[int, float]:
        """By variant. A size that it does not take fails only the jobs that have it."""
        times_ms = {}
        for specs in self._signature.variants():
            number, inputs = self._signature.variant_of(specs), self._samples.get(specs, 1)
            assert number is not None
            try:
                times_ms[number] = quickest_ms(functools.partial(self._try, inputs))
            except Exception as error:
                if not (number and self._runner.recover()):
                    raise
                log.warning("jobs of %s may fail, as a trial did: %s", describe(specs), error)
        return times_ms

    def _time_new_sizes(self) -> float:
        """How much longer a run takes at a size that it has not met, as libraries plan for each."""
        sizes = self._signature.sizes
        widest = max(sizes, key=lambda label: len(sizes[label].choices))
        count, extra_ms = len(sizes[widest].choices), []
        # Far apart, or a strided layer would give those after it the shapes that they know.
        steps = (count * sevenths // 7 for sevenths in (1, 2, 3))
        for step in {step - step % _USUAL_MULTIPLE or step for step in steps} - {0}:
            specs = self._signature.variant(step * self._signature.strides()[widest])
            run = functools.partial(self._try, self._samples.get(specs, 1))
            try:
                first_s, *later_s = timeit.repeat(run, number=1, repeat=3)
                extra_ms.append(max(0.0, first_s - min(later_s)) * 1e3)
            except Exception:  # it need not take every size
                if not self._runner.recover():
                    raise
        return statistics.median_low(extra_ms or [0])
