"""The asyncio client."""

import contextlib
import os
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from schedd.client import modes, values
from schedd.client.calls import CallArgs, Encoding, RequestCodec
from schedd.client.holds import Hold
from schedd.client.request import Acquire, Request
from schedd.client.results import Result, Unavailable
from schedd.client.session import Session
from schedd.client.shared import SharedTensors
from schedd.client.streams import Stream
from schedd.client.transports import MqttTransport, Transport, UnixTransport
from schedd.client.values import File, Value
from schedd.compat import Self
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Success
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId
from schedd.system.descriptors import reserve_descriptors
from schedd.system.forks import after_fork
from schedd.tensors import Array, TensorSpec
from schedd.transport.addresses import (
    DEFAULT_BROKER,
    UNIX,
    broker_address,
    check_name,
    default_node,
)
from schedd.transport.credentials import Broker

_FIRST_CONTACT_S = 1


class Client:
    """Use it in `async with`. It connects in the background, and again after an outage.

    `node` is the config's, `name` is the `<client>` level of this client's topics, and `window`
    bounds the jobs in flight: further calls wait, within their timeout. `on_reply` hears of every
    outcome that comes, whether or not a call still waits for it. Without `doorbells`, every job
    goes through the daemon.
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
        doorbells: bool = True,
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
        self.doorbells = doorbells and not self._broker
        reserve_descriptors()  # each job in flight may open one
        self._shared = SharedTensors(self.node, self.name, proves=self._broker is not None)
        self._codec = RequestCodec(self.node, self.name, self._shared)
        self._session = self._new_session()
        self._acquire: Acquire | None = None  # `BlockingClient`'s, for jobs that have one reply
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

    async def set_mode(self, name: str, timeout_s: float | None = None) -> Status:
        """Returns once that mode is in force. Raises `JobRefused` if there is none of that name."""
        return await modes.set_mode(self._session, self.name, name, timeout_s or self.timeout_s)

    def shared_array(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        """An array in shared memory. Fill it in place, and leave it be until the call returns."""
        return self._shared.new_array(TensorSpec(np.dtype(dtype).name, tuple(shape)))

    async def infer(
        self,
        workload: str,
        inputs: Mapping[str, Value] = {},
        /,
        *,
        deadline_ms: float | None = None,
        timeout_s: float | None = None,
        encoding: Encoding | None = None,
        reset: bool = False,
        seed: int | None = None,
        **named_inputs: Value,
    ) -> Result:
        """Runs one job. Raises `JobError` for an outcome other than ok, `Unavailable` for none.

        An input is an array, a `str`, or a JPEG, PNG or WAV file as its bytes or its `Path`.
        The encoding is `shm` if an input comes from `shared_array`, and else `tensors`.
        """
        sent_ns, given, job = time.monotonic_ns(), {**inputs, **named_inputs}, None
        if ringer := self._session.ringers.get(workload):  # first, as all else can wait
            is_plain = encoding in (None, "shm") and seed is None and not reset
            job = ringer.enter(
                given if is_plain and (deadline_ms is None or deadline_ms > 0) else None
            )
        timeout_s = timeout_s or self.timeout_s
        args = CallArgs(
            workload, given, deadline_ms, timeout_s, reset, encoding, seed=seed, sent_ns=sent_ns
        )
        request = Request(args, self._codec, self._session, job)
        return Result(await request.outcome(Success, self._acquire))

    async def infer_image(
        self,
        workload: str,
        file: File,
        /,
        *,
        deadline_ms: float | None = None,
        timeout_s: float | None = None,
        reset: bool = False,
        seed: int | None = None,
    ) -> Result:
        """Runs one job on a JPEG or PNG file, which schedd decodes."""
        if workload in self._session.ringers and self.status:  # it may then ring, as an input
            file = values.content_of(file)
            if name := values.input_declaring(file, self.status.workloads.get(workload)):
                return await self.infer(
                    workload,
                    {name: file},
                    deadline_ms=deadline_ms,
                    timeout_s=timeout_s,
                    reset=reset,
                    seed=seed,
                )
        timeout_s = timeout_s or self.timeout_s
        args = CallArgs(workload, {}, deadline_ms, timeout_s, reset, "image", file=file, seed=seed)
        return Result(
            await Request(args, self._codec, self._session).outcome(Success, self._acquire)
        )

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

        The timeout is for each part. `seed` seeds the job, unless the generator takes one itself.
        """
        given, timeout_s = {**inputs, **named_inputs}, timeout_s or self.timeout_s
        args = CallArgs(workload, given, deadline_ms, timeout_s, encoding=encoding, streams=True)
        return Stream(Request(args, self._codec, self._session))

    @contextlib.asynccontextmanager
    async def hold(
        self, workload: str, *, deadline_ms: float | None = None, timeout_s: float | None = None
    ) -> AsyncIterator[Hold]:
        """Waits for an external workload's lease. Less urgent work stays paused in the block.

        A block that outlasts the lease gives a `HoldOverrun` warning.
        """
        args = CallArgs(workload, {}, deadline_ms, timeout_s or self.timeout_s, encoding="hold")
        request = Request(args, self._codec, self._session)
        try:
            hold = Hold(workload, await request.outcome(Grant), args.sent_ns)
            try:
                yield hold
            finally:
                hold._end()
        finally:
            request.release_lease()

    def _new_session(self) -> Session:
        transport: Transport
        self._socket: UnixTransport | None = None
        token = self._codec.token
        if self._broker:
            transport = MqttTransport(self._broker, self.node, self.name, token, self._qos)
        else:
            transport = self._socket = UnixTransport(self._url, self.node)
        return Session(
            transport,
            self.node,
            self.name if self.doorbells else None,
            token,
            self._window,
            self._on_status,
            self._on_reply,
        )

    def _leave_parent(self) -> None:
        """A forked child has job ids, connections and states of its own."""
        parents = self._session
        self._shared.leave_parent()
        self._codec.renew(apart=parents.started)
        self._session = self._new_session()
        self._session.succeed(parents)

    def _on_status(self, status: Status) -> None:
        if self._socket and self._socket.path:
            self._shared.share_like(self._socket.path)
        elif status.socket:
            self._shared.share_like(Path(status.socket.removeprefix(UNIX)))
