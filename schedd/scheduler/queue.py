"""A workload's waiting jobs, kept and paced for each source apart. A source is a client's name.

Each job gets a release time: its arrival, or later if its source is ahead of its rate. Jobs start
in that order, so a source that sends too much delays only itself.
"""

import bisect
import itertools
import math
from collections.abc import Iterator

from msgspec import Struct

from schedd.admission.overhead import Arrivals
from schedd.policies.base import Ticket
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.topics import JobId
from schedd.scheduler.job import Job
from schedd.scheduler.reservation import Reservation

_QUEUES_FOR_BACKGROUND = 4  # it has any number of sources, and this many full queues among them
_SILENT_PERIODS = 2  # after which another client may take a source's place


class _Source(Struct):
    jobs: dict[JobId, Job] = {}
    next_ns: float = 0  # when its next job would come at exactly its rate
    heard_ns: int = 0


class JobQueue:
    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        self._order: list[tuple[int, int, Job]] = []  # by release time, then number
        self._numbers = itertools.count()
        self.head: Job | None = None
        self.arrivals = Arrivals()  # of critical jobs, refused ones too

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Job]:
        return (job for _, _, job in self._order)

    def get(self, job_id: JobId) -> Job | None:
        source = self._sources.get(job_id.client)
        return source.jobs.get(job_id) if source else None

    def due(self, now_ns: int) -> int:
        """How many jobs' release times have come."""
        return bisect.bisect(self._order, (now_ns, math.inf))

    def newest_from(self, client: str) -> Job | None:
        source = self._sources.get(client)
        return next(reversed(source.jobs.values()), None) if source else None

    def next_due_ns(self, client: str, reservation: Reservation) -> float | None:
        """From when its next job would be released as it arrives. None if it is no source."""
        source = self._sources.get(client)
        return source.next_ns - reservation.lead_ns if source else None

    def add(self, job: Job, reservation: Reservation, typical_ns: int) -> Failure | None:
        """Queues the job, or says why not."""
        config, now_ns = reservation.config, job.ticket.arrived_ns
        period_ns, lead_ns = reservation.period_ns or typical_ns, reservation.lead_ns
        source = self._source_for(job.id.client, reservation, now_ns)
        if source is None:
            detail = (
                f"it is admitted for sources = {config.sources}, and that many other clients are "
                "sending: raise sources, or keep one client name across restarts"
            )
            return Failure("refused", Reason.TOO_MANY_SOURCES, detail)
        source.heard_ns = now_ns
        most = config.max_queued * max(config.sources, _QUEUES_FOR_BACKGROUND)
        if len(source.jobs) >= config.max_queued or len(self._order) >= most:
            detail = f"{len(self._order)} jobs are waiting: send fewer, or raise max_queued"
            return Failure("refused", Reason.QUEUE_FULL, detail)
        if reservation.runs_late and not source.jobs:  # what it ran ahead in spare time is forgiven
            source.next_ns = min(source.next_ns, now_ns + lead_ns + period_ns)
        early_ns = source.next_ns - now_ns - lead_ns
        if early_ns > reservation.slack_ns and config.critical and not reservation.runs_late:
            detail = (
                f"it came {early_ns / 1e6:.1f} ms too soon for rate_hz = {config.rate_hz:g}: send "
                "less often, or raise rate_hz or burst"
            )
            return Failure("refused", Reason.OVER_RATE, detail)
        source.next_ns = max(source.next_ns, now_ns) + period_ns
        self._sources[job.id.client] = source
        before = next(reversed(source.jobs.values()), None)
        release_ns = max(now_ns + max(0, round(early_ns)), before.ticket.turn_ns if before else 0)
        self._insert(source, job, release_ns)
        return None

    def replace(self, old: Job, new: Job) -> None:
        """The new job takes the old one's release time, and so costs its source nothing."""
        source = self._sources[old.id.client]
        self._delete(source, old)
        self._insert(source, new, old.ticket.turn_ns)
        source.heard_ns = new.ticket.arrived_ns

    def remove(self, job: Job, reservation: Reservation) -> None:
        source = self._sources[job.id.client]
        self._delete(source, job)
        if not source.jobs and not reservation.traits.critical:
            del self._sources[job.id.client]

    def reset_pace(self) -> None:
        """For a new reservation, under which the old pace means nothing."""
        self._sources = {client: source for client, source in self._sources.items() if source.jobs}
        for source in self._sources.values():
            source.next_ns = 0

    def restart_pace(self, reservation: Reservation, now_ns: int) -> None:
        """For a new rate. Jobs that were ahead of the old one are released at the new one."""
        self.reset_pace()
        for source in self._sources.values():
            source.next_ns = now_ns
            for job in list(source.jobs.values()):
                self._delete(source, job)
                self._insert(source, job, max(now_ns, round(source.next_ns - reservation.lead_ns)))
                source.next_ns += reservation.period_ns

    def _source_for(self, client: str, reservation: Reservation, now_ns: int) -> _Source | None:
        config = reservation.config
        if client in self._sources:
            return self._sources[client]
        if not config.critical or len(self._sources) < config.sources:
            return _Source()
        name, quietest = min(self._sources.items(), key=lambda item: item[1].heard_ns)
        if quietest.jobs or now_ns - quietest.heard_ns < _SILENT_PERIODS * reservation.period_ns:
            return None
        self._sources[client] = self._sources.pop(name)  # with its pace, or renaming would beat it
        return quietest

    def _insert(self, source: _Source, job: Job, release_ns: int) -> None:
        if release_ns != job.ticket.turn_ns:
            job.ticket = Ticket(job.ticket.arrived_ns, release_ns, job.ticket.deadline_ns)
        job.number, source.jobs[job.id] = next(self._numbers), job
        bisect.insort(self._order, (release_ns, job.number, job))
        self.head = self._order[0][-1]

    def _delete(self, source: _Source, job: Job) -> None:
        del source.jobs[job.id]
        del self._order[bisect.bisect_left(self._order, (job.ticket.turn_ns, job.number))]
        self.head = self._order[0][-1] if self._order else None
