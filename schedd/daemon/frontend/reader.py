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
    """Brings a frame's payload to the request that its header began."""

    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler
        self._reading: RequestContext | None = None
        self._critical_ns = -_CRITICAL_FOR_NS
        self._background = False

    def must_wait(self) -> bool:
        """A connection that carries only background jobs yields to critical ones."""
        return self._background and self._handler.is_quiet()

    def head(self, context: RequestContext | None) -> Spool | bool:
        self._reading, now = context, time.monotonic_ns()
        if context and context.workload and context.workload.critical:
            self._critical_ns = now
        self._background = now - self._critical_ns > _CRITICAL_FOR_NS
        if context and context.nbytes > _SHORT_BYTES:
            self._handler.await_payload(context)
        return context is not None and (context.spool is None or context.spool)

    def body(self, payload: Payload) -> None:
        context, self._reading = self._reading, None
        assert context is not None
        self._handler.arrive(context, payload)

    def abort(self) -> None:
        context, self._reading = self._reading, None
        if context:
            self._handler.cancel(context)


def send_within_bounds(connection: Connection, topic: str, payload: Payload) -> None:
    if connection.backlog > MAX_BACKLOG_BYTES and len(payload) > _SHORT_BYTES:
        raise Undeliverable(f"{connection.backlog} bytes of earlier results are still unread")
    if connection.backlog and connection.waiting > MAX_BACKLOG_MESSAGES:
        log.warning("closing a connection that does not read its results")
        connection.close()
    connection.send(topic, payload)
