"""The client for programs without asyncio: `Client`, on an event loop in a thread of its own.

A job is `Client`'s own coroutine, started on the caller's thread. On the local socket its channel
blocks, so it ends there too. Through a broker it moves to the loop's thread.
"""

import asyncio
import contextlib
import functools
import queue
import ssl
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypedDict, TypeVar

import numpy.typing as npt

from schedd.client.asynchronous import Client
from schedd.client.connections import ConnectionPool
from schedd.client.holds import Hold
from schedd.client.request import Channel
from schedd.client.results import Unavailable
from schedd.compat import Self, Unpack, new_event_loop
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId
from schedd.system.forks import after_fork
from schedd.tensors import Array

Value = TypeVar("Value")
Params = ParamSpec("Params")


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
    doorbells: bool


def _blocking(
    method: Callable[Concatenate[Client, Params], Coroutine[Any, Any, Value]],
) -> Callable[Concatenate["BlockingClient", Params], Value]:
    @functools.wraps(method)
    def run(self: "BlockingClient", /, *args: Params.args, **kwargs: Params.kwargs) -> Value:
        job = method(self._client, *args, **kwargs)
        try:
            job.send(None)
        except StopIteration as returned:
            return returned.value  # type: ignore[no-any-return]
        return self._wait(job)

    return run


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
        if self._pool:
            self._pool.close()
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

    def set_mode(self, name: str, timeout_s: float | None = None) -> Status:
        return self._wait(self._client.set_mode(name, timeout_s))

    def shared_array(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        return self._client.shared_array(shape, dtype)

    infer = _blocking(Client.infer)
    infer_image = _blocking(Client.infer_image)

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
    ) -> Iterator[Hold]:
        held = self._client.hold(workload, deadline_ms=deadline_ms, timeout_s=timeout_s)
        hold = self._wait(held.__aenter__())
        try:
            yield hold
        finally:
            try:
                hold._end()  # here, so that a warning names the caller's line
            finally:
                self._wait(held.__aexit__(None, None, None))

    async def _acquire_on_loop(self, give_up: float) -> Channel:
        await asyncio.sleep(0)  # the job's first suspension, after which the loop runs it
        return await self._client._session.acquire(give_up)

    def _begin(self) -> None:
        client = self._client
        self._pool = client._socket and ConnectionPool(client._socket, client._session, self._wait)
        client._acquire = self._pool.acquire if self._pool else self._acquire_on_loop
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
                self._thread.start()
            return self._loop

    def _wait(self, coroutine: Coroutine[Any, Any, Value]) -> Value:
        """`run_coroutine_threadsafe` does the same, but its future is slow to wait on."""
        loop = self._loop or self._get_loop()
        if loop.is_closed():
            coroutine.close()
            raise Unavailable("the client is closed")
        tasks: list[asyncio.Task[Value]] = []
        ended: queue.SimpleQueue[asyncio.Task[Value]] = queue.SimpleQueue()

        def start() -> None:
            tasks.append(loop.create_task(coroutine))
            tasks[0].add_done_callback(ended.put)

        def cancel() -> None:
            tasks[0].cancel()
            tasks[0].add_done_callback(ended.put)  # the first may have been taken already

        loop.call_soon_threadsafe(start)
        try:
            task = ended.get()
        except BaseException:  # Ctrl-C: the job must be over before the caller reuses its inputs
            loop.call_soon_threadsafe(cancel)
            ended.get()
            raise
        return task.result()
