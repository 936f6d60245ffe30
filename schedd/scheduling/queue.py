"""A workload's waiting jobs, kept and paced for each source apart. A source is a client's name.

Each job gets a turn: its arrival, or later if its source is ahead of its rate. Jobs start in the
order of their turns, so a source that sends too much delays only itself.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from schedd.protocol.messages import Failure, Reason
from schedd.protocol.topics import JobId
from schedd.scheduling.job import Job
from schedd.scheduling.terms import Terms

_QUEUES_FOR_BACKGROUND = 4  # it has any number of sources, and this many full queues among them
_SILENT_PERIODS = 2  # after which another client may take a source's place


@dataclass
class _Source:
    jobs: OrderedDict[JobId, Job] = field(default_factory=OrderedDict)
    next_ns: float = 0  # when its next job would come at exactly its rate
    heard_ns: int = 0

    @property
    def head(self) -> Job:
        return next(iter(self.jobs.values()))


class JobQueue:
    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        self._length = 0
        self.head: Job | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Job]:
        return (job for source in self._sources.values() for job in source.jobs.values())

    def get(self, job_id: JobId) -> Job | None:
        source = self._sources.get(job_id.client)
        return source.jobs.get(job_id) if source else None

    def due(self, now_ns: int) -> int:
        """How many jobs' turns have come."""
        return sum(
            1
            for source in self._sources.values()
            for _ in itertools.takewhile(lambda j: j.ticket.turn_ns <= now_ns, source.jobs.values())
        )

    def newest_from(self, client: str) -> Job | None:
        source = self._sources.get(client)
        return next(reversed(source.jobs.values()), None) if source else None

    def add(self, job: Job, terms: Terms, typical_ns: int) -> Failure | None:
        """Queues the job, or says why not."""
        config, now_ns = terms.config, job.ticket.arrived_ns
        period_ns = config.period_ms * 1e6 if config.critical else typical_ns
        source = self._source_for(job.id.client, terms, now_ns)
        if source is None:
            detail = (
                f"it is admitted for sources = {config.sources}, and that many other clients are "
                "sending: raise sources, or keep one client name across restarts"
            )
            return Failure("refused", Reason.TOO_MANY_SOURCES, detail)
        source.heard_ns = now_ns
        most = config.max_queued * max(config.sources, _QUEUES_FOR_BACKGROUND)
        if len(source.jobs) >= config.max_queued or self._length >= most:
            detail = f"{self._length} jobs are waiting: send fewer, or raise max_queued"
            return Failure("refused", Reason.QUEUE_FULL, detail)
        early_ns = source.next_ns - now_ns - (config.lead_ms * 1e6 if config.critical else 0)
        if config.critical and early_ns > terms.slack_ns:
            detail = (
                f"it came {early_ns / 1e6:.1f} ms too soon for rate_hz = {config.rate_hz:g}: send "
                "less often, or raise rate_hz or burst"
            )
            return Failure("refused", Reason.OVER_RATE, detail)
        source.next_ns = max(source.next_ns, now_ns) + period_ns
        job.ticket = job.ticket._replace(turn_ns=now_ns + max(0, round(early_ns)))
        self._sources[job.id.client] = source
        source.jobs[job.id] = job
        self._changed(+1)
        return None

    def replace(self, old: Job, new: Job) -> None:
        """The new job takes the old one's turn, and so costs its source nothing."""
        source = self._sources[old.id.client]
        del source.jobs[old.id]
        new.ticket = new.ticket._replace(turn_ns=old.ticket.turn_ns)
        source.jobs[new.id], source.heard_ns = new, new.ticket.arrived_ns
        self._changed(0)

    def remove(self, job: Job, terms: Terms) -> None:
        source = self._sources[job.id.client]
        del source.jobs[job.id]
        if not source.jobs and not terms.config.critical:
            del self._sources[job.id.client]
        self._changed(-1)

    def reset_pace(self) -> None:
        """For new terms, under which the old pace means nothing."""
        self._sources = {client: source for client, source in self._sources.items() if source.jobs}
        for source in self._sources.values():
            source.next_ns = 0

    def _source_for(self, client: str, terms: Terms, now_ns: int) -> _Source | None:
        config = terms.config
        if client in self._sources:
            return self._sources[client]
        if not config.critical or len(self._sources) < config.sources:
            return _Source()
        name, quietest = min(self._sources.items(), key=lambda item: item[1].heard_ns)
        if quietest.jobs or now_ns - quietest.heard_ns < _SILENT_PERIODS * config.period_ms * 1e6:
            return None
        self._sources[client] = self._sources.pop(name)  # with its pace, or renaming would beat it
        return quietest

    def _changed(self, by: int) -> None:
        self._length += by
        heads = (source.head for source in self._sources.values() if source.jobs)
        self.head = min(heads, key=lambda job: job.ticket.turn_ns, default=None)
