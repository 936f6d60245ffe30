"""How large a request may be, and how much of a workload's may wait. Pure."""

from schedd.admission.profile import MIB
from schedd.protocol.messages import MAX_PARAMS_BYTES, Failure, Reason, describe_inputs
from schedd.tensors import Signature, total_bytes, total_values

SMALL_BYTES = 8 * 1024  # within every limit on a payload
MAX_PAYLOAD_BYTES = 1024 * MIB
MAX_CONVERTING = 64
_FIXED = {"hold": SMALL_BYTES, "shm": MAX_PARAMS_BYTES + SMALL_BYTES, "image": 64 * MIB}
_SPARE_BYTES = 8 * MIB  # so that a wrong tensor is named as such
_JSON_BYTES_PER_VALUE = 128  # room for any indentation
_WAITING_BYTES = 256 * MIB
_WAITING_JOBS = 4  # however large they are


def arrival_s(size: int) -> float:
    """How long a payload may take from its first byte to its last."""
    return 5 + size / (32 * MIB)


def oversized(size: int, encoding: str, signature: Signature) -> Failure | None:
    if encoding == "json":
        limit = total_values(signature.inputs) * _JSON_BYTES_PER_VALUE + _SPARE_BYTES
    else:
        limit = _FIXED.get(encoding) or total_bytes(signature.inputs) + _SPARE_BYTES
    if size <= (limit := min(limit, MAX_PAYLOAD_BYTES)):
        return None
    expected = f"at most {limit} bytes of {encoding} for inputs {describe_inputs(signature)}"
    return Failure("refused", Reason.BAD_INPUT, f"expected {expected}; got {size}")


def overfull(waiting: int, size: int, signature: Signature) -> Failure | None:
    total = waiting + size
    if (
        not waiting
        or total <= _WAITING_BYTES
        or total <= _WAITING_JOBS * total_bytes(signature.inputs)
    ):
        return None
    detail = f"{waiting} bytes of its jobs are waiting: send fewer, or use the shm encoding"
    return Failure("refused", Reason.QUEUE_FULL, detail)
