"""What a job's way in and out adds to its latency, for each way."""

import statistics
from collections import deque
from collections.abc import Mapping
from typing import Literal, TypeAlias

from schedd.admission.bandwidth import SourcedValue

Way: TypeAlias = Literal["socket", "mqtt"]
Overheads: TypeAlias = Mapping[Way, SourcedValue]  # in ms
ASSUMED: Overheads = {"socket": SourcedValue(1, "assumed"), "mqtt": SourcedValue(3, "assumed")}
BY: Mapping[Way, str] = {"socket": "on the socket", "mqtt": "over MQTT"}
_REMEMBERED_JOBS = 21


class Arrivals:
    """How a workload's latest jobs came, and how long each took from its send to its queue."""

    def __init__(self) -> None:
        # It starts full, so that one slow first job is not the median.
        self._jobs = deque[tuple[Way, float]]([("socket", 0)] * _REMEMBERED_JOBS, _REMEMBERED_JOBS)
        self.add = self._jobs.append

    @property
    def slowest_way(self) -> Way:
        return "mqtt" if any(way == "mqtt" for way, _ in self._jobs) else "socket"

    @property
    def typical_ms(self) -> float:
        return statistics.median(ms for _, ms in self._jobs)
