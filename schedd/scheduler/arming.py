"""When a critical workload is armed: its worker may then start a client's next job by itself.

That is only while the policy would start the job at once, so it changes no order and no promise.
"""

from collections.abc import Iterable

from schedd.policies.base import Policy
from schedd.policies.ranked import RankedPolicy
from schedd.protocol.messages import Options
from schedd.scheduler.events import Action, Arm
from schedd.scheduler.executor import Permit
from schedd.scheduler.job import Job
from schedd.scheduler.run_queue import RunQueue
from schedd.scheduler.workload import Workload

_REMEMBERED = 16  # doorbells of one workload


def why_not_armed(workload: Workload, policy: Policy) -> str | None:
    """Why a critical model never is."""
    if getattr(type(policy), "plan", None) is not RankedPolicy.plan:
        return "its policy is not `deadline` or `priority`, and must see each job first"
    if workload.reservation.preemptible and not workload.model.can_pause:
        return "it cannot be preempted, and other work outranks it"
    return workload.model.not_armed


class Arming:
    def __init__(self) -> None:
        self._latest: dict[Workload, dict[object, tuple[str, Options]]] = {}  # by doorbell
        self._armed: set[Workload] = set()

    def note(self, workload: Workload, job: Job) -> None:
        """A job has been queued. The next by the same doorbell is taken to be like it."""
        if job.doorbell:
            latest = self._latest.setdefault(workload, {})
            latest.pop(job.doorbell, None)
            latest[job.doorbell] = job.id.client, job.request.options
            if len(latest) > _REMEMBERED:
                del latest[next(iter(latest))]

    def started(self, workload: Workload) -> None:
        """A start disarms it."""
        self._armed.discard(workload)

    def forget(self, workload: Workload) -> None:
        self._armed.discard(workload)
        self._latest.pop(workload, None)

    def disarm(self, workloads: Iterable[Workload] | None = None) -> list[Action]:
        """Those whose permits may be out of date, or else all. `update` makes new ones."""
        stale = self._armed.intersection(self._armed if workloads is None else workloads)
        self._armed -= stale
        return [Arm(each.executor, {}) for each in stale if each.executor]

    def update(self, queue: RunQueue, *, allowed: bool) -> list[Action]:
        actions: list[Action] = []
        for workload, latest in self._latest.items():
            if not (allowed and _would_start(workload, queue)):
                actions += self.disarm([workload]) if workload in self._armed else []
            elif workload not in self._armed and workload.executor:
                self._armed.add(workload)
                permits = {bell: _permit(workload, *job) for bell, job in latest.items()}
                actions.append(Arm(workload.executor, {b: p for b, p in permits.items() if p}))
        return actions


def _would_start(workload: Workload, queue: RunQueue) -> bool:
    if workload in queue.active or workload.inactive or workload.draining_because:
        return False
    policy, traits = queue.policies[workload.partition].policy, workload.reservation.traits
    for other in queue.active:
        if other.partition == workload.partition or not other.reservation.confined:
            if other.running and not other.running.pausable:
                return False
            if other.critical and not policy.interrupts(traits, other.reservation.traits):
                return False
    return workload.critical and not why_not_armed(workload, policy)


def _permit(workload: Workload, client: str, options: Options) -> Permit | None:
    due_ns = workload.waiting.next_due_ns(client, workload.reservation)
    state = workload.states.ready(client, options)
    if due_ns is None or (workload.reservation.config.state and not state):
        return None
    return Permit(due_ns, workload.pausable, workload.busy_poll, state, state.steps if state else 0)
