"""The changes of type and shape that keep an array's meaning."""

from collections.abc import Sequence

from schedd.errors import ScheddError
from schedd.signature import Signature
from schedd.tensors import Array, at_rank, cast_exactly


class Misfit(ScheddError):
    """A message does not suit its input, or a result its topic."""


def cast(values: Array, dtype: str) -> Array:
    try:
        return cast_exactly(values, dtype)
    except ValueError as error:
        raise Misfit(str(error)) from None


def fitted(shape: Sequence[int], name: str, signature: Signature) -> tuple[int, ...] | None:
    """The shape as that input takes it, if it does. `signature` has no other input."""
    spec = signature.inputs[name]
    given = spec.with_shape(at_rank(shape, len(spec.shape)))
    return None if signature.variant_of({name: given}) is None else given.shape
