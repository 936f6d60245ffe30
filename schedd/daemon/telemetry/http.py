"""/metrics, /healthz, /readyz and /journal, served by threads so that none stops the loop."""

import asyncio
import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

import msgspec
from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from schedd.errors import ScheddError
from schedd.protocol.journal import JournalPage
from schedd.protocol.status import PID_HEADER
from schedd.scheduler.journal import Journal, entry_of
from schedd.transport.addresses import Address

_LOOP_ANSWERS_WITHIN_S = 2
_SINCE = re.compile(r"(?:since_ns=([0-9]{1,20}))?")
_ENTRIES_A_PAGE = 200  # the encoder keeps the GIL, and so the loop, for a whole page


def journal_pages(journal: Journal, since_ns: int) -> Iterator[bytes]:
    now_ns = time.monotonic_ns()
    rows = list(journal)  # one step under the GIL, so the loop cannot append in its middle
    full = len(rows) == journal.maxlen
    lost_before_ns = min(row[0] for row in rows[:_ENTRIES_A_PAGE]) if full else 0
    recent = [row for row in rows if row[0] >= since_ns]
    for start in range(0, len(recent) or 1, _ENTRIES_A_PAGE):
        entries = [*map(entry_of, recent[start : start + _ENTRIES_A_PAGE])]
        yield msgspec.json.encode(JournalPage(now_ns, lost_before_ns, entries)) + b"\n"


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def serve_http(
    address: Address,
    registry: CollectorRegistry,
    why_unready: Callable[[], str | None],
    journal: Journal,
) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    metrics = make_wsgi_app(registry, disable_compression=True)

    def loop_answers() -> bool:
        answered = threading.Event()
        loop.call_soon_threadsafe(answered.set)
        return answered.wait(_LOOP_ANSWERS_WITHIN_S)

    def why_unhealthy() -> str | None:
        return None if loop_answers() else "the event loop is stuck"

    checks = {"/healthz": why_unhealthy, "/readyz": why_unready}

    def application(environ: Any, start_response: Any) -> Iterable[bytes]:
        def start(status: str, headers: list[tuple[str, str]]) -> None:
            start_response(status, [*headers, (PID_HEADER, str(os.getpid()))])

        path = environ["PATH_INFO"]
        if path in ("/metrics", "/journal"):
            loop_answers()  # a job is booked just after its reply, which the reader may have seen
        if path == "/metrics":
            return list(metrics(environ, start))
        if path == "/journal" and (since := _SINCE.fullmatch(environ["QUERY_STRING"])):
            start("200 OK", [("Content-Type", "application/jsonl")])
            return journal_pages(journal, int(since[1] or 0))
        if path not in checks:
            status, text = HTTPStatus.NOT_FOUND, "try /metrics, /healthz, /readyz or /journal"
        elif problem := checks[path]():
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, problem
        else:
            status, text = HTTPStatus.OK, "ok"
        start(f"{status} {status.phrase}", [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{text}\n".encode()]

    class Server(ThreadingWSGIServer):
        address_family = address.family

    try:
        server = make_server(address.host, address.port, application, Server, _QuietHandler)
    except OSError as error:
        raise ScheddError(
            f"metrics.listen: cannot listen on {address}: {error.strerror}; choose another address"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
