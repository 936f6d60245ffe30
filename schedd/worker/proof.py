"""Checks that the path which serves jobs gives the answers of the runtime's own plain call."""

from collections.abc import Callable, Sequence

from schedd.errors import ScheddError
from schedd.tensors import Array, Arrays, is_alike
from schedd.worker.variant import Variant

_TRIES = 8  # enough to tell a model that draws one of few values from a path that is wrong
TRIAL_SEED = 20_011
_Outputs = dict[tuple[int, str], Array]  # by step and name


def prove(variant: Variant) -> str | None:
    """Names an output that one seed does not repeat, if there is one. It cannot be compared."""
    steps, first = _two_steps(variant)
    wrong, varying = set(first), set[tuple[int, str]]()
    for _ in range(_TRIES):
        wrong &= _differing(_run(variant, steps, variant.try_on), first)
        varying |= wrong
        if wrong:
            wrong -= _differing(_run(variant, steps, variant.call_plainly), first)
        if not wrong:
            return min(varying)[1] if varying else None
    raise ScheddError(
        f"as it would be served, it gives another {min(wrong)[1]!r} than the runtime's "
        "own call does on the same inputs"
    )


def check_replay(variant: Variant) -> None:
    """A capture freezes what the model does on the host, random numbers included."""
    steps, expected = _two_steps(variant)
    if wrong := _differing(_run(variant, steps, variant.try_on), expected):
        raise ScheddError(f"a replay gave another {min(wrong)[1]!r} than the model did")


def why_unrepeatable(name: str) -> str:
    return f"its {name!r} varies from run to run even with one"


def _two_steps(variant: Variant) -> tuple[list[Arrays], _Outputs]:
    """With the plain call's outputs."""
    first = variant.samples.get(variant.model.inputs, 1)

    def ending_with(second: Arrays) -> tuple[list[Arrays], _Outputs]:
        return [first, second], _run(variant, [first, second], variant.call_plainly)

    return variant.samples.run(ending_with, variant.model.inputs, 2)


def _run(variant: Variant, steps: Sequence[Arrays], run: Callable[[Arrays], Arrays]) -> _Outputs:
    """The outputs of a new client's first steps."""
    variant.model.inner.restore(None)
    with variant.model.randomness.seeded(TRIAL_SEED, trial=True):
        outputs = {(n, name): a for n, step in enumerate(steps) for name, a in run(step).items()}
    return {key: array for key, array in outputs.items() if key[1] not in variant.model.readings}


def _differing(got: _Outputs, expected: _Outputs) -> set[tuple[int, str]]:
    return {key for key, array in expected.items() if not is_alike(got[key], array)}
