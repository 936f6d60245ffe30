"""Serves a model that answers each job once."""

import time

from msgspec.structs import replace

from schedd.admission.traffic import off_chip_bytes
from schedd.errors import ScheddError
from schedd.runtimes.base import Model, Unseedable
from schedd.signature import Signature
from schedd.tensors import Arrays
from schedd.worker.measure import fingerprinted, footprint_of, profile_of, with_intake
from schedd.worker.messages import Done, Load, Ready, Run, Stage
from schedd.worker.proof import TRIAL_SEED, prove, why_unrepeatable
from schedd.worker.runner import Runner
from schedd.worker.shapes import check_rows_are_apart, every_shape
from schedd.worker.slot import Layout, Slot
from schedd.worker.stager import InputStager
from schedd.worker.state_store import StateStore, check_state
from schedd.worker.variant import Variant

_AS_READY = Done()
_LEAST_MS = 1e-3


class Inference:
    def __init__(
        self, model: Model, signature: Signature, load: Load, runner: Runner, descriptor: int
    ) -> None:
        """Warms every shape, so that nothing is tuned or captured while a job waits."""
        self._runner, self._batched = runner, len(load.batches) > 1
        inner = self._inner = model.inner
        if inner.names and self._batched:
            raise ScheddError(f"it keeps a state in {', '.join(inner.names)}: remove batch")
        models = every_shape(model, signature, load)
        for each in models:
            check_state(load.state, each.inputs, each.outputs)
        layout = Layout.holding(
            (each.inputs for each in models),
            (each.outputs for each in models),
            chains=not (self._batched or load.state or inner.names),
        )
        self._slot = Slot(descriptor, layout)
        base, samples = runner.mirror(self._slot), load.source.samples
        variants = self._variants = [
            Variant(m, runner, self._slot, base, load.state, samples) for m in models
        ]
        self._states = (
            StateStore(runner, model, load.state, 2 * load.max_states) if load.state else None
        )
        sent = replace(signature, inputs=variants[0].inputs)
        self._stager = InputStager(runner, sent.room, overlaps=not self._batched)

        self._randomness = model.randomness
        with model.randomness.seeded(TRIAL_SEED, trial=True):
            results = fingerprinted(samples.run(variants[0].warm, model.inputs, 1), model.readings)
        footprints = [footprint_of(model.footprint, layout.size)]
        for variant in variants[1:]:  # each is traced while the slot holds its own inputs
            samples.run(variant.warm, variant.model.inputs, 1)
            footprints.append(footprint_of(variant.model.footprint, layout.size))
        # The largest goes first, since the others' captures then fit in its memory.
        order = variants[::-1] if self._batched else variants
        prepared = {v: with_intake(runner.prepare(v), v.model.intake) for v in order}
        for variant in variants:  # only now, since one shape's capture may spoil another's
            if (name := prove(variant)) and not self._randomness.why_unseeded:
                self._randomness = Unseedable(why_unrepeatable(name))
        for index in range(2 * load.max_states):  # so that their memory is counted
            inner.save(index)
        if self._batched:
            check_rows_are_apart(variants, load.batches)

        slowest = max(range(len(variants)), key=lambda index: prepared[variants[index]].run_ms)
        executions = (each.execution for each in prepared.values())
        execution = max(executions, key=lambda how: (how.blocking_ms is None, how.blocking_ms or 0))
        worst = prepared[variants[slowest]]._replace(execution=execution)
        profile = profile_of(runner, worst, footprints[slowest], results, model.gpu_bytes)
        moved = [off_chip_bytes(each.accesses, runner.cache_bytes) for each in footprints]
        quickest_ms = min(each.run_ms - v.model.intake.ms for v, each in prepared.items())
        has_text = any(s.is_text for s in (*sent.inputs.values(), *model.outputs.values()))
        varies = len(variants) > 1
        if samples.slowest_texts:  # so a job is not refused for the time that those take
            quickest_ms, varies = _LEAST_MS, True
        self.ready = Ready(
            sent,
            variants[0].outputs,
            layout,
            execution,
            replace(profile, off_chip_bytes=max(moved)),
            slowest,
            [nbytes / max(*moved, 1) for nbytes in moved],
            overlaps=self._stager.overlaps,
            inner_state=inner.names,
            run_ms=(quickest_ms, worst.run_ms) if varies else (0, 0),
            not_armed="it takes or gives text" if has_text else None,
        )
        self._usual_results = self._slot.outputs(self.ready.outputs)

    def variant(self, number: int) -> Variant:
        return self._variants[number]

    def results(self, done: Done) -> Arrays | None:
        """None unless they have the shapes that `Ready` said."""
        if done.outputs not in (None, self.ready.outputs):
            return None
        return (
            self._slot.spilled(done.outputs)
            if done.outputs and done.spilled
            else self._usual_results
        )

    def set_aside(self, done: Done) -> Done:
        """Moves the results out of the next job's way."""
        specs = done.outputs or self.ready.outputs
        for to, result in zip(
            self._slot.aside(specs).values(), self._slot.outputs(specs).values(), strict=True
        ):
            to[...] = result
        return replace(done, chained_ns=time.monotonic_ns())

    def trial_inputs(self, number: int) -> Arrays:
        variant = self._variants[number]
        inputs = variant.samples.get(variant.model.inputs, 1)
        return {name: inputs[name] for name in variant.inputs}

    def launch(self, run: Run) -> Done:
        """The answer holds once the runner has finished."""
        variant, states = self._variants[run.variant], self._states
        self._stager.upload(variant, run)
        variant.model.decode(variant.input_arrays)
        self._inner.restore(run.read_state)
        if states:
            states.restore(variant, run.read_state)
        launch = variant.launch_pausably if run.pausable else variant.launch
        if run.seed is None:
            on_host = launch()
        else:
            with self._randomness.for_job(run.seed):
                on_host = launch()
        if on_host is None:
            done = Done(variant.outputs) if run.variant and not self._batched else _AS_READY
        elif len(run.shared_inputs) > 1 and any(
            array.shape != variant.outputs[name].shape for name, array in on_host.items()
        ):
            raise ScheddError("results of no fixed size cannot be shared out among a batch")
        else:
            if states:
                on_host = states.take_from_host(variant, self._slot, on_host)
            done = Done(self._slot.spill(on_host), spilled=True)
        if run.write_state is not None:
            self._inner.save(run.write_state)
            if states:
                states.save(variant, run.write_state)
        return done

    def stage(self, stage: Stage) -> None:
        self._stager.stage(self._variants[stage.variant], stage)
