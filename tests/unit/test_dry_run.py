"""What keeps the daemon quick around a critical job on a GPU."""

import asyncio
import contextlib
import functools

import pytest

from schedd.daemon.dry_run import DryRun
from schedd.scheduler.clock import LoopClock
from tests.planning import admitted, job
from tests.scheduler.simulation import MS, World


async def test_a_dry_run_goes_the_whole_way_and_leaves_nothing_open():
    with contextlib.closing(DryRun()) as dry_run:
        replies = b""
        for _ in range(51):
            replies += dry_run()
            for _ in range(5):
                await asyncio.sleep(0.001)
        assert replies.count(b'"status":"ok"') == 50
        assert not (dry_run.workload.running or dry_run.workload.waiting)
        assert dry_run.workload.no_shows == 0


def test_background_messages_wait_only_just_before_a_critical_job_comes_and_ends():
    world = World(admitted({"camera": job(1.7, 100)}), seconds=0.1)
    dispatcher, held, rehearsed = world.dispatcher, [], []
    world.workloads["camera"].polls = True
    dispatcher.rehearse = lambda: rehearsed.append(world.clock.now / MS)
    world.send_at(range(0, 60, 10), "camera")
    for at_ms in (45, 49.2, 49.4, 49.8, 50.5, 51.8, 52.1):
        world.clock.alarm(at_ms * MS, lambda: held.append(dispatcher.hush.holds()))
    world.run()
    assert held == [False, False, True, True, False, True, False]
    assert rehearsed[2] == pytest.approx(47.8, abs=0.01)


@pytest.mark.parametrize("kind", ["alarm", "poll_until"])
async def test_exact_alarms_are_never_early_and_never_ring_once_cancelled(kind):
    clock, rung = LoopClock(), []
    begin = functools.partial(clock.alarm, exact=True) if kind == "alarm" else clock.poll_until
    times = [clock.now_ns() + ms * MS for ms in (-1, 3, 8, 13)]
    alarms = [begin(at, lambda at=at: rung.append((at, clock.now_ns()))) for at in times]
    alarms[2].cancel()
    while len(rung) < 3:
        await asyncio.sleep(0.01)
    assert sorted(at for at, _ in rung) == [*times[:2], times[3]]
    assert all(at <= now for at, now in rung)
