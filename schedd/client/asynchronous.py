"""The asyncio client."""

import contextlib
import os
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal, Self, TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt

from schedd.addresses import DEFAULT_BROKER, broker_address, check_name, default_node
from schedd.client.results import JobError, JobRefused, Result, Unavailable
from schedd.client.session import Session
from schedd.client.shared import SharedTensors
from schedd.mqtt import Broker
from schedd.protocol import json_encoding, shm_encoding, tensors_encoding
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Options, Reason, Success, boot_id
from schedd.protocol.status import Status
from schedd.protocol.topics import JobId
from schedd.tensors import DTYPES, Array, TensorSpec

Encoding: TypeAlias = Literal["tensors", "shm", "json"]
_FIRST_CONTACT_S = 1


class Client:
    """Use it in `async with`. It connects in the background, and again after an outage.

    `node` is the config's, `name` is the `<client>` level of this client's topics, and `window`
    bounds the jobs in flight: further calls wait, within their timeout.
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
    ) -> None:
        self.node = check_name(node or os.environ.get("SCHEDD_NODE") or default_node())
        self.name = check_name(name or f"client-{secrets.token_hex(4)}")
        self._timeout_s = timeout_s
        url = url or os.environ.get("SCHEDD_BROKER") or DEFAULT_BROKER
        broker = Broker(broker_address(url), username, password, tls)
        if tls and not broker.address.tls:
            raise ValueError("tls is used only with an mqtts:// URL")
        self._session = Session(broker, self.node, self.name, qos, window)
        self._shared = SharedTensors(self.node, self.name)

    async def __aenter__(self) -> Self:
        self._session.start()
        # Or connecting would eat the first job's deadline. A call says so if no one is there.
        with contextlib.suppress(Unavailable):
            async with self._session.within(_FIRST_CONTACT_S):
                await self._session.until(lambda _: True)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
        self._shared.close()

    @property
    def status(self) -> Status | None:
        """The daemon's latest status, if one has come."""
        return self._session.status

    async def wait_ready(self, timeout_s: float | None = None) -> Status:
        async with self._session.within(timeout_s or self._timeout_s):
            return await self._session.until(lambda status: status.state == "ready")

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
        **named_inputs: npt.ArrayLike,
    ) -> Result:
        """Runs one job. Raises `JobError` for an outcome other than ok, `Unavailable` for none.

        The encoding is `shm` if an input comes from `shared_array`, and else `tensors`.
        """
        options = _options(deadline_ms)
        arrays = {name: _as_array(name, v) for name, v in {**inputs, **named_inputs}.items()}
        if encoding is None:
            encoding = "shm" if any(map(self._shared.handle_of, arrays.values())) else "tensors"
        job = self._session.new_job(check_name(workload))
        async with self._session.turn(timeout_s or self._timeout_s):
            if encoding == "shm":
                return Result(await self._infer_shared(job, arrays, options))
            codec = json_encoding if encoding == "json" else tensors_encoding
            reply = await self._session.request(
                job, encoding, codec.encode_request(arrays, options)
            )
            return Result(codec.decode_reply(reply))

    @contextlib.asynccontextmanager
    async def hold(
        self, workload: str, *, deadline_ms: float | None = None, timeout_s: float | None = None
    ) -> AsyncIterator[Grant]:
        """Waits for an external workload's turn, and keeps less urgent work paused in the block."""
        payload = msgspec.json.encode(_options(deadline_ms))
        job = self._session.new_job(check_name(workload))
        refused = False
        try:
            try:
                async with self._session.turn(timeout_s or self._timeout_s):
                    reply = await self._session.request(job, "hold", payload)
            except JobError:
                refused = True
                raise
            yield msgspec.json.decode(reply, type=Grant)
        finally:
            if not refused:  # after a timeout too, since the turn might yet come
                self._session.send(job, "release", b"")

    async def _infer_shared(
        self, job: JobId, arrays: Mapping[str, Array], options: Options
    ) -> Success:
        scratch = self._shared.take_scratch()
        try:
            payload = shm_encoding.encode_request(*self._shared.stage(arrays, scratch), options)
            reply = await self._session.request(job, "shm", payload)
            success = shm_encoding.decode_reply(reply, self.node, self.name)
        except BaseException:
            scratch.remove()  # the job may yet run, and must not write over another's result
            raise
        self._shared.give_back(scratch)
        return success


def _options(deadline_ms: float | None) -> Options:
    deadline_ms = None if deadline_ms is None else float(deadline_ms)
    return Options(deadline_ms=deadline_ms, sent_ns=time.monotonic_ns(), boot_id=boot_id())


def _as_array(name: str, value: npt.ArrayLike) -> Array:
    array = np.asarray(value)
    if (spec := TensorSpec.of(array)).dtype not in DTYPES:
        detail = f"input {name!r}: expected one of {', '.join(DTYPES)}; got {spec}"
        raise JobRefused("refused", Reason.BAD_INPUT, detail)
    return array
