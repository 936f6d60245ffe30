"""The client for programs without asyncio: `Client`, on an event loop in a thread of its own.

On the local socket a job skips that thread: the caller's own sends it and waits for it.
"""

import asyncio
import contextlib
import queue
import ssl
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack

import numpy.typing as npt
import uvloop

from schedd.client.asynchronous import Client
from schedd.client.calls import Call, CallArgs, Encoding
from schedd.client.connections import ConnectionPool
from schedd.client.forks import after_fork
from schedd.client.results import Result
from schedd.client.session import Reply
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Bytes
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId
from schedd.tensors import Array

Value = TypeVar("Value")


class _Options(TypedDict, total=False):
    node: str | None
    name: str | None
    timeout_s: float
    window: int
    qos: Literal[0, 1]
    username: str | None
    password: str | None
    tls: ssl.SSLContext | None
    on_reply: Callable[[JobId], None] | None


class BlockingClient:
    """Takes `Client`'s arguments, and has its methods. Use it in `with`, from any thread."""

    def __init__(self, url: str | None = None, **options: Unpack[_Options]) -> None:
        self._client = client = Client(url, **options)
        self.node, self.name = client.node, client.name
        self._begin()
        after_fork(self, BlockingClient._begin)  # threads do not survive one

    def __enter__(self) -> Self:
        self._begin()
        self._wait(self._client.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        if self._lines:
            self._lines.close()
        loop = self._get_loop()
        self._wait(self._client.__aexit__())
        self._wait(loop.shutdown_asyncgens())
        loop.call_soon_threadsafe(loop.stop)
        self._thread.join()
        loop.close()

    @property
    def status(self) -> Status | None:
        return self._client.status

    @property
    def peer_pid(self) -> int | None:
        return self._client.peer_pid

    def wait_ready(self, timeout_s: float | None = None) -> Status:
        return self._wait(self._client.wait_ready(timeout_s))

    def wait_for(
        self, condition: Callable[[Status], bool], timeout_s: float | None = None
    ) -> Status:
        return self._wait(self._client.wait_for(condition, timeout_s))

    def shared_array(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        return self._client.shared_array(shape, dtype)

    def infer(
        self,
        workload: str,
        inputs: Mapping[str, npt.ArrayLike] = {},
        /,
        *,
        deadline_ms: float | None = None,
        timeout_s: float | None = None,
        encoding: Encoding | None = None,
        reset: bool = False,
        **named_inputs: npt.ArrayLike,
    ) -> Result:
        wish = CallArgs(workload, {**inputs, **named_inputs}, deadline_ms, reset, encoding)
        return self._run(wish, timeout_s or self._client.timeout_s)

    def infer_image(
        self,
        workload: str,
        file: Bytes | memoryview,
        /,
        *,
        deadline_ms: float | None = None,
        timeout_s: float | None = None,
        reset: bool = False,
    ) -> Result:
        wish = CallArgs(workload, {}, deadline_ms, reset, "image", file=file)
        return self._run(wish, timeout_s or self._client.timeout_s)

    def stream(
        self, workload: str, inputs: Mapping[str, Any] = {}, /, **keywords: Any
    ) -> Generator[dict[str, Any], None, None]:
        parts = self._client.stream(workload, inputs, **keywords)
        try:
            while True:
                try:
                    yield self._wait(parts.__anext__())
                except StopAsyncIteration:
                    return
        finally:
            if self._loop and not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(parts.aclose(), self._loop)

    @contextlib.contextmanager
    def hold(
        self, workload: str, *, deadline_ms: float | None = None, timeout_s: float | None = None
    ) -> Iterator[Grant]:
        held = self._client.hold(workload, deadline_ms=deadline_ms, timeout_s=timeout_s)
        grant = self._wait(held.__aenter__())
        try:
            yield grant
        finally:
            self._wait(held.__aexit__(None, None, None))

    def _run(self, wish: CallArgs, timeout_s: float) -> Result:
        """The call is made and ended on this thread, so it is over even if Ctrl-C ends the wait."""
        session, calls = self._client._session, self._client._calls
        if not session.serving:
            self._wait(session.wait_for_room(timeout_s, wish.began))
        exchange = self._lines.exchange if self._lines else self._exchange_on_loop
        with calls.make(wish, session.status, session.pooled) as call:
            return calls.read_whole(call, *exchange(call, timeout_s, wish.began))

    def _exchange_on_loop(self, call: Call, timeout_s: float, began: float) -> Reply:
        async def exchange() -> Reply:
            await session.wait_for_room(timeout_s, began)
            return await session.exchange(call, timeout_s, began)

        session = self._client._session
        return self._wait(exchange())

    def _begin(self) -> None:
        way = self._client._socket
        self._lines = way and ConnectionPool(way, self._client._session)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = uvloop.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
                self._thread.start()
            return self._loop

    def _wait(self, coroutine: Coroutine[Any, Any, Value]) -> Value:
        """`run_coroutine_threadsafe` does the same, but its future is slow to wait on."""
        loop = self._loop or self._get_loop()
        tasks: list[asyncio.Task[Value]] = []
        ended: queue.SimpleQueue[asyncio.Task[Value]] = queue.SimpleQueue()

        def start() -> None:
            tasks.append(loop.create_task(coroutine))
            tasks[0].add_done_callback(ended.put)

        loop.call_soon_threadsafe(start)
        try:
            task = ended.get()
        except BaseException:  # Ctrl-C
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            raise
        return task.result()
