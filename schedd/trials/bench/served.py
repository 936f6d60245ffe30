"""A client of schedd, through one transport, as critical sender or as background load."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from schedd.client import Client, Result
from schedd.protocol.messages import Timing
from schedd.trials.bench.sender import DIFFERENT_INPUTS, Latencies, Sender, varied_inputs
from schedd.trials.traffic import share

TIMEOUT_S = 10


class Served(Sender):
    client: Client

    def __init__(self, stack: contextlib.AsyncExitStack) -> None:
        super().__init__()
        self.stack = stack
        self._loops: list[asyncio.Task[None]] = []
        self.finished: list[float] = []
        self._busy = False
        self._unchecked: list[tuple[tuple[str, int], Result]] = []
        self._first_results: dict[tuple[str, int], list[bytes]] = {}

    async def connect(self, url: str, node: str, name: str) -> None:
        client = Client(url, node=node, name=name, timeout_s=TIMEOUT_S)
        self.client = await self.stack.enter_async_context(client)
        await self.client.wait_ready()

    async def prepare(self, workload: str, different: int = DIFFERENT_INPUTS) -> None:
        """Frames lie in shared memory beforehand, as a camera's do."""
        client = self.client
        declared = (await client.wait_ready()).workloads[workload]
        inputs = varied_inputs(declared.signature, different)
        frames = [share(client, each) for each in inputs]

        async def job(number: int) -> Timing:
            result = await client.infer(workload, frames[number % different], encoding="shm")
            if not self._busy:
                self._unchecked.append(((workload, number % different), result))
            return result.timing

        self.jobs[workload] = job

    async def play(self, name: str, dues: Sequence[float], skip: int = 0) -> Latencies:
        self._unchecked.clear()
        latencies = await super().play(name, dues, skip)
        for key, result in self._unchecked:
            values = [array.tobytes() for array in result.values()]
            latencies.differing += self._first_results.setdefault(key, values) != values
        return latencies

    async def start(self, names: Sequence[str], in_flight: int) -> None:
        """Keeps them busy until `stop`."""

        async def repeat(name: str, number: int) -> None:
            while self._busy:
                await self.jobs[name](number := number + 1)
                self.finished.append(time.monotonic())

        self._busy, self.finished = True, []
        self._loops = [
            asyncio.create_task(repeat(name, first)) for name in names for first in range(in_flight)
        ]

    async def stop(self) -> list[float]:
        """When each job ended."""
        self._busy = False
        await asyncio.gather(*self._loops)
        return self.finished


@contextlib.asynccontextmanager
async def served() -> AsyncIterator[Served]:
    async with contextlib.AsyncExitStack() as stack:
        yield Served(stack)
