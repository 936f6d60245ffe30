"""Decides when a lost worker is replaced, and which of its models to quarantine. Pure.

No client can get a model quarantined for good: it is tried again after a back-off. The one
exception is a background model beside a critical one, whose worker its return would restart.
"""

import math
from collections.abc import Collection, Set
from dataclasses import dataclass, field

from schedd.config.schema import SupervisionConfig

_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = {True: 2.0, False: 30.0}  # by whether a critical model waits for it
_MOST_DOUBLINGS = 5
_HEALTHY_AFTER_S = 60
# Quarantining a lone critical model protects no one, so it is done only if it hardly serves at all.
_LONE_CRITICAL_HEALTHY_AFTER_S = 10


@dataclass
class _Record:
    failures: int = 0
    quarantines: int = 0
    quarantined_at: float | None = None
    co_suspects: set[str] = field(default_factory=set)  # of the failure that quarantined it
    cleared: bool = False  # the failures went on without it


class RestartPolicy:
    def __init__(self, names: Collection[str], rules: SupervisionConfig) -> None:
        self.rules = rules
        self.critical: Set[str] = set()
        self._records = {name: _Record() for name in names}
        self._losses = 0

    @property
    def quarantined(self) -> set[str]:
        return {name for name, record in self._records.items() if record.quarantined_at is not None}

    @property
    def delay_s(self) -> float:
        doubled: float = _FIRST_DELAY_S * 2 ** min(self._losses - 1, 10)
        return min(doubled, _LONGEST_DELAY_S[bool(self.critical - self.quarantined)])

    def served(self, seconds: float) -> None:
        """A worker lasted this long."""
        enough_s = _LONE_CRITICAL_HEALTHY_AFTER_S if self._lone_critical else _HEALTHY_AFTER_S
        if seconds >= enough_s:
            self._losses = 0
            self._records |= {name: _Record() for name in self._records.keys() - self.quarantined}
            for record in self._records.values():
                record.co_suspects = set()

    def fail(self, suspects: Set[str], now: float) -> str | None:
        """A worker was lost, or did not start. Returns the model that this quarantines, if any."""
        self._losses += 1
        records = self._records
        for name in self.quarantined:
            if records[name].co_suspects & suspects:
                records[name] = _Record(cleared=True)
        for name in suspects:
            records[name].failures += 1
        if all(records[name].failures < self.rules.max_failures for name in suspects):
            return None
        culprit = min(
            suspects,
            key=lambda n: (records[n].cleared, n in self.critical, -records[n].failures, n),
        )
        self.quarantine(culprit, now)
        records[culprit].co_suspects = set(suspects) - {culprit}
        return culprit

    def quarantine(self, name: str, now: float) -> None:
        self._records[name].quarantined_at = now
        self._records[name].quarantines += 1
        self._losses = 1  # its neighbours need not wait

    def backoff_s(self, name: str) -> float:
        if self._lone_critical:
            return self.rules.retry_s
        if name not in self.critical and self.critical:
            return math.inf
        doublings = min(self._records[name].quarantines - 1, _MOST_DOUBLINGS)
        return self.rules.retry_s * (1 << doublings)

    def due(self, now: float) -> list[str]:
        return [
            name
            for name, record in self._records.items()
            if record.quarantined_at is not None
            and now >= record.quarantined_at + self.backoff_s(name)
        ]

    def release(self, name: str) -> None:
        """It keeps its failures, so the next one quarantines it again."""
        self._records[name].quarantined_at = None

    @property
    def _lone_critical(self) -> bool:
        return len(self._records) == 1 and bool(self.critical)
