"""A client of schedd, through one transport, as critical sender or as background load."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from schedd.client import Client, JobExpired, JobRefused, Result, Unavailable
from schedd.errors import ScheddError
from schedd.protocol.messages import Timing
from schedd.protocol.status import WorkloadStatus
from schedd.tensors import Arrays
from schedd.trials.bench.sender import DIFFERENT_INPUTS, Latencies, Sender, varied_inputs
from schedd.trials.daemon import TrialDaemon
from schedd.trials.remote import Remote
from schedd.trials.traffic import share

TIMEOUT_S, _LOAD_TIMEOUT_S = 10, 120
_Errors = tuple[type[Exception], ...]


class Served(Sender, contextlib.AsyncExitStack):
    client: Client

    def __init__(self) -> None:
        super().__init__()
        self._loops: list[asyncio.Task[None]] = []
        self.finished: list[float] = []
        self._busy = False
        self._unchecked: list[tuple[tuple[str, int], Result]] = []
        self._first_results: dict[tuple[str, int], list[bytes]] = {}

    async def connect(
        self, url: str, node: str, name: str | None, most_s: int = TIMEOUT_S, rings: bool = True
    ) -> None:
        client = Client(url, node=node, name=name, timeout_s=most_s, doorbells=rings)
        self.client = await self.enter_async_context(client)
        await self.client.wait_ready()

    async def prepare(
        self,
        workload: str,
        different: int = DIFFERENT_INPUTS,
        name: str = "",
        inputs: Sequence[Arrays] = (),
    ) -> None:
        """Frames lie in shared memory beforehand, as a camera's do."""
        client = self.client
        declared = (await client.wait_ready()).workloads[workload]
        inputs = inputs or varied_inputs(declared.signature, different)
        frames = [share(client, each) for each in inputs]

        async def job(number: int) -> Timing:
            result = await client.infer(workload, frames[number % different], encoding="shm")
            if not self._busy:
                self._unchecked.append(((workload, number % different), result))
            return result.timing

        self.jobs[name or workload] = job

    async def prepare_steps(self, workload: str) -> None:
        """A control loop's observations are ordinary arrays."""
        client = self.client
        observations = varied_inputs((await client.wait_ready()).workloads[workload].signature)

        async def job(number: int) -> Timing:
            return (await client.infer(workload, observations[number % DIFFERENT_INPUTS])).timing

        self.jobs[workload] = job

    async def prepare_generation(self, name: str, workload: str, params: Mapping[str, Any]) -> None:
        async def job(_: int) -> None:
            async for _part in self.client.stream(workload, **params):
                pass

        self.jobs[name] = job

    async def wait_attached(self, program: str) -> None:
        try:
            await self.client.wait_for(lambda status: bool(status.workloads[program].attached))
        except Unavailable:
            raise ScheddError("the daemon did not take it up") from None

    async def status(self, workload: str) -> WorkloadStatus | None:
        """As the daemon states it now, but armed only if this client rings."""
        served = status.workloads[workload] if (status := self.client.status) else None
        return served and replace(served, armed=served.armed and self.client.doorbells)

    async def play(self, name: str, dues: Sequence[float], skip: int = 0) -> Latencies:
        self._unchecked.clear()
        latencies = await super().play(name, dues, skip)
        for key, result in self._unchecked:
            values = [array.tobytes() for array in result.values()]
            latencies.differing += self._first_results.setdefault(key, values) != values
        return latencies

    async def start(self, names: Sequence[str], in_flight: int, retried: _Errors = ()) -> None:
        """Keeps them busy until `stop`, which raises any error that is not `retried`."""

        async def repeat(name: str, number: int) -> None:
            while self._busy:
                try:
                    await self.jobs[name](number := number + 1)
                    self.finished.append(time.monotonic())
                except retried:
                    await asyncio.sleep(0.01)

        self._busy, self.finished = True, []
        self._loops = [
            asyncio.create_task(repeat(name, first)) for name in names for first in range(in_flight)
        ]

    async def stop(self) -> list[float]:
        """When each job ended."""
        self._busy = False
        await asyncio.gather(*self._loops)
        return self.finished


class Throughput:
    jobs_per_s = 0.0  # filled in when the load ends


@contextlib.contextmanager
def closed_loop(
    daemon: TrialDaemon,
    workload: str,
    inputs: Sequence[Arrays] = (),
    stream: Mapping[str, Any] | None = None,
) -> Iterator[Throughput]:
    """Keeps the workload busy through `shm`, from another process. One job runs, and one waits.

    `inputs` are for two jobs, in place of made-up ones. `stream` is the job, if it streams.
    """
    throughput = Throughput()
    with served() as load:
        load.tell("connect", daemon.url, daemon.node, None, _LOAD_TIMEOUT_S)
        if stream is None:
            load.tell("prepare", workload, 2, "", inputs)
        else:
            load.tell("prepare_generation", workload, workload, stream)
        load.ask("start", [workload], 2, (JobRefused, JobExpired), timeout_s=2 * _LOAD_TIMEOUT_S)
        yield throughput
        finished = load.ask("stop", timeout_s=2 * _LOAD_TIMEOUT_S)
    during = finished[:-2] if len(finished) > 3 else finished  # two ended after the stop
    if len(during) > 1:
        throughput.jobs_per_s = (len(during) - 1) / (during[-1] - during[0])


def served() -> Remote:
    return Remote(f"{__name__}:Served")
