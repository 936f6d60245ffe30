import math

import pytest

from schedd.cli.top.stats import Scrape, figures, quantile
from schedd.cli.top.view import view
from schedd.protocol.status import PartitionStatus, Reload, Status, WorkloadStatus
from schedd.system.terminal import console

NAME = "a-workload-with-a-name-that-is-far-too-long-for-its-column"
NASTY = "[bold]red[/] :smile: \x1b[2J\x9b\u202e"


def scrape(at_s, fast, slow, misses, paused_s):
    own = f'workload="{NAME}"'
    return Scrape(
        f"""schedd_jobs_total{{{own},status="ok"}} {fast + slow}
schedd_jobs_total{{{own},status="expired"}} {misses}
schedd_jobs_total{{workload="other",status="ok"}} {at_s}
schedd_jobs_not_ok_total{{{own},reason="deadline"}} {misses}
schedd_deadline_misses_total{{{own}}} {misses}
schedd_job_latency_seconds_bucket{{{own},le="0.002"}} {fast}
schedd_job_latency_seconds_bucket{{{own},le="0.01"}} {fast + slow}
schedd_job_latency_seconds_bucket{{{own},le="+Inf"}} {fast + slow}
schedd_paused_seconds_total{{{own}}} {paused_s}
schedd_jobs_waiting{{{own}}} 4096
schedd_budget_memory_used_bytes{{partition="device"}} {30 << 30}
schedd_budget_memory_limit_bytes{{partition="device"}} {120 << 30}
schedd_gpu_temperature_celsius 61
""",
        at_s,
    )


@pytest.fixture
def shown():
    workload = WorkloadStatus(
        kind="model", class_="critical", ready=True, deadline_ms=12.5, worker_pid=4194303,
        problem=NASTY,
    )  # fmt: skip
    whole = PartitionStatus(kind="whole", policy="deadline", graphics=True, isolates=())
    status = Status("degraded", "cuda:0", {"device": whole}, {NAME: workload}, Reload(1, NASTY))
    old, new = scrape(100, 0, 900_000, 123_000, 7), scrape(110, 50_000, 950_000, 135_340, 9.5)
    return figures("robot1", status, old, new)


def test_figures_cover_only_the_window(shown):
    row = shown.workloads[NAME]
    assert (row.ok_per_s, row.not_ok_per_s, row.paused_ratio) == (10_000, 1234, 0.25)
    assert (row.p50_ms, row.p99_ms, row.recent_misses, row.misses) == (2, 9.84, 12_340, 135_340)


def test_an_estimate_does_not_pass_a_deadline_that_every_job_kept():
    workload = WorkloadStatus(kind="model", class_="critical", ready=True, deadline_ms=4)
    status = Status("ready", workloads={NAME: workload})
    shown = figures("robot1", status, scrape(0, 0, 0, 0, 0), scrape(1, 0, 100, 0, 0))
    assert (shown.workloads[NAME].p50_ms, shown.workloads[NAME].p99_ms) == (3, 3.98)


def test_quantiles_of_nothing_and_of_the_last_bucket():
    assert quantile(0.5, {1: 0, math.inf: 0}) is quantile(0.5, {}) is None
    assert quantile(0.99, {1: 1, 10: 1, math.inf: 5}) == 10


def test_the_view_keeps_every_number_in_80_columns_and_text_as_text(shown, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with (screen := console()).capture() as capture:
        screen.print(view(shown))
    text = capture.get()
    assert max(map(len, text.splitlines())) <= 80
    words = " ".join(text.split())
    assert "10000 1234 2 9.84 12.5 135k 4096 25% 4194303" in words
    assert "memory 30 120 GiB [#####...............]" in words
    assert words.count(r"[bold]red[/] :smile: \x1b[2J\x9b\u202e") == 2
