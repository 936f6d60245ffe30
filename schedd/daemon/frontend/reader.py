"""What the local socket's connections and the relay's have in common."""

import logging
import time

from schedd.daemon.frontend.context import RequestContext
from schedd.daemon.frontend.handler import RequestHandler
from schedd.errors import Undeliverable
from schedd.transport.frames import Connection, Payload
from schedd.transport.spool import Spool

log = logging.getLogger(__name__)
MAX_BACKLOG_BYTES = 64 * 1024 * 1024  # unread, beyond which a result fails as undeliverable
MAX_BACKLOG_MESSAGES = 20_000  # unread, beyond which the connection is closed
_CRITICAL_FOR_NS = 5 * 10**9
_SHORT_BYTES = 8 * 1024  # any failure is shorter


class RequestReader:
    """Brings a frame's payload to the request that its head began."""

    def __init__(self, intake: RequestHandler) -> None:
        self._intake = intake
        self._reading: RequestContext | None = None
        self._critical_ns = -_CRITICAL_FOR_NS
        self._background = False

    def must_wait(self) -> bool:
        """A connection that carries only background jobs stands back for critical ones."""
        return self._background and self._intake.is_quiet()

    def head(self, exchange: RequestContext | None) -> Spool | bool:
        self._reading, now = exchange, time.monotonic_ns()
        if exchange and exchange.workload and exchange.workload.critical:
            self._critical_ns = now
        self._background = now - self._critical_ns > _CRITICAL_FOR_NS
        if exchange and exchange.nbytes > _SHORT_BYTES:
            self._intake.await_payload(exchange)
        return exchange is not None and (exchange.spool is None or exchange.spool)

    def body(self, payload: Payload) -> None:
        exchange, self._reading = self._reading, None
        assert exchange is not None
        self._intake.arrive(exchange, payload)

    def break_off(self) -> None:
        exchange, self._reading = self._reading, None
        if exchange:
            self._intake.cancel(exchange)


def send_within_bounds(connection: Connection, topic: str, payload: Payload) -> None:
    if connection.backlog > MAX_BACKLOG_BYTES and len(payload) > _SHORT_BYTES:
        raise Undeliverable(f"{connection.backlog} bytes of earlier results are still unread")
    if connection.waiting > MAX_BACKLOG_MESSAGES:
        log.warning("closing a connection that does not read its results")
        connection.close()
    connection.send(topic, payload)
