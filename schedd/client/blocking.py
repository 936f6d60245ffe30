"""The client for programs without asyncio: `Client`, on an event loop in a thread of its own."""

import asyncio
import contextlib
import ssl
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypedDict, TypeVar, Unpack

import numpy.typing as npt
import uvloop

from schedd.client.asynchronous import Client
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.status import Status
from schedd.tensors import Array

Arguments = ParamSpec("Arguments")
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


def _blocking(
    method: Callable[Concatenate[Client, Arguments], Coroutine[Any, Any, Value]],
) -> Callable[Concatenate["BlockingClient", Arguments], Value]:
    def call(self: "BlockingClient", /, *a: Arguments.args, **k: Arguments.kwargs) -> Value:
        return self._run(method(self._client, *a, **k))

    call.__doc__ = method.__doc__
    return call


class BlockingClient:
    """Takes `Client`'s arguments. Use it in `with`, from any number of threads."""

    infer = _blocking(Client.infer)

    def __init__(self, url: str | None = None, **options: Unpack[_Options]) -> None:
        self._client = Client(url, **options)

    def __enter__(self) -> Self:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._client.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self._run(self._client.__aexit__())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def status(self) -> Status | None:
        return self._client.status

    def wait_ready(self, timeout_s: float | None = None) -> Status:
        return self._run(self._client.wait_ready(timeout_s))

    def shared_array(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        """See `Client.shared_array`."""
        return self._client.shared_array(shape, dtype)

    @contextlib.contextmanager
    def hold(
        self, workload: str, *, deadline_ms: float | None = None, timeout_s: float | None = None
    ) -> Iterator[Grant]:
        """See `Client.hold`."""
        held = self._client.hold(workload, deadline_ms=deadline_ms, timeout_s=timeout_s)
        grant = self._run(held.__aenter__())
        try:
            yield grant
        finally:
            self._run(held.__aexit__(None, None, None))

    def _run(self, coroutine: Coroutine[Any, Any, Value]) -> Value:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C
