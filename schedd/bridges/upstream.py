"""A bridge's side of the daemon: what it serves now, and the clients that carry the jobs."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from schedd.bridges.sharing import SHARED_FROM_BYTES, Sharing, is_shared
from schedd.client import BlockingClient, Client, JobRefused, Result, Unavailable
from schedd.compat import Self
from schedd.errors import suggest
from schedd.protocol.messages import Reason
from schedd.protocol.status import Status, WorkloadStatus
from schedd.tensors import Array, total_bytes, total_values
from schedd.transport.addresses import UNIX, broker_address, group_of

log = logging.getLogger(__name__)
MAX_CALLERS = 64  # for each workload. The daemon has 256 connections for all of its clients.
_CONNECTED_SPARES = 4
_MIB = 1 << 20
_BYTES_PER_VALUE = 32  # a float64 as indented JSON
_SPARE_BYTES = 32 * _MIB  # for files, for what is left out, and to name a wrong shape as such


def refused(reason: Reason, detail: str) -> JobRefused:
    return JobRefused("refused", reason, detail)


def most_bytes(served: WorkloadStatus) -> int:
    """That a request for this workload may take, in any protocol."""
    room = served.signature.room
    return min(total_values(room) * _BYTES_PER_VALUE, total_bytes(room) + 256 * _MIB) + _SPARE_BYTES


def warn(text: str) -> None:
    """Once a minute at most, as clients try again and again."""
    _log_once(text, time.monotonic() // 60)


@functools.lru_cache
def _log_once(text: str, minute: float) -> None:
    log.warning("%s", text)


class Caller:
    """One client name at one workload, and so one source and one state.

    It has a connection of its own, so that no job waits behind another workload's large frames.
    """

    def __init__(self, workload: str, new_client: Callable[[], Client], is_local: bool) -> None:
        self.workload = workload
        self._sharing = Sharing(works=is_local)
        self._new_client = new_client
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        self._resets = False

    def reset(self) -> None:
        """Until a step has counted: one that fails leaves the old state in place."""
        self._resets = True

    @contextlib.contextmanager
    def buffer(self, nbytes: int) -> Iterator[Array]:
        """Bytes for the inputs of one job, which `infer` then need not copy."""
        client = self._client
        buffer = self._sharing.take(client, nbytes)
        try:
            yield buffer[:nbytes]
        finally:
            if client is self._client:
                self._sharing.give_back(buffer)

    async def infer(self, inputs: Mapping[str, Any], **options: Any) -> Result:
        client, sharing, result = self._client or await self._connect(), self._sharing, None
        with contextlib.ExitStack() as buffers:
            inputs = {name: self._shared(value, buffers) for name, value in inputs.items()}
            options["reset"] = self._resets
            with sharing.attempt(inputs) as encoding:
                result = await client.infer(self.workload, inputs, encoding=encoding, **options)
            if result is None:
                with sharing.retry() as copied:
                    result = await client.infer(self.workload, inputs, encoding=copied, **options)
                why = f"shared memory did not work: {sharing.problem}"
                warn(f"{self.workload}: copying its inputs, as {why}")
        self._resets = False
        return result

    def disconnect(self) -> Awaitable[None]:
        """From this call on, a job would connect anew."""
        client, self._client = self._client, None
        self._sharing.forget()
        return asyncio.shield(client.__aexit__() if client else asyncio.sleep(0))

    def _shared(self, value: Any, buffers: contextlib.ExitStack) -> Any:
        """A large array is copied once, and then read in place."""
        is_large = isinstance(value, np.ndarray) and value.nbytes >= SHARED_FROM_BYTES
        if not is_large or value.dtype.hasobject or is_shared(value):
            return value
        if not is_shared(buffer := buffers.enter_context(self.buffer(value.nbytes))):
            return value
        (array := buffer.view(value.dtype).reshape(value.shape))[...] = value
        return array

    async def _connect(self) -> Client:
        async with self._connecting, contextlib.AsyncExitStack() as unless_kept:
            if not self._client:
                client = self._new_client()
                unless_kept.push_async_exit(client)
                self._client = await client.__aenter__()
                unless_kept.pop_all()
            return self._client


class Workloads:
    """What the daemon serves now, by the status that `watcher` last heard."""

    def __init__(self, watcher: Client | BlockingClient) -> None:
        self._watcher = watcher

    @property
    def status(self) -> Status:
        """Raises Unavailable at once: a job that waited for a daemon would be out of date."""
        status = self._watcher.status
        if status is None or status.state in ("starting", "offline"):
            state = status.state if status else "out of reach"
            raise Unavailable(f"node {self._watcher.node!r} is {state}")
        return status

    def workload(self, name: str) -> WorkloadStatus:
        """One that has a model, ready or not."""
        workloads = self.status.workloads
        if (served := workloads.get(name)) is None:
            detail = f"node {self._watcher.node!r} has no workload {name[:80]!r}"
            raise refused(Reason.UNKNOWN_WORKLOAD, f"{detail}; {suggest(name[:80], workloads)}")
        if served.kind == "external":
            detail = f"{name} is an outside program, which takes no jobs"
            raise refused(Reason.UNKNOWN_WORKLOAD, detail)
        return served

    def loaded(self, name: str) -> WorkloadStatus:
        """One that is ready, so that its tensors are known."""
        if not (served := self.workload(name)).ready:
            reason = Reason.NOT_READY if served.partition else Reason.NOT_ADMITTED
            raise refused(reason, f"{name} is not ready: {served.problem or self.status.state}")
        return served

    def answering(self, name: str) -> WorkloadStatus:
        """One that would answer a job now, with a single reply."""
        if (served := self.loaded(name)).streams:
            detail = f"{name} streams, and this protocol has one reply: use schedd's own client"
            raise refused(Reason.BAD_INPUT, detail)
        return served


class Upstream(Workloads):
    """`watcher` sends no jobs. Like every client, it connects again after an outage."""

    _watcher: Client

    def __init__(self, watcher: Client, url: str, new_client: Callable[[str], Client]) -> None:
        super().__init__(watcher)
        self._url, self._new_client = url, new_client
        self._shared: dict[str, Caller] = {}
        self._numbered: defaultdict[str, list[Caller]] = defaultdict(list)
        self._spares: defaultdict[str, list[Caller]] = defaultdict(list)
        self._group: int | None = None
        self.socket_group()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for callers in (self._shared.values(), *self._numbered.values()):
            await asyncio.gather(*(caller.disconnect() for caller in callers))

    async def until_started(self) -> None:
        while True:
            with contextlib.suppress(Unavailable):
                await self._watcher.wait_for(lambda now: now.state not in ("starting", "offline"))
                return

    def socket_group(self) -> int | None:
        """The group that may use the daemon's socket. While that is gone, the one that could."""
        status, path = self._watcher.status, None
        if self._url.startswith(UNIX) or broker_address(self._url).is_loopback:
            given = self._url.startswith(UNIX) and self._url != UNIX
            path = self._url if given else status and status.socket
        with contextlib.suppress(OSError):
            if path:
                self._group = group_of(Path(path.removeprefix(UNIX)))
        return self._group

    def shared_caller(self, workload: str) -> Caller:
        """For jobs that have no state. Together they are one source."""
        if workload not in self._shared:
            self._shared[workload] = self._new_caller(workload, 0)
        return self._shared[workload]

    def has_caller(self, workload: str) -> bool:
        return bool(self._spares[workload]) or len(self._numbered[workload]) < MAX_CALLERS

    def borrow_caller(self, workload: str) -> Caller:
        """One that nobody else has, and whose state starts afresh.

        It is the last that was given back, whose place among the daemon's states and sources is
        the likeliest to be there still. Taking that over evicts nobody.
        """
        if not self.has_caller(workload):
            detail = f"{workload} has {MAX_CALLERS} sequences or connections open: end one"
            raise refused(Reason.TOO_MANY_SOURCES, detail)
        made, spares = self._numbered[workload], self._spares[workload]
        if not spares:
            made.append(self._new_caller(workload, len(made)))
            spares.append(made[-1])
        spares[-1].reset()
        return spares.pop()

    async def give_back(self, caller: Caller) -> None:
        (spares := self._spares[caller.workload]).append(caller)
        if len(spares) > _CONNECTED_SPARES:
            await spares[-_CONNECTED_SPARES - 1].disconnect()

    def _new_caller(self, workload: str, number: int) -> Caller:
        name = f"{self._watcher.name[:60]}-{number + 1}" if number else self._watcher.name
        return Caller(
            workload, functools.partial(self._new_client, name), self._url.startswith(UNIX)
        )
