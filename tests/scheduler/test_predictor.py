"""Learning a source's beat, and clearing its way, in simulated time."""

import itertools
import random

import pytest

from schedd.scheduler import events
from schedd.scheduler.executor import Executor
from schedd.scheduler.period import PeriodEstimator
from tests.planning import admitted, job
from tests.scheduler.simulation import MS, World


def follow(times_ms, declared_ms=10):
    """For each arrival: whether it had a window, and if so how long after its start it came."""
    beat, found, last_ms = PeriodEstimator(declared_ms * MS), [], 0
    for at_ms in times_ms:
        window = beat.window(max(1, round((at_ms - last_ms) * MS / beat.period_ns)))
        inside = window and window.first_ns - 0.1 * MS <= at_ms * MS <= window.last_ns
        found.append((at_ms - window.first_ns / MS if inside else "missed") if window else None)
        beat.observe(round(at_ms * MS))
        last_ms = at_ms
    return found


def share_inside(found):
    return sum(isinstance(each, float) for each in found) / len(found)


@pytest.mark.parametrize("period_ms", [9.92, 10, 10.07, 16.67, 33.3, 200])
def test_a_beat_is_found_through_jitter_at_any_rate_up_to_the_declared_one(period_ms):
    rng = random.Random(1)
    found = follow(1 + n * period_ms + rng.expovariate(1 / 0.15) for n in range(1000))[10:]
    assert share_inside(found) > 0.99
    waits = sorted(each for each in found if isinstance(each, float))
    assert waits[len(waits) // 2] < 0.2


def test_a_drifting_rate_is_followed():
    gaps = (10 + 0.3 * n / 1000 for n in range(1000))
    assert share_inside(follow(itertools.accumulate(gaps))[10:]) == 1


def test_dropped_frames_and_hiccups_do_not_lose_the_beat():
    rng = random.Random(2)
    times = [n * 10.0 + 4 * (n % 50 == 0) for n in range(1, 1000) if rng.random() > 0.15]
    assert share_inside(follow(times)[10:]) > 0.96


@pytest.mark.parametrize("silence_ms", [4.5, 16, 3333])
def test_a_restart_at_another_phase_is_found_within_three_jobs(silence_ms):
    before = [n * 10.0 for n in range(1, 100)]
    after = [1000 + silence_ms + n * 10.0 for n in range(100)]
    assert share_inside(follow(before + after)[len(before) + 3 :]) == 1


def test_random_arrivals_are_seldom_taken_for_a_beat():
    rng = random.Random(3)
    found = follow(itertools.accumulate(rng.expovariate(0.1) for _ in range(3000)))
    assert found.count(None) > 0.97 * len(found)


def beside_background(blocking_ms=0.2, seconds=3, **more):
    heavy = job(50, profile={"blocking_ms": blocking_ms})
    world = World(admitted({"camera": job(0.7, 100), "heavy": heavy, **more}), seconds)
    world.keep_busy("heavy")
    return world


@pytest.mark.parametrize("blocking_ms", [0.2, 1.5])
def test_a_periodic_job_finds_the_device_free_and_the_background_keeps_most_of_its_time(
    blocking_ms,
):
    idle = job(50, profile={"blocking_ms": 3})  # it has no jobs, so must not lengthen the lead
    world = beside_background(blocking_ms, idle=idle)
    world.send_periodically("camera", 100, start_ms=1)
    latencies = [outcome.timing.total_ms for outcome in world.run().of("camera")]
    assert latencies[0] == pytest.approx(1 + blocking_ms, abs=0.01)
    assert max(latencies[3:]) == pytest.approx(1, abs=0.01)
    assert world.workloads["camera"].counters.predicted == len(latencies) - 3
    assert world.share("heavy") > 0.9 - 0.035 - 0.025 * blocking_ms - 0.02
    assert all(world.models["camera"].spins)


def test_a_late_timer_lets_no_background_in_just_before_a_job():
    def call_at(at_ns, callback, mode=None):
        return on_time(at_ns + (0.2 * MS if mode else 0), callback)

    world = beside_background(seconds=0.1, camera=job(1.2, 500, 10))
    on_time, world.clock.call_at = world.clock.call_at, call_at
    world.send_periodically("camera", 500, start_ms=1)
    latencies = [outcome.timing.total_ms for outcome in world.run().of("camera")]
    resumed_ms = [at_ns / MS for at_ns, step, *_ in world.driver.journal if step == "resume"]
    assert [at_ms for at_ms in resumed_ms if 10 < at_ms < 99] == []
    assert max(latencies[5:]) == pytest.approx(1.5, abs=0.01)


def test_the_way_reopens_when_no_job_comes_and_is_soon_left_open():
    world = beside_background(seconds=1)
    world.send_at(range(1, 100, 10), "camera")
    assert world.run().workloads["camera"].counters.mispredicted == 3
    assert world.workloads["heavy"].counters.paused_ns / MS < 10 * 1.7 + 3 * 2.2


def test_no_critical_job_waits_for_one_that_is_only_expected():
    world = World(admitted({"camera": job(0.7, 100), "slow": job(40, 1)}), seconds=1)
    world.send_at(range(1, 100, 10), "camera")
    world.send_at([95], "slow")  # it runs through the camera's three empty windows
    assert world.run().of("slow")[0].timing.paused_ms == 0
    assert world.models["camera"].spins[-2:] == [None, None]


@pytest.mark.parametrize(("then", "paused_ms"), [("lose_sight", 0.5), (None, 3)])
def test_first_sight_shuts_the_gates_and_never_for_long(then, paused_ms):
    world = beside_background(seconds=0.2)
    driver, camera = world.driver, world.workloads["camera"]
    world.clock.call_at(10 * MS, lambda: driver.post(events.HeaderSeen(camera)))
    if then:
        world.clock.call_at(10.5 * MS, lambda: driver.post(events.HeaderDropped(camera)))
    assert world.run().workloads["heavy"].counters.paused_ns / MS == pytest.approx(paused_ms)


def test_a_policy_without_ranks_clears_nothing():
    world = World(admitted({"camera": job(1, 100), "heavy": job(5)}, policy="fair"), seconds=0.5)
    world.send_periodically("camera", 100)
    assert world.run().workloads["camera"].counters.predicted == 0


def test_loading_stops_for_critical_jobs_only():
    world = beside_background(seconds=0.1)
    changes = []
    world.send_at([20], "camera")
    loader = Executor()
    loader.set_paused = lambda paused: changes.append((world.clock.now, paused))
    world.driver.post(events.Unscheduled(loader, "device"))
    world.run()
    assert [(at_ns // MS, paused) for at_ns, paused in changes] == [(20, True), (21, False)]
