"""One client process of the soak: calls through both transports, and judges each answer."""

import asyncio
import contextlib
import io
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from random import Random
from typing import Any, Literal

import numpy as np
from PIL import Image

from schedd.client import Client, JobError, Result, Unavailable
from schedd.protocol.messages import Reason
from schedd.protocol.topics import JobId
from schedd.tensors import Array
from schedd.trials.soak.models import SHAPE, is_right
from schedd.trials.soak.oracles import RunningSum, version_of
from schedd.trials.soak.report import Counts, Silence, Span
from schedd.trials.soak.workloads import CRITICAL, CRITICAL_HZ, ROLES, Role

Encoding = Literal["json", "tensors", "shm", "image"]
ENCODINGS: tuple[Encoding, ...] = ("json", "tensors", "shm", "image")
_CALLS_AT_ONCE = 4  # through each transport
_AFTER_REFUSAL_S = 0.005
_BY_A_FAULT = (
    Reason.WORKER_LOST,
    Reason.NOT_READY,
    Reason.DRAINING,
    Reason.UNKNOWN_WORKLOAD,
    Reason.STATE_LOST,
)
_HASTY_S = 0.0005, 0.01
_HASTY_JOBS, _HASTY_STEPS, _RESETS = 0.02, 0.2, 0.02  # shares of the calls


class SoakClient:
    roles: Mapping[str, Role] = ROLES
    timeout_s = 90.0  # past the time after which the daemon gives a stuck job up, and says so
    hanging_after_s = 100.0

    def __init__(self, seed: str) -> None:
        self.clients: dict[str, Client] = {}
        self._random = Random(seed)
        self._counts = Counts()
        self._replies: Counter[JobId] = Counter()
        self._loops: list[asyncio.Task[None]] = []
        self._calling = False
        self._sums = defaultdict[tuple[str, str], RunningSum](RunningSum)  # by transport, workload
        self._frames: dict[tuple[str, str], Array] = {}

    async def begin(self) -> None:
        self._calling = True
        sums = [name for name, role in self.roles.items() if role.kind == "sum"]
        others = [name for name in self.roles if name not in (CRITICAL, *sums)]
        for transport in self.clients:
            loops = [self._keep_calling(transport, others, 0) for _ in range(_CALLS_AT_ONCE)]
            loops += [self._keep_calling(transport, [name], 0) for name in sums]
            loops.append(self._keep_calling(transport, [CRITICAL], 1 / CRITICAL_HZ))
            self._loops += map(asyncio.create_task, loops)

    async def finish(self) -> None:
        """Returns when every call has."""
        self._calling = False
        await asyncio.gather(*self._loops)
        self._loops.clear()

    async def right_answers(self) -> int:
        return self._counts.right.total()

    async def counts(self) -> Counts:
        return self._counts

    def note_reply(self, job: JobId) -> None:
        self._replies[job] += 1
        if self._replies[job] > 1:
            self._counts.fault("doubled", f"{job} was answered again")

    async def call(
        self,
        transport: str,
        workload: str,
        encoding: Encoding,
        *,
        reset: bool = False,
        hasty_s: float | None = None,
    ) -> bool:
        """Whether the job was ok. `hasty_s` is a timeout that it may well run into."""
        counts, role, began = self._counts, self.roles[workload], time.monotonic()
        x = np.frombuffer(self._random.randbytes(np.prod(SHAPE).item()), np.uint8).reshape(SHAPE)
        what = f"{workload} by {transport}/{encoding}"
        state = self._sums[transport, workload] if role.kind == "sum" else None
        counts.sent += 1
        try:
            async with asyncio.timeout(self.hanging_after_s):
                options = {"reset": reset, "timeout_s": hasty_s or self.timeout_s}
                result = await self._infer(transport, workload, encoding, x, **options)
            if state:
                right = state.stepped(x, result.timing.step, result["y"], reset=reset)
                counts.steps += right
            elif role.kind == "tuned" and (version := version_of(result["y"], x)) is not None:
                counts.saw_version(version, Span(time.monotonic(), began))
                right = True
            else:
                right = is_right(result, x, role.factor)
        except TimeoutError:
            counts.fault("hanging", f"{what}: the call outlasted its timeout")
        except Unavailable as error:
            if state:
                state.may_have_stepped(x, reset=reset)
            if hasty_s:
                counts.given_up += 1
            else:
                counts.silences.append(
                    Silence(transport, began, time.monotonic(), f"{what}: {error}")
                )
        except JobError as error:
            if state and error.reason == Reason.STATE_LOST:
                state.lose()
            counts.not_ok[error.reason] += 1
            if role.spared or error.reason not in _BY_A_FAULT:
                counts.fault("undeserved", f"{what}: {error}")
        except Exception as error:
            counts.fault("wrong", f"{what}: {error!r}")
        else:
            if right:
                counts.right[f"{transport}/{encoding}"] += 1
                counts.slowest_s = max(counts.slowest_s, time.monotonic() - began)
                return True
            counts.fault("wrong", f"{what}: {dict(result)} does not follow from {x.ravel()}")
        return False

    async def _infer(
        self, transport: str, workload: str, encoding: Encoding, x: Array, **options: Any
    ) -> Result:
        client = self.clients[transport]
        if encoding == "image":
            Image.fromarray(x[0]).save(png := io.BytesIO(), "PNG")
            return await client.infer_image(workload, png.getvalue(), **options)
        if encoding == "shm" and self.roles[workload].kind == "sum":  # it has one call at a time
            if (transport, workload) not in self._frames:
                self._frames[transport, workload] = client.shared_array(SHAPE, np.uint8)
            frame = self._frames[transport, workload]
            frame[:] = x
            try:
                return await client.infer(workload, x=frame, **options)
            finally:
                frame[:] = ~x  # as the next capture would
        return await client.infer(workload, x=x, encoding=encoding, **options)

    async def _keep_calling(self, transport: str, workloads: list[str], gap_s: float) -> None:
        random = self._random
        while self._calling:
            workload, encoding = random.choice(workloads), random.choice(ENCODINGS)
            state = self._sums[transport, workload] if self.roles[workload].kind == "sum" else None
            # Each step without an outcome doubles the states that there may be.
            may_hurry = workload != CRITICAL and (not state or state.is_certain)
            hasty = may_hurry and random.random() < (_HASTY_STEPS if state else _HASTY_JOBS)
            ok = await self.call(
                transport,
                workload,
                encoding,
                reset=bool(state) and random.random() < _RESETS,
                hasty_s=random.uniform(*_HASTY_S) if hasty else None,
            )
            await asyncio.sleep(gap_s or (0 if ok else _AFTER_REFUSAL_S))


@contextlib.asynccontextmanager
async def connected(urls: Mapping[str, str], node: str, seed: str) -> AsyncIterator[SoakClient]:
    caller = SoakClient(seed)
    async with contextlib.AsyncExitStack() as stack:
        for transport, url in urls.items():
            client = Client(url, node=node, on_reply=caller.note_reply)
            caller.clients[transport] = await stack.enter_async_context(client)
            await client.wait_ready()
        yield caller
