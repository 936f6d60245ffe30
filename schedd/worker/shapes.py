"""The shapes at which a model is served: each combination of its sizes, or each size of batch."""

from collections.abc import Sequence

import numpy as np

from schedd.errors import ScheddError
from schedd.runtimes.base import Generative, Model, Source
from schedd.signature import Signature
from schedd.tensors import Arrays, Specs, TensorSpec
from schedd.worker.messages import Load
from schedd.worker.variant import Variant, check_alike

_NO_BATCH = "so its jobs cannot be joined: remove batch"


def signature_of(model: Model | Generative, source: Source) -> Signature:
    """With the sizes that the config and the runtime state. Raises if the example is unlike it."""
    sizes, pictures = (dict(getattr(model, key, {})) for key in ("sizes", "pictures"))
    signature = Signature(dict(model.inputs), source.sizes | sizes, pictures)
    source.samples.settle(signature, streams=isinstance(model, Generative))
    return signature


def every_shape(model: Model, signature: Signature, load: Load) -> list[Model]:
    """In the order in which the daemon numbers variants."""
    if len(load.batches) == 1:
        return [model, *map(model.shaped, signature.variants()[1:])]
    if signature.sizes:
        raise ScheddError(f"its inputs have no fixed size, {_NO_BATCH}")
    for name, spec in (*model.inputs.items(), *model.outputs.items()):
        if not spec.shape:
            raise ScheddError(f"{name!r} has no first dimension, {_NO_BATCH}")
    models = [model]
    for count in load.batches[1:]:
        models.append(model.shaped(_times(model.inputs, count)))
        if models[-1].outputs != _times(model.outputs, count):
            raise ScheddError(
                f"its outputs' first dimension does not follow its inputs', {_NO_BATCH}"
            )
    return models


def check_rows_are_apart(variants: Sequence[Variant], batches: Sequence[int]) -> None:
    """A model that mixes its rows would give each job a share of the others' answers."""
    single, count = variants[0], batches[-1]

    def taken(inputs: Arrays) -> Arrays:
        single.try_on(inputs)
        return inputs

    jobs = [single.samples.run(taken, single.inputs, seed) for seed in range(1, count + 1)]

    def run(variant: Variant, *batch: Arrays, seed: int = 0) -> Arrays:
        with single.model.randomness.seeded(seed, trial=True):
            return variant.try_on({n: np.concatenate([j[n] for j in batch]) for n in single.inputs})

    def row_of(results: Arrays, row: int) -> Arrays:
        return {name: np.array_split(array, count)[row] for name, array in results.items()}

    joined, reseeded = run(variants[-1], *jobs), run(variants[-1], *jobs, seed=1)
    draws = not all(np.array_equal(joined[name], reseeded[name]) for name in joined)
    # A near tie in an argmax may fall either way, so whole numbers count only if they are all.
    floats = [name for name, array in joined.items() if array.dtype.kind == "f"]
    for row in (0, count - 1):
        if draws:  # its noise depends on the size of the batch, so only its neighbours change
            alone = row_of(run(variants[-1], *[jobs[row]] * count), row)
        else:
            alone = run(single, jobs[row])
        check_alike(
            row_of(joined, row),
            {n: alone[n] for n in floats or alone if n not in single.model.readings},
            f"its {{}} changes with the rest of the batch, {_NO_BATCH}",
        )


def _times(specs: Specs, count: int) -> dict[str, TensorSpec]:
    return {n: s.with_shape((s.shape[0] * count, *s.shape[1:])) for n, s in specs.items()}
