"""Makes a route's messages into a job, and runs it."""

import functools
import time
from collections.abc import Mapping
from typing import Any

from schedd.bridges.ros2 import inputs, outputs
from schedd.bridges.ros2.config import Route
from schedd.bridges.ros2.inbox import Sample
from schedd.bridges.ros2.values import Misfit
from schedd.bridges.sharing import Sharing
from schedd.bridges.upstream import Workloads, refused
from schedd.client import BlockingClient, JobError, JobExpired, JobRefused, Result, Unavailable
from schedd.errors import suggest
from schedd.protocol.inputs import may_be_left_out
from schedd.protocol.messages import Reason
from schedd.protocol.status import WorkloadStatus
from schedd.signature import Signature
from schedd.tensors import Array, TensorSpec


class Jobs:
    """One at a time, so each input needs one buffer. With `shares`, that is shared memory."""

    def __init__(self, route: Route, client: BlockingClient, *, shares: bool) -> None:
        self._route, self._client, self.sharing = route, client, Sharing(works=shares)
        self._workloads = Workloads(client)
        self._served: WorkloadStatus | None = None
        self._signatures: dict[str, Signature] = {}
        self._buffers: dict[str, Array] = {}
        self._written: dict[str, tuple[Sample, Any]] = {}
        self._resets = True  # a state is not taken over from an earlier run

    def why_unserved(self) -> str | None:
        try:
            self._check(self._workloads.answering(self._route.workload))
        except (Unavailable, JobError) as error:
            return str(getattr(error, "detail", error))
        return None

    def run(self, samples: Mapping[str, Sample]) -> Result:
        """Raises JobError or Unavailable."""
        route, served = self._route, self._workloads.answering(self._route.workload)
        if served is not self._served:
            self._check(served)
            self._signatures = {name: served.signature.only(name) for name in route.inputs}
            self._served, self._written = served, {}
        given = {name: self._value(name, sample, served) for name, sample in samples.items()}
        trigger = samples[route.trigger]
        start_s = (route.deadline_from == "stamp" and trigger.taken_s) or trigger.arrived_s
        deadline_ms = min(filter(None, (route.deadline_ms, served.deadline_ms)), default=0)
        left_ms = deadline_ms - (time.monotonic() - start_s) * 1e3 if deadline_ms else None
        try:
            if left_ms is not None and left_ms <= 0:
                raise JobExpired("expired", Reason.DEADLINE, f"its {deadline_ms:g} ms had passed")
            result = self._infer(given, left_ms, reset=self._resets and served.stateful)
        except JobError as error:
            age_ms = (trigger.arrived_s - start_s) * 1e3
            if error.reason in (Reason.DEADLINE, Reason.TOO_LATE) and age_ms > deadline_ms / 2:
                error.detail += (
                    f"; the stamp was {age_ms:.0f} ms old on arrival: raise deadline_ms, or add "
                    'deadline_from = "arrival" to the route'
                )
            raise
        self._resets = False
        return result

    def _infer(self, given: Mapping[str, Any], left_ms: float | None, *, reset: bool) -> Result:
        workload = self._route.workload
        send = functools.partial(
            self._client.infer, workload, given, deadline_ms=left_ms, reset=reset
        )
        with self.sharing.attempt(given) as encoding:
            return send(encoding=encoding)
        with self.sharing.retry() as copied:
            result = send(encoding=copied)
        self._buffers, self._written = {}, {}
        return result

    def _check(self, served: WorkloadStatus) -> None:
        route, name = self._route, self._route.workload
        wanted = [key for pair in route.outputs.items() for key in outputs.needed(*pair)]
        for kind, keys, known in (
            ("input", route.inputs, served.inputs),
            ("output", wanted, served.outputs),
        ):
            for key in (key for key in keys if key not in known):
                raise _bad_input(f"{name} has no {kind} {key!r}; {suggest(key, known)}")
        for key in served.inputs:
            if key not in route.inputs and not may_be_left_out(key, served.signature):
                raise _bad_input(f"{name} also takes the input {key!r}: give it a topic")
        raw = (key for key, source in route.inputs.items() if source.type == "Image")
        if any(_frames_of(key, served) for key in raw) and (boxes := route.unscaled_boxes):
            placement = served.signature.placements[0]
            raise _bad_input(
                f'{name} may resize a frame: add placement = "{placement}" to the output '
                f"{boxes!r}, or scale = [1, 1] if its boxes are in the frame's own pixels already"
            )

    def _value(self, name: str, sample: Sample, served: WorkloadStatus) -> Any:
        """A message that serves several jobs is written for the first."""
        if (written := self._written.pop(name, None)) is None or written[0] is not sample:
            source, allocate = self._route.inputs[name], functools.partial(self._allocate, name)
            own, frames = self._signatures[name], _frames_of(name, served)
            try:
                value = inputs.read(sample.content, source, name, own, allocate, frames)
            except Misfit as error:
                raise _bad_input(f"input {name!r} from {source.topic}: {error}") from None
            written = sample, value
        self._written[name] = written
        return written[1]

    def _allocate(self, name: str, spec: TensorSpec) -> Array:
        """Only for a shape that the input takes, so the workload's largest bounds it."""
        if name not in self._buffers or self._buffers[name].size < spec.nbytes:
            if name in self._buffers:
                self.sharing.give_back(self._buffers[name])
            self._buffers[name] = self.sharing.take(self._client, spec.nbytes)
        return spec.view(self._buffers[name], 0)


def _frames_of(name: str, served: WorkloadStatus) -> tuple[TensorSpec, ...]:
    return served.pictures[name].frames if name in served.pictures else ()


def _bad_input(detail: str) -> JobRefused:
    return refused(Reason.BAD_INPUT, detail)
