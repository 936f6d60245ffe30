"""What the threads that serve metrics see of the event loop's work."""

import asyncio
import time
from collections import deque
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter

from schedd.daemon.telemetry import http
from schedd.transport.addresses import Address
from schedd.trials.broker import free_port
from tests.support import get


@pytest.fixture
async def server():
    registry, journal, port = CollectorRegistry(), deque(), free_port()
    jobs = Counter("jobs", "Jobs.", registry=registry)
    with http.serve_http(Address("127.0.0.1", port), registry, lambda: None, journal):
        yield SimpleNamespace(metrics_url=f"http://127.0.0.1:{port}", jobs=jobs, journal=journal)


@pytest.mark.parametrize(("path", "booked"), [("/metrics", "jobs_total 1.0"), ("/journal", "end")])
async def test_a_job_that_was_answered_is_seen_although_it_is_booked_later(server, path, booked):
    reading = asyncio.get_running_loop().run_in_executor(None, get, server, path)
    time.sleep(0.3)  # the loop has lost its core, just after the reply
    server.jobs.inc()
    server.journal.append((1, "end", "detect"))
    assert booked in (await reading)[1]


async def test_a_stuck_loop_is_unhealthy_and_still_has_its_metrics(server, monkeypatch):
    monkeypatch.setattr(http, "_LOOP_ANSWERS_WITHIN_S", 0.05)
    assert get(server, "/healthz") == (503, "the event loop is stuck\n")
    assert "jobs_total 0.0" in get(server, "/metrics")[1]
