import asyncio
import itertools
import threading
import time
from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import msgspec

from schedd.cli.trace import summary
from schedd.cli.trace.chrome import chrome_trace
from schedd.cli.trace.recording import Recording, record_last, record_next
from schedd.cli.trace.spans import Timeline
from schedd.daemon.telemetry.http import journal_pages
from schedd.protocol.journal import JournalPage
from schedd.protocol.topics import JobId

MS = 1_000_000
# A frame is late because a hold outlasts its slack. Two background jobs ride in one batch.
STORY = """
0 arrive big 1; 0 arrive big 2; 0 arrive big 3; 1 start big 1; 1 start big 2
4 clear cam -; 4 pause big 1; 4 pause big 2; 5 arrive cam 1; 15 due cam 1
5 start cam 1; 7 end cam 1; 7 ok cam 1; 7 resume big 1; 7 resume big 2
10 arrive draw 1; 10 pause big 1; 10 pause big 2; 10 start draw 1; 10 ok draw 1
11 arrive cam 1; 21 due cam 1; 20 end draw 1; 20 start cam 1; 21 expired cam 1; 22 end cam 1
22 resume big 1; 22 resume big 2; 25 end big 1; 25 end big 2; 25 ok big 1; 25 ok big 2
25 start big 3; 26 part big 3; 27 arrive cam 2; 37 due cam 2; 27 refused cam 2
28 clear cam -; 29 reopen cam -
"""


def timeline(start_ms=0, skip=0):
    moments = (each.split() for line in STORY.strip().splitlines() for each in line.split(";"))
    entries = [
        (int(ms) * MS, step, workload, None if job == "-" else JobId(workload, "c", job))
        for ms, step, workload, job in moments
    ]
    return Timeline(Recording(entries[skip:], start_ms * MS, 30 * MS, False), ["draw"])


def rows_of(trace):
    """Each workload's and row's events, once checked against the format's rule of nesting."""
    events = trace["traceEvents"]
    names = {e.get("tid", e["pid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    rows, open_until = defaultdict(list), defaultdict(list)
    for e in sorted((e for e in events if e["ph"] != "M"), key=lambda e: e["ts"]):
        start, end = e["ts"], e["ts"] + e.get("dur", 0)
        stack = open_until[e["tid"]] = [until for until in open_until[e["tid"]] if until > start]
        assert 0 <= start <= end <= min(stack, default=end), e
        stack.append(end)
        rows[names[e["pid"]], names[e["tid"]]].append((e["name"], start / 1e3, end / 1e3))
    return rows


def test_the_trace_shows_why_a_frame_was_late():
    rows = rows_of(chrome_trace(timeline(), ["cam", "draw", "big"]))
    assert rows["big", "device"] == [
        ("running", 1, 4),
        ("paused", 4, 7),
        ("running", 7, 10),
        ("paused", 10, 22),
        ("running", 22, 25),
        ("running", 25, 30),
    ]
    assert rows["draw", "device"] == [("hold", 10, 20)]
    assert rows["cam", "cleared ahead"] == [("cleared ahead", 4, 5), ("cleared ahead", 28, 29)]
    assert rows["cam", "deadlines"] == [("deadline", 15, 15), ("missed deadline", 21, 21)]
    assert rows["cam", "jobs"][-4:] == [
        ("expired", 11, 22),
        ("waiting", 11, 20),
        ("running", 20, 22),
        ("refused", 27, 27),
    ]
    assert {("open", 0, 30), ("waiting", 0, 25), ("part", 26, 26)} <= set(rows["big", "jobs"])


def test_the_summary_names_what_blocked_a_job():
    text = summary.as_text(summary.summarize(timeline(), Path("t.json"), cut_short=False))
    assert "cam: 1 ok, 1 expired, 1 refused" in text
    assert (
        "At 0.011 s, cam c/1: expired after 10.00 ms\n  9.00 ms waiting, 1.00 ms running\n"
        "  on the device meanwhile: draw for 9.00 ms"
    ) in text


def test_a_trace_may_begin_anywhere():
    for start_ms, skip in itertools.product(range(0, 30, 3), range(38)):
        rows = rows_of(chrome_trace(timeline(start_ms, skip), []))
        assert max(end for row in rows.values() for *_, end in row) <= 30 - start_ms


def endpoint_for(journal, between=lambda: None):
    async def get(path):
        between()
        return b"".join(journal_pages(journal, int(path.partition("=")[2])))

    return SimpleNamespace(get=get)


def test_recording_ahead_outlasts_the_journal_or_says_that_it_did_not():
    def recorded(record, each_time):
        journal, numbers = deque(maxlen=10), itertools.count()

        def work():
            for _ in range(each_time):
                journal.append((time.monotonic_ns(), "ok", "w", "w", "c", str(next(numbers))))

        recording = asyncio.run(record(endpoint_for(journal, work), 0.6))
        return [int(job.job) for *_, job in recording.entries], next(numbers), recording.cut_short

    jobs, count, cut_short = recorded(record_next, 7)
    assert (jobs, cut_short) == (list(range(count)), False) and count > 10
    for record in (record_next, record_last):
        jobs, count, cut_short = recorded(record, 11)
        assert (jobs, cut_short) == (list(range(count - 10, count)), True)


def test_the_journal_is_read_whole_while_it_is_written():
    journal, stop = deque(maxlen=30_000), threading.Event()

    def write():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            journal.append((number, "clear", "w"))

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(10):
            pages = (msgspec.json.decode(p, type=JournalPage) for p in journal_pages(journal, 0))
            times = [entry[0] for page in pages for entry in page.entries]
            assert all(later == earlier + 1 for earlier, later in itertools.pairwise(times))
    finally:
        stop.set()
        writer.join()
    assert times
