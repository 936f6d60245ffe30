"""The asyncio client."""

import contextlib
import os
import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
import numpy.typing as npt

from schedd.client.calls import CallArgs, Encoding, RequestCodec
from schedd.client.forks import after_fork
from schedd.client.results import JobError, Result, Unavailable
from schedd.client.session import Session
from schedd.client.shared import SharedTensors
from schedd.client.streams import Stream
from schedd.client.transports import MqttTransport, Transport, UnixTransport
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Bytes
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId
from schedd.system.descriptors import reserve_descriptors
from schedd.tensors import Array, TensorSpec
from schedd.transport.addresses import (
    DEFAULT_BROKER,
    UNIX,
    broker_address,
    check_name,
    default_node,
)
from schedd.transport.credentials import Broker

__all__ = ["Client", "Encoding"]
_FIRST_CONTACT_S = 1


class Client:
    """Use it in `async with`. It connects in the background, and again after an outage.

    `node` is the config's, `name` is the `<client>` level of this client's topics, and `window`
    bounds the jobs in flight: further calls wait, within their timeout. `on_reply` hears of every
    outcome that comes, whether or not a call still waits for it.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        node: str | None = None,
        name: str | None = None,
        timeout_s: float = 30,
        window: int = 32,
        qos: Literal[0, 1] = 0,
        username: str | None = None,
        password: str | None = None,
        tls: ssl.SSLContext | None = None,
        on_reply: Callable[[JobId], None] | None = None,
    ) -> None:
        self.node = check_name(node or os.environ.get("SCHEDD_NODE") or default_node())
        self.name = check_name(name or f"client-{secrets.token_hex(4)}")
        self.timeout_s = timeout_s
        self._url = url = url or os.environ.get("SCHEDD_BROKER") or DEFAULT_BROKER
        if tls and not url.lower().startswith("mqtts://"):
            raise ValueError("tls is used only with an mqtts:// URL")
        self._broker: Broker | None = None
        if not url.startswith(UNIX):
            if password is None and username:
                password = os.environ.get("SCHEDD_PASSWORD")
            self._broker = Broker(broker_address(url), username, password, tls)
        self._window, self._qos, self._on_reply = window, qos, on_reply
        reserve_descriptors()  # each job in flight may open one
        self._shared = SharedTensors(self.node, self.name, proves=self._broker is not None)
        self._calls = RequestCodec(self.node, self.name, self._shared)
        self._session = self._new_session()
        after_fork(self, Client._leave_parent)

    async def __aenter__(self) -> Self:
        self._session.start()
        # Or connecting would eat the first job's deadline. A call says so if no one is there.
        with contextlib.suppress(Unavailable):
            await self._session.until(lambda _: True, _FIRST_CONTACT_S)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
        self._shared.close()

    @property
    def status(self) -> Status | None:
        """The daemon's latest status, if one has come."""
        return self._session.status

    @property
    def peer_pid(self) -> int | None:
        """The process at the other end of the local socket, as the kernel tells it."""
        return self._socket.peer_pid if self._socket else None

    async def wait_ready(self, timeout_s: float | None = None) -> Status:
        """On the local socket, that does not depend on the daemon's broker."""

        def is_ready(status: Status) -> bool:
            whole = all(each.ready for each in status.workloads.values() if each.partition)
            if self._socket and status.state == "degraded":
                return whole
            return status.state == "ready"

        return await self.wait_for(is_ready, timeout_s)

    async def wait_for(
        self, condition: Callable[[Status], bool], timeout_s: float | None = None
    ) -> Status:
        return await self._session.until(condition, timeout_s or self.timeout_s)

    def shared_array(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        """An array in shared memory. Fill it in place, and leave it be until the call returns."""
        return self._shared.new_array(TensorSpec(np.dtype(dtype).name, tuple(shape)))

    async def infer(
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
        """Runs one job. Raises `JobError` for an outcome other than ok, `Unavailable` for none.

        The encoding is `shm` if an input comes from `shared_array`, and else `tensors`.
        """
        wish = CallArgs(workload, {**inputs, **named_inputs}, deadline_ms, reset, encoding)
        return await self._run(wish, timeout_s or self.timeout_s)

    async def infer_image(
        self,
        workload: str,
        file: Bytes | memoryview,
        /,
        *,
        deadline_ms: float | None = None,
        timeout_s: float | None = None,
        reset: bool = False,
    ) -> Result:
        """Runs one job on the bytes of a JPEG or PNG file, which the daemon decodes."""
        wish = CallArgs(workload, {}, deadline_ms, reset, "image", file=file)
        return await self._run(wish, timeout_s or self.timeout_s)

    def stream(
        self,
        workload: str,
        inputs: Mapping[str, Any] = {},
        /,
        *,
        deadline_ms: float | None = None,
        timeout_s: float | None = None,
        encoding: Encoding | None = None,
        **named_inputs: Any,
    ) -> Stream:
        """A generator's parts. Inputs that are not its tensors are its parameters.

        The timeout is for each part.
        """
        given = {**inputs, **named_inputs}
        wish = CallArgs(workload, given, deadline_ms, encoding=encoding, streams=True)
        return Stream(self._session, self._calls, wish, timeout_s or self.timeout_s)

    @contextlib.asynccontextmanager
    async def hold(
        self, workload: str, *, deadline_ms: float | None = None, timeout_s: float | None = None
    ) -> AsyncIterator[Grant]:
        """Waits for an external workload's turn, and keeps less urgent work paused in the block."""
        session, timeout_s = self._session, timeout_s or self.timeout_s
        wish = CallArgs(workload, {}, deadline_ms, encoding="hold")
        await session.wait_for_room(timeout_s, wish.began)
        call, refused = self._calls.make(wish, session.status, session.pooled), False
        try:
            try:
                encoding, reply = await session.exchange(call, timeout_s, wish.began)
                if encoding != "hold":
                    self._calls.read(call, encoding, reply)
            except JobError:
                refused = True
                raise
            yield msgspec.json.decode(reply, type=Grant)
        finally:
            if not refused:  # after a timeout too, since the turn might yet come
                session.send(call.job, "release")

    async def _run(self, wish: CallArgs, timeout_s: float) -> Result:
        session, calls = self._session, self._calls
        await session.wait_for_room(timeout_s, wish.began)
        with calls.make(wish, session.status, session.pooled) as call:
            return calls.read_whole(call, *await session.exchange(call, timeout_s, wish.began))

    def _new_session(self) -> Session:
        way: Transport
        self._socket: UnixTransport | None = None
        token = self._calls.token
        if self._broker:
            way = MqttTransport(self._broker, self.node, self.name, token, self._qos)
        else:
            way = self._socket = UnixTransport(self._url, self.node)
        return Session(way, self.node, token, self._window, self._follow, self._on_reply)

    def _leave_parent(self) -> None:
        """A forked child has job ids, connections and states of its own."""
        parents = self._session
        self._shared.leave_parent()
        self._calls.renew(apart=parents.started)
        self._session = self._new_session()
        self._session.succeed(parents)

    def _follow(self, status: Status) -> None:
        if self._socket and self._socket.path:
            self._shared.share_like(self._socket.path)
        elif status.socket:
            self._shared.share_like(Path(status.socket.removeprefix(UNIX)))
