"""When a critical workload is armed: its worker may then start a client's next job by itself.

That is only while the policy would start the job at once, so it changes no order and no promise.
"""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from schedd.policies.base import Policy
from schedd.policies.ranked import is_foreseeable
from schedd.protocol.doorbell import MAX_DOORBELLS
from schedd.protocol.messages import Options
from schedd.scheduler.events import Action, Arm
from schedd.scheduler.executor import Permit
from schedd.scheduler.job import Job
from schedd.scheduler.run_queue import RunQueue
from schedd.scheduler.workload import Workload

# A job that is ahead of its rate may use spare time, but no other critical job's.
_Room: TypeAlias = Literal["spare", "when due"]


def why_not_armed(workload: Workload, policy: Policy) -> str | None:
    """Why a critical model never is."""
    if not is_foreseeable(policy):
        return "its policy is not `deadline` or `priority`, and must see each job first"
    if workload.reservation.preemptible and not workload.model.can_pause:
        return "it cannot be preempted, and other work outranks it"
    return workload.model.not_armed


class Arming:
    def __init__(self) -> None:
        self._latest: dict[Workload, dict[object, tuple[str, Options]]] = {}  # by doorbell
        self._armed: dict[Workload, _Room] = {}

    def note(self, workload: Workload, job: Job) -> None:
        """A job has been queued. The next by the same doorbell is taken to be like it."""
        if job.doorbell:
            latest = self._latest.setdefault(workload, {})
            latest.pop(job.doorbell, None)
            latest[job.doorbell] = job.id.client, job.request.options
            if len(latest) > MAX_DOORBELLS:
                del latest[next(iter(latest))]

    def started(self, workload: Workload) -> None:
        """A start disarms it."""
        self._armed.pop(workload, None)

    def forget(self, workload: Workload) -> None:
        self.started(workload)
        self._latest.pop(workload, None)

    def disarm(self, workloads: Iterable[Workload] | None = None) -> list[Action]:
        """Those whose permits may be out of date, or else all. `update` makes new ones."""
        named = list(self._armed if workloads is None else workloads)
        return [Arm(w.executor, {}) for w in named if self._armed.pop(w, None) and w.executor]

    def update(self, queue: RunQueue, *, allowed: bool) -> list[Action]:
        actions: list[Action] = []
        for workload, latest in self._latest.items():
            room = _room_for(workload, queue) if allowed else None
            if room != self._armed.get(workload) and workload.executor:
                if room is None:
                    actions += self.disarm([workload])
                    continue
                self._armed[workload] = room
                permits = {bell: _permit(workload, room, *job) for bell, job in latest.items()}
                actions.append(Arm(workload.executor, {b: p for b, p in permits.items() if p}))
        return actions


def _room_for(workload: Workload, queue: RunQueue) -> _Room | None:
    if workload in queue.active or workload.inactive or workload.draining_because:
        return None
    policy, traits = queue.policies[workload.partition].policy, workload.reservation.traits
    room: _Room = "spare"
    for other in queue.rivals_of(workload):
        if other.running and not other.running.pausable:
            return None
        if other.critical:
            if not policy.interrupts(traits, other.reservation.traits):
                return None
            room = "when due"
    return room if workload.critical and not why_not_armed(workload, policy) else None


def _permit(workload: Workload, room: _Room, client: str, options: Options) -> Permit | None:
    reservation = workload.reservation
    due_ns = workload.waiting.next_due_ns(client, reservation)
    state = workload.states.ready(client, options)
    if due_ns is None or (reservation.config.state and not state):
        return None
    if room == "spare":  # as early as it would not be refused
        due_ns = 0 if reservation.runs_late else due_ns - reservation.slack_ns
    return Permit(due_ns, workload.pausable, workload.busy_poll, state, state.steps if state else 0)
