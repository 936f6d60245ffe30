"""The daemon's end of the relay: keeps its process running, and passes messages both ways."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable

import msgspec

from schedd.daemon.frontend.context import RequestContext
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.mqtt import relay_messages as kinds
from schedd.daemon.frontend.mqtt.relay_messages import Announcement, RelaySetup, State
from schedd.daemon.frontend.reader import RequestReader, send_within_bounds
from schedd.system import processes
from schedd.transport.frames import Connection, Payload
from schedd.transport.mqtt import PROTOCOL_LIMIT, check_packet
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
_CHECK_S = 2 * kinds.BEAT_S
_SILENCE_S = 20
_START_S = 300  # a board may be booting from slow storage
_RESTART_S = 0.5
_LAST_WORDS_S = 2


class Relay:
    def __init__(
        self,
        setup: RelaySetup,
        intake: RequestHandler,
        on_message: Callable[[str, str, int], RequestContext | None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_message` gets a kind, a topic and the payload's size."""
        self._setup, self._on_message, self._on_change = setup, on_message, on_change
        self._inlet = RequestReader(intake)
        self._connection: Connection | None = None
        self._state = State("not connected yet", PROTOCOL_LIMIT)
        self._skipped: set[str] = set()
        self._heard = self._reading_state = False

    @property
    def problem(self) -> str | None:
        return self._state.problem

    def start(self) -> None:
        self._keeper = asyncio.create_task(self._keep_running())

    async def close(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])

    def skip(self, workloads: set[str]) -> None:
        self._skipped = workloads
        self._tell(kinds.SKIP, workloads)

    def announce(self, news: Announcement) -> None:
        self._tell(kinds.STATUS, news)

    def publish(self, qos: int, topic: str, payload: Payload) -> None:
        check_packet(topic, len(payload), self._state.packet_limit)
        if self._connection:
            send_within_bounds(self._connection, f"{qos}{topic}", payload)

    def _tell(self, kind: str, message: object) -> None:
        if self._connection:
            self._connection.send(kind, msgspec.msgpack.encode(message))

    def _head(self, label: str, size: int) -> Spool | bool:
        self._heard, self._reading_state = True, label == kinds.STATE
        return self._reading_state or self._inlet.head(self._on_message(label[0], label[1:], size))

    def _body(self, payload: Payload) -> None:
        if self._reading_state:
            assert not isinstance(payload, Spool)
            self._note(msgspec.msgpack.decode(payload, type=State))
        else:
            self._inlet.body(payload)

    def _note(self, state: State) -> None:
        if state != self._state:
            self._state = state
            self._on_change()

    async def _keep_running(self) -> None:
        while True:
            try:
                problem = f"the relay to the broker {await self._run_once()}"
            except OSError as error:
                problem = f"the relay to the broker cannot start: {error}"
            log.error("%s; starting another", problem)
            self._note(State(problem, PROTOCOL_LIMIT))
            await asyncio.sleep(_RESTART_S)

    async def _run_once(self) -> str:
        near, far = socket.socketpair()
        with far:
            module = "schedd.daemon.frontend.mqtt.relay_process"
            process = processes.Child(module, str(far.fileno()), fds=[far.fileno()])
        closed = asyncio.Event()
        connection = self._connection = Connection(
            near, self._head, self._body, closed.set, must_wait=self._inlet.must_wait
        )
        try:
            self._tell(kinds.SETUP, self._setup)
            self._tell(kinds.SKIP, self._skipped)
            hung = await self._watch(closed)
        finally:
            self._connection = None
            await connection.flush()
            connection.close()
            self._inlet.break_off()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _LAST_WORDS_S)
            await process.stop(grace_s=1)
        return hung or processes.describe_exit(await process.wait())

    async def _watch(self, closed: asyncio.Event) -> str | None:
        """Returns when the relay has ended, or else with how it hangs."""
        self._heard, allowed_s, silent_s = False, _START_S, 0
        while silent_s < allowed_s:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_S):
                    await closed.wait()
                    return None
            silent_s += _CHECK_S
            if self._heard:
                self._heard, allowed_s, silent_s = False, _SILENCE_S, 0
        return f"gave no sign of life for {silent_s} s"
