"""What keeps the daemon quick around a critical job on a GPU."""

import asyncio
import contextlib
import dataclasses

import pytest

from schedd.daemon.cache_warmer import CacheWarmer
from schedd.scheduler import events
from schedd.scheduler.clock import LoopClock
from tests.planning import admitted, job
from tests.scheduler.simulation import MS, World


async def test_a_pretend_job_goes_the_whole_way_and_leaves_nothing_open():
    with contextlib.closing(CacheWarmer()) as warm:
        replies = b""
        for _ in range(51):
            replies += warm()
            for _ in range(5):
                await asyncio.sleep(0.001)
        workload = warm._daemon._finished.workload
        assert replies.count(b'"status":"ok"') == 50
        assert not (workload.running or workload.waiting)
        assert workload.counters.mispredicted == 0


def with_polling_camera():
    world = World(admitted({"camera": job(1.7, 100)}), seconds=0.1)
    camera = world.workloads["camera"]
    polling = dataclasses.replace(camera.model, may_busy_poll=True)
    world.driver.post(events.Attached(camera, polling, camera.executor))
    return world


def test_background_messages_wait_only_just_before_a_critical_job_comes_and_ends():
    world = with_polling_camera()
    driver, quiet, warmed = world.driver, [], []
    driver.warm_caches = lambda: warmed.append(world.clock.now / MS)
    world.send_at(range(0, 60, 10), "camera", seed=0)  # so that it rings no doorbell
    for at_ms in (45, 49.2, 49.4, 49.8, 50.5, 51.8, 52.1):
        world.clock.call_at(at_ms * MS, lambda: quiet.append(driver.is_quiet()))
    world.run()
    assert quiet == [False, False, True, True, False, True, False]
    assert warmed[2] == pytest.approx(47.8, abs=0.01)


@pytest.mark.parametrize("connection", [None, "socket"])
def test_the_broker_is_warmed_only_for_jobs_that_come_through_it(connection):
    world = with_polling_camera()
    driver, caches, broker = world.driver, [], []
    driver.warm_caches = lambda: caches.append(world.clock.now)
    driver.warm_broker = lambda: broker.append(world.clock.now)
    world.send_at(range(0, 60, 10), "camera", seed=0, connection=connection)
    world.run()
    assert caches
    assert broker == ([] if connection else caches)


@pytest.mark.parametrize("mode", ["coarse", "exact", "poll"])
async def test_timers_are_never_early_and_never_fire_once_cancelled(mode):
    clock, fired = LoopClock(), []
    times = [clock.now_ns() + ms * MS for ms in (-1, 3, 8, 13)]
    timers = [
        clock.call_at(at, lambda at=at: fired.append((at, clock.now_ns())), mode) for at in times
    ]
    timers[2].cancel()
    while len(fired) < 3:
        await asyncio.sleep(0.01)
    assert sorted(at for at, _ in fired) == [*times[:2], times[3]]
    assert all(at <= now for at, now in fired)
