"""The part of a profile that a worker can take by itself."""

import hashlib
import logging
from collections.abc import Callable, Collection

from msgspec.structs import replace

from schedd.admission.profile import Profile, Times
from schedd.admission.traffic import off_chip_bytes
from schedd.runtimes.base import Footprint, Intake
from schedd.tensors import Arrays
from schedd.worker.runner import Prepared, Runner

log = logging.getLogger(__name__)


def footprint_of(trace: Callable[[], Footprint], least_bytes: int) -> Footprint:
    try:
        return trace()
    except Exception as error:  # it has just run, so only the tracing is at fault
        log.warning("its bytes cannot be counted (%r): declare profile.traffic_mib", error)
        return Footprint([(0, least_bytes)], None)


def fingerprinted(results: Arrays, readings: Collection[str]) -> bytes:
    """What a saved profile goes by, of a trial's results."""
    return b"".join(array.tobytes() for name, array in results.items() if name not in readings)


def with_intake(prepared: Prepared, intake: Intake) -> Prepared:
    how = prepared.execution
    if how.blocking_ms and how.pausing != "signal":  # which stops it anywhere
        how = replace(how, blocking_ms=max(how.blocking_ms, round(intake.blocking_ms, 3)))
    return prepared._replace(execution=how, run_ms=prepared.run_ms + intake.ms)


def profile_of(
    runner: Runner,
    prepared: Prepared,
    footprint: Footprint,
    results: bytes,
    model_bytes: Callable[[], int],
) -> Profile:
    sizes = [size for _, size in footprint.accesses]
    memory_bytes, context_bytes = runner.measure_memory(model_bytes)
    return Profile(
        origin="measured",
        # Other weights give other results, and other code gives other accesses.
        fingerprint=hashlib.sha256(results + repr(sizes).encode()).hexdigest(),
        back_to_back=Times(0, 0),
        blocking_ms=prepared.execution.blocking_ms,
        kernels=prepared.kernels,
        requested_bytes=sum(sizes),
        off_chip_bytes=off_chip_bytes(footprint.accesses, runner.cache_bytes),
        flops=footprint.flops,
        memory_bytes=memory_bytes,
        context_bytes=context_bytes,
    )
