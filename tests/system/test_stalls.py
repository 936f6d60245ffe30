"""What keeps collections, page faults and other processes out of a critical job's way."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import time

import msgspec
import pytest

from schedd.cli.doctor.priority import check_priority, judge_limits
from schedd.daemon import stalls
from schedd.policies.base import Ticket
from schedd.protocol.messages import Options, Request
from schedd.protocol.status import Execution
from schedd.protocol.topics import JobId
from schedd.scheduler.core import Scheduler
from schedd.scheduler.events import Arrived
from schedd.scheduler.executor import Executor
from schedd.scheduler.job import Job
from schedd.scheduler.journal import entry_of
from schedd.scheduler.workload import ModelInfo, Workload
from schedd.system import real_time

FIFO = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK
# Told how long, it spins for that much CPU time and answers with a child's policy.
SPINNER = """
import os, sys, time
for line in sys.stdin:
    until = time.process_time() + float(line)
    while time.process_time() < until: pass
    if not (child := os.fork()): os._exit(os.sched_getscheduler(0) & 0xff)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
LOCKER = """
import psutil, numpy
from schedd.system import locked_memory
def kib(key):
    return sum(int(l.split()[1]) for l in open("/proc/self/smaps") if l.startswith(key))
locked_memory.MOST_BYTES, before = 4 << 20, kib("Rss:")
locked_memory.lock_libraries()
print(kib("Locked:"), kib("Rss:") - before)
"""


@pytest.fixture
def spinner():
    command = [sys.executable, "-S", "-c", SPINNER]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as process:

        def spin(seconds):
            print(seconds, file=process.stdin)
            return int(process.stdout.readline())

        spin(0)
        yield process.pid, spin


def follow(governor, *pids):
    for _ in range(2):
        time.sleep(0.01)
        governor.follow(pids)


def test_real_time_lasts_only_while_a_process_mostly_sleeps(spinner, monkeypatch):
    pid, spin = spinner
    try:
        os.sched_setscheduler(pid, os.SCHED_FIFO, os.sched_param(1))
    except PermissionError:
        pytest.skip("needs the right to real-time priority")
    monkeypatch.setattr(real_time, "is_granted", lambda: True)
    follow(governor := real_time.RealTime(), pid)
    follow(governor)
    assert os.sched_getscheduler(pid) == os.SCHED_FIFO  # it was not ours to take back

    os.sched_setscheduler(pid, os.SCHED_OTHER, os.sched_param(0))
    follow(governor, pid, 2**22 - 1)  # and one that has gone
    assert os.sched_getscheduler(pid) == FIFO
    monkeypatch.setattr(real_time, "_MOST_LOAD", 0.02)  # which it exceeds on any share of a core
    assert spin(0.03) == os.SCHED_OTHER  # a child does not inherit it
    governor.follow([pid])
    assert os.sched_getscheduler(pid) != FIFO
    follow(governor, pid)
    assert os.sched_getscheduler(pid) == FIFO
    follow(governor)
    assert os.sched_getscheduler(pid) != FIFO


@pytest.mark.parametrize(("limit", "warnings"), [(0, 0), (2, 1), (-1, 1)])
def test_a_refusal_is_told_once_and_no_grant_means_no_try(
    limit, warnings, spinner, monkeypatch, caplog
):
    def refuse(*_):
        raise PermissionError("as in a cgroup with no real-time budget")

    monkeypatch.setattr(real_time.resource, "getrlimit", lambda _: (limit, limit))
    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    follow(governor := real_time.RealTime(), spinner[0])
    follow(governor, spinner[0])
    assert caplog.text.count("the kernel refuses it") == warnings


def test_only_critical_workers_that_leave_the_cpu_free_are_urgent():
    def workload(pid, device, run_ms, critical=True):
        each = Workload("w", "device")
        each.model = ModelInfo(execution=Execution(device, "eager", "none"), worker_pid=pid)
        each.critical, each.executor, each.runs.typical_ns = critical, Executor(), run_ms * 1e6
        return each

    idle = workload(4, "H100", 1, critical=False)
    all_four = [workload(1, "H100", 50), workload(2, "CPU", 1), workload(3, "CPU", 50), idle]
    assert stalls.urgent_pids(all_four) == [os.getpid(), 1, 2]
    assert stalls.urgent_pids([idle]) == []


async def test_a_full_journal_leaves_nothing_for_a_later_collection(monkeypatch):
    monkeypatch.setattr(stalls, "lock_libraries", lambda: None)
    scheduler, thresholds = Scheduler(journal_entries=100), gc.get_threshold()
    journal, workload = scheduler.journal, Workload("w", "p")
    gc.set_threshold(10**9)  # as when each new entry frees an old one
    task = asyncio.create_task(stalls.prevent_stalls(dict))
    try:
        for number in range(200):
            job = Job(JobId("w", "c", str(number)), Ticket(0, 0), Request(Options()), print)
            scheduler.step(Arrived(workload, job), number)
        async with asyncio.timeout(10):
            while any(map(gc.is_tracked, journal)):
                await asyncio.sleep(0.05)
    finally:
        gc.set_threshold(*thresholds)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    assert msgspec.json.encode(entry_of(journal[-1])) == b'[199,"refused","w",["w","c","199"]]'


def test_libraries_are_locked_within_the_budget_and_none_is_read_in():
    locked_kib, grown_kib = map(
        int, subprocess.check_output([sys.executable, "-c", LOCKER]).split()
    )
    assert 0 < locked_kib <= 4500 and grown_kib < 2000


def test_doctor_names_the_limit_that_is_lacking():
    def finding(priority, locked, capabilities="0"):
        rows = {"realtime priority": priority, "locked memory": locked, "nice priority": 0}
        table = "".join(f"Max {name:22}{n:<21}{n:<21}\n" for name, n in rows.items())
        return judge_limits(f"{table}CapEff:\t{capabilities}\n", "it")

    assert finding(2, "unlimited").verdict == finding("unlimited", 2**40).verdict == "ok"
    assert (
        finding(0, "unlimited").detail == "it lacks real-time priority, so a busy CPU delays jobs"
    )
    assert finding(99, 8 << 20).detail.startswith("it lacks locked memory")
    assert finding(2, 0, capabilities="4000").verdict == "ok"
    lacks_priority = "real-time priority, so" in check_priority(os.getpid()).detail
    assert lacks_priority != real_time.is_granted()
