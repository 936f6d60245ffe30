"""A streaming job's parts, as `async for` takes them."""

import time
import weakref
from collections.abc import AsyncGenerator
from typing import Any, TypeAlias

import msgspec

from schedd.client.calls import CallArgs, RequestCodec
from schedd.client.results import JobError, Unavailable
from schedd.client.session import Session
from schedd.protocol.messages import Success, Timing

Parts: TypeAlias = AsyncGenerator[dict[str, Any], None]


class Stream:
    """The job is sent when the first part is asked for. Leaving the loop early cancels it."""

    def __init__(
        self, session: Session, calls: RequestCodec, wish: CallArgs, timeout_s: float
    ) -> None:
        self._ended: list[Timing] = []
        parts = _parts(session, calls, wish, timeout_s, self._ended)
        self._held: Parts | None = parts
        self._parts = weakref.ref(parts)

    @property
    def timing(self) -> Timing | None:
        """None until the last part has been taken."""
        return self._ended[0] if self._ended else None

    def __aiter__(self) -> Parts:
        # The loop gets the only reference, so asyncio closes the generator when the loop is left.
        parts, self._held = self._parts(), None
        if parts is None:
            raise RuntimeError("a stream can be read once")
        return parts

    async def __anext__(self) -> dict[str, Any]:
        if parts := self._parts():
            return await anext(parts)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        if parts := self._parts():
            await parts.aclose()


async def _parts(
    session: Session, calls: RequestCodec, wish: CallArgs, timeout_s: float, ended: list[Timing]
) -> Parts:
    jobs = calls.all_jobs(wish.workload)
    status = await session.until(lambda _: session.serving, timeout_s)
    if (served := status.workloads.get(wish.workload)) and served.streams and not session.pooled:
        await session.until(lambda _: session.way.guard(jobs), timeout_s)
    await session.wait_for_room(timeout_s, time.monotonic())
    count, has_outcome = 0, False
    with calls.make(wish, session.status, session.pooled) as call:
        try:
            inbox = session.open(call)
            while True:
                reply = calls.read(call, *await session.receive(inbox, timeout_s, time.monotonic()))
                if isinstance(reply, Success):
                    has_outcome = True
                    break
                if reply.index > count:
                    raise Unavailable(
                        f"part {count} was lost on its way: part {reply.index} came next"
                    )
                if reply.index == count:  # at QoS 1 one may come twice
                    count += 1
                    yield msgspec.json.decode(reply.outputs)
        except JobError:
            has_outcome = True
            raise
        finally:
            session.forget(call.job)
            if not has_outcome:
                session.cancel(call.job)
    if reply.timing.parts != count:
        raise Unavailable(f"{count} parts came, of {reply.timing.parts}: the rest were lost")
    ended.append(reply.timing)
