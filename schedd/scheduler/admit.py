"""Whether a job that has just arrived may wait in its workload's queue."""

from schedd.protocol.messages import Failure, Reason
from schedd.scheduler.job import Job
from schedd.scheduler.run_queue import RunQueue
from schedd.scheduler.workload import Workload


def enqueue(workload: Workload, job: Job, others: RunQueue, now_ns: int) -> Failure | Job | None:
    """Gives the refusal, or else the older job that this one has replaced, if any."""
    if workload.inactive and not job.is_profiling:
        return workload.inactive
    if workload.draining_because:
        return Failure("refused", Reason.DRAINING, workload.draining_because)
    if not workload.executor:
        detail = f"{workload.name} is not ready: {workload.detached_because}"
        return Failure("refused", Reason.NOT_READY, detail)
    reservation, waiting, runs = workload.reservation, workload.waiting, workload.runs
    config = reservation.config
    if reservation.traits.critical and not (job.is_profiling or job.began_ns):
        ingress_ms = (job.transit_ms or 0) + (now_ns - job.ticket.arrived_ns) / 1e6
        waiting.arrivals.add(("mqtt" if job.connection is None else "socket", ingress_ms))
    older = waiting.newest_from(job.id.client) if config.queue == "latest" else None
    if job.ticket.has_deadline and not (reservation.runs_late or job.began_ns):
        replaced_ns = workload.backlog_per_job_ns if older else 0
        wait_ns = max(0, others.wait_ns(workload, now_ns) - replaced_ns)
        if wait_ns + workload.fastest_ns > (left_ns := job.ticket.deadline_ns - now_ns):
            detail = (
                f"it would wait {wait_ns / 1e6:.2f} ms and run at least "
                f"{workload.fastest_ns / 1e6:.2f} ms, with {left_ns / 1e6:.2f} ms left to its "
                "deadline"
            )
            return Failure("refused", Reason.TOO_LATE, detail)
    if older:
        waiting.replace(older, job)
        return older
    refusal = waiting.add(job, reservation, runs.typical_ns)
    if refusal or not config.state or job.is_profiling:
        return refusal

    in_use = (each.state for each in workload.jobs())
    options = job.request.options
    claimed = workload.states.claim(job.id.client, options, config.state_limit, in_use)
    if isinstance(claimed, Failure):
        waiting.remove(job, reservation)
        return claimed
    job.state = claimed
    # Without a session, a second connection may be the same program's.
    claimed.connection = job.connection if options.session else None
    return None
