"""When a job is chained: its worker then starts it as the one before ends, and the GPU stays fed.

That is only while the policy is sure to pick it next.
"""

import math

from schedd.policies.ranked import is_foreseeable
from schedd.scheduler.events import Action, Chain
from schedd.scheduler.job import Job
from schedd.scheduler.predictor import Predictor
from schedd.scheduler.run_queue import RunQueue
from schedd.scheduler.workload import Workload

# A launch that comes as the gates shut takes the GPU from the critical job for a moment.
_LAUNCH_NS = 300_000


class Chaining:
    def __init__(self) -> None:
        self._offers: dict[Workload, Chain] = {}

    def ended(self, workload: Workload) -> None:
        """The end of a job takes its offer with it."""
        self._offers.pop(workload, None)

    def update(
        self, queue: RunQueue, predictor: Predictor, now_ns: int, *, allowed: bool
    ) -> list[Action]:
        actions: list[Action] = []
        for workload in queue.active | self._offers if self._offers else queue.active:
            if not (workload.model.chains and workload.executor):
                continue
            if allowed and (job := _next_job(workload, queue, now_ns)):
                preempt_ns = math.inf if workload.critical else predictor.next_preemption_ns(now_ns)
                offer = Chain(workload.executor, job, preempt_ns - _LAUNCH_NS)
                if offer != self._offers.get(workload):
                    self._offers[workload] = offer
                    actions.append(offer)
            elif self._offers.pop(workload, None):
                actions.append(Chain(workload.executor, None, 0))
        return actions


def _next_job(workload: Workload, queue: RunQueue, now_ns: int) -> Job | None:
    running, job = workload.running, workload.waiting.head
    if not (running and job) or job.state or job.is_profiling or running.is_profiling:
        return None
    ends_ns = now_ns + max(0, workload.runs.typical_ns - running.run_ns(now_ns))
    if not (workload.can_finish(job, ends_ns) and running.pausable == workload.pausable):
        return None
    rivals = queue.rivals_of(workload)
    if workload.critical:
        is_next = not any(other.critical for other in rivals)
    else:  # its gate, which is not opened in between, holds it for critical work and bandwidth
        waiting = (entry[-1] for entry in queue.background.get(workload.partition, ())[:2])
        is_next = all(other.critical or other is workload for other in (*rivals, *waiting))
        is_next &= workload.pausable or not (workload.reservation.preemptible or workload.buckets)
    return job if is_next and is_foreseeable(queue.policies[workload.partition].policy) else None
