"""Whether a job that has just arrived may wait in its workload's queue."""

from collections.abc import Iterable

from schedd.protocol.messages import Failure, Reason
from schedd.scheduler.choice import Rule, in_the_way, view
from schedd.scheduler.job import Job
from schedd.scheduler.sequences import State
from schedd.scheduler.workload import Workload


def enqueue(
    workload: Workload, job: Job, rule: Rule, others: Iterable[Workload], now_ns: int
) -> Failure | Job | None:
    """Gives the refusal, or else the older job that this one has replaced, if any."""
    terms, waiting = workload.terms, workload.waiting
    if workload.closed:
        return workload.closed
    if workload.executor is None:
        detail = f"{workload.name} is not ready: {workload.problem}"
        return Failure("refused", Reason.NOT_READY, detail)
    older = waiting.newest_from(job.id.client) if terms.config.queue == "latest" else None
    if job.ticket.has_deadline and not terms.config.runs_late:
        wait_ns = _wait_ns(workload, rule, others, now_ns) - (workload.typical_ns if older else 0)
        if late := _too_late(workload, max(0, wait_ns), job.ticket.deadline_ns - now_ns):
            return late
    if older:
        waiting.replace(older, job)
        return older
    refusal = waiting.add(job, terms, workload.typical_ns)
    if not refusal and terms.config.state and not job.trial:
        refusal = _give_state(workload, job)
        if refusal:
            waiting.remove(job, terms)
    return refusal


def _wait_ns(workload: Workload, rule: Rule, others: Iterable[Workload], now_ns: int) -> int:
    rivals = in_the_way(workload.partition.name, others)
    if workload not in rivals and (workload.running or workload.waiting):
        rivals.append(workload)
    return rule.policy.wait_ns(view(rule, rivals, now_ns), workload.terms.traits) if rivals else 0


def _too_late(workload: Workload, wait_ns: int, left_ns: float) -> Failure | None:
    if wait_ns + workload.fastest_ns <= left_ns:
        return None
    detail = (
        f"it would wait {wait_ns / 1e6:.2f} ms and run at least "
        f"{workload.fastest_ns / 1e6:.2f} ms, with {left_ns / 1e6:.2f} ms left to its deadline"
    )
    return Failure("refused", Reason.TOO_LATE, detail)


def _give_state(workload: Workload, job: Job) -> Failure | None:
    def is_busy(state: State) -> bool:
        return any(each and each.state is state for each in (workload.running, *workload.waiting))

    options, limit = job.request.options, workload.terms.config.state_limit
    claimed = workload.states.claim(job.id.client, options, limit, is_busy)
    if isinstance(claimed, Failure):
        return claimed
    job.state = claimed
    # Without a session, a second connection may be the same program's.
    claimed.is_connected = job.is_connected if options.session else None
    return None
