"""Says a launch in the worker's terms. Pure."""

from collections.abc import Sequence

from schedd.daemon.workers.doorbells import Rung
from schedd.scheduler.executor import Launch
from schedd.scheduler.job import Job
from schedd.scheduler.workload import ModelInfo
from schedd.worker.messages import Key, Run


def run_command(
    model: ModelInfo,
    launch: Launch,
    jobs: Sequence[Job],
    variant: int,
    rung: Rung | None,
    *,
    pausable: bool,
) -> Run:
    """`rung` is the first job's, if it rang a doorbell of this worker."""
    job = jobs[0]
    return Run(
        job.number,
        variant,
        [dict(each.request.shared_inputs) for each in jobs],
        pausable,
        launch.busy_poll,
        launch.read_state,
        launch.write_state,
        job.request.params if model.streams and not job.is_profiling else None,
        job.request.options.seed,
        job.is_profiling,
        _key_of(rung, model) if rung and not rung.doorbell.closed else None,
    )


def _key_of(rung: Rung, model: ModelInfo) -> Key:
    ring = rung.ring
    in_place, in_page = (
        [name for bit, name in enumerate(model.signature.inputs) if bits >> bit & 1]
        for bits in (ring.in_place, ring.in_page)
    )
    return Key(rung.doorbell.row, ring.key, in_place, in_page)
