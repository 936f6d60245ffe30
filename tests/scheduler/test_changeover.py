"""Switches of mode, with the real driver and policies in simulated time."""

import itertools
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from schedd.scheduler.bandwidth import DEPTH_NS
from schedd.scheduler.changeover import PATIENCE_NS, Changeover
from tests.planning import admitted, job, outside
from tests.scheduler.simulation import MS, World
from tests.scheduler.test_simulated import SPLIT, random_set

TIGHT = {"headroom": 0, "overhead_ms": 0}


def world_of(workloads, seconds, streams=(), **modes):
    tables = {name: {"workloads": members} for name, members in modes.items()}
    admission = admitted(workloads, mode=next(iter(modes)), modes=tables, admission=TIGHT)
    assert not admission.refused
    return World(admission, seconds, streams)


def random_modes(rng):
    workloads = random_set(rng) | {f"{n}x": each for n, each in random_set(rng).items()}
    modes = {
        name: {"policy": rng.choice(["deadline", "priority"]), "workloads": {}}
        for name in "abc"[: rng.randint(2, 3)]
    }
    for name, workload in workloads.items():
        workload["required"] = False
        for mode in rng.sample(sorted(modes), rng.choice([0, 1, 1, 1, 2, len(modes)])):
            own = modes[mode]["workloads"][name] = {}
            if "rate_hz" in workload and rng.random() < 0.5:
                own["rate_hz"] = workload["rate_hz"] * rng.choice([0.3, 0.5, 1, 2])
                own["deadline_ms"] = workload["deadline_ms"] * rng.choice([0.5, 1, 2])
                own["priority"] = rng.randint(0, 3)
    return workloads, modes


class Source:
    """Sends all that the rules in force allow, and a whole burst as soon as they change."""

    def __init__(self, world, name, client):
        self.world, self.name, self.client = world, name, client
        self.pace = self.timer = None
        self.follow()

    def follow(self):
        workload = self.world.workloads[self.name]
        pace = None if workload.inactive else workload.reservation.period_ns
        if pace and pace != self.pace:
            self.pace = pace
            if self.timer:
                self.timer.cancel()
            self._send(workload.reservation.config.burst)
        self.pace = pace

    def _send(self, count=1):
        world, workload = self.world, self.world.workloads[self.name]
        if not workload.inactive and workload.reservation.period_ns != self.pace:
            self.follow()
            return
        for _ in range(count):
            world.send(self.name, self.client)
        if world.clock.now < world.end_ns:
            period_ns = workload.reservation.period_ns
            self.timer = world.clock.call_at(world.clock.now + period_ns + 1, self._send)


def switched_at_random(seed, split):
    rng = random.Random(seed)
    workloads, modes = random_modes(rng)
    layout = SPLIT if split else {}
    admission = admitted(workloads, "thor", mode="a", modes=modes, admission=TIGHT, **layout)
    world, sources = World(admission, seconds=1), []
    for name, demand in admission.admitted.items():
        if demand.config.critical:
            sources += [Source(world, name, str(n)) for n in range(demand.config.sources)]
        else:
            world.keep_busy(name)

    def go_on():
        for source in sources:
            source.follow()
        if world.clock.now < world.end_ns:
            other = rng.choice([mode for mode in modes if mode != world.admission.config.mode])
            wait_ms = rng.choice([0.01, rng.uniform(0, 10), rng.uniform(0, 100)])
            world.switch_at(world.clock.now / MS + wait_ms, other, go_on)

    go_on()
    return world.run()


def broken_promises(world):
    """Only a workload that leaves may lose a job, and only as inactive."""
    broken = {}
    for name in world.workloads:
        stays = all(mode.config.is_active(name) for mode in world.modes.values())
        if lost := set(world.reasons(name)) - {"ok", "ok" if stays else "inactive"}:
            broken[name] = lost
    return broken


@settings(max_examples=40)
@example(102, False)  # a burst, after jobs that were each blocked
@given(st.integers(0, 10**6), st.booleans())
def test_no_switch_costs_a_workload_in_the_mode_a_job(seed, split):
    world = switched_at_random(seed, split)
    assert broken_promises(world) == {}
    assert world.switches_ms and max(world.switches_ms) < PATIENCE_NS / MS
    assert not any(w.running or w.waiting for w in world.workloads.values())


@pytest.mark.parametrize("waits", [True, False])
def test_a_job_never_waits_for_the_work_of_both_modes(waits, monkeypatch):
    if not waits:
        monkeypatch.setattr(Changeover, "_is_ready", lambda *_: True)
    workloads = {"both": job(5, 10, 18), "old": job(10, 10, 12), "new": job(10, 10, 12)}
    world = world_of(workloads, 1, a={"old": {}}, b={"new": {}})
    world.send_at([0], "old")
    world.send_at([0], "both")
    world.switch_at(12, "b", lambda: world.send("new"))
    assert world.run().reasons("both") == ["ok" if waits else "deadline"]
    assert world.reasons("old") == world.reasons("new") == ["ok"]


@pytest.mark.parametrize("last", ["burst", "other"])
def test_a_burst_is_not_refused_for_the_blocking_that_single_jobs_met(last):
    workloads = {
        "burst": job(1, 100, 8, burst=4, jitter_ms=0),
        "other": job(1, 1, 9.7),
        "heavy": job(500, profile={"blocking_ms": 2}),
    }
    world = world_of(workloads, 1, a={})
    world.keep_busy("heavy")
    unforeseen = itertools.accumulate(random.Random(0).choices(range(11, 30), k=22))
    world.send_at([*unforeseen, *[700] * (4 if last == "burst" else 3)], "burst")
    world.send_at([700] * (last == "other"), "other")
    world.run()
    assert world.workloads["burst"].runs.typical_ns > 3 * MS
    assert set(world.reasons("burst") + world.reasons("other")) == {"ok"}


def test_a_long_job_of_the_old_mode_finishes_in_the_background():
    workloads = {"both": job(1, 100), "old": job(200, 1, burst=2), "new": job(2, 50)}
    world = world_of(workloads, 1, a={"old": {}}, b={"new": {}})
    world.send_periodically("both", 100)
    world.send_at([2, 2, 60], "old")
    world.send_at([40], "new")
    world.switch_at(55, "b")
    world.send_periodically("new", 50, start_ms=56)
    assert world.run().reasons("old") == ["ok", "inactive", "inactive"]
    assert world.switches_ms == [0]
    assert world.reasons("new")[0] == "inactive" and set(world.reasons("new")[1:]) == {"ok"}
    assert set(world.reasons("both")) == {"ok"}


@pytest.mark.parametrize("old", [job(50, profile={"blocking_ms": 20}), outside(50, 1)])
def test_a_switch_waits_for_work_that_would_block_the_new_mode_too_long(old):
    world = world_of({"old": old, "new": job(2, 100, 5)}, 1, a={"old": {}}, b={"new": {}})
    world.send_at([0], "old")
    world.switch_at(10, "b", lambda: world.send("new"))
    assert world.run().reasons("old") == world.reasons("new") == ["ok"]
    assert world.switches_ms == [pytest.approx(40, abs=1)]


def test_other_background_work_cannot_starve_a_job_that_a_switch_waits_for():
    old, new = job(50, profile={"blocking_ms": 20}), job(2, 100, 5)
    workloads = {"old": old, "hog": job(5, priority=9), "new": new}
    modes = {"a": {"workloads": {"old": {}}}, "b": {"workloads": {"new": {}}}}
    world = World(admitted(workloads, policy="priority", mode="a", modes=modes), 1)
    world.send("old")
    world.keep_busy("hog")
    world.switch_at(100, "b")
    assert world.run().switches_ms[0] < 50


def test_a_workload_that_comes_back_has_its_states():
    world = world_of({"steps": job(1, 10, state={"h": "h_next"})}, 1, a={"steps": {}}, b={})
    world.send_at([0, 100, 200, 300], "steps")
    world.switch_at(150, "b")
    world.switch_at(250, "a")
    assert world.run().reasons("steps") == ["ok", "ok", "inactive", "ok"]
    assert world.of("steps")[-1].timing.step == 3


def test_a_stream_ends_when_its_workload_leaves():
    world = world_of({"talk": job(3), "new": job(2, 50)}, 0.1, ["talk"], a={"talk": {}}, b={})
    world.send_at([0], "talk")
    world.switch_at(10, "b")
    assert world.run().reasons("talk") == ["inactive"]


def flipping(world, every_ms):
    for number in range(1, round(world.end_ns / MS / every_ms)):
        world.switch_at(number * every_ms, "ab"[number % 2])


def test_an_unchanged_workload_keeps_its_pace_predictions_and_states():
    def seen(switches):
        workloads = {"camera": job(1, 50), "greedy": job(1, 20), "heavy": job(30), "x": job(1, 5)}
        workloads["steps"] = job(1, 10, state={"h": "h_next"})
        world = world_of(workloads, 2, a={}, b={"x": {}})
        world.keep_busy("heavy")
        world.send_periodically("camera", 50)
        world.send_periodically("greedy", 100, start_ms=3)
        world.send_periodically("steps", 10, start_ms=7)
        if switches:
            flipping(world, 33)
        steps = [outcome.timing.step for outcome in world.run().of("steps")]
        return world.workloads["camera"].counters.predicted, world.reasons("greedy"), steps

    predicted, reasons, steps = seen(switches=True)
    assert (predicted, reasons, steps) == seen(switches=False)
    assert predicted > 90 and "over_rate" in reasons and steps == list(range(1, 21))


def test_a_faster_rate_is_taken_and_predicted_from_the_switch_on():
    world = world_of({"camera": job(1, 5)}, 2, a={"camera": {}}, b={"camera": {"rate_hz": 50}})
    world.send_at([0, 200, 400, 600, 800], "camera")
    world.switch_at(810, "b")
    world.send_at(range(820, 2000, 20), "camera")
    assert set(world.run().reasons("camera")) == {"ok"}
    assert world.workloads["camera"].counters.predicted > 50


def test_switches_do_not_refill_a_bandwidth_cap():
    capped = job(2, profile={"traffic_mib": 200}, bandwidth_gbps=10)
    world = world_of({"capped": capped, "x": job(1)}, 1, a={}, b={"x": {}})
    world.keep_busy("capped")
    flipping(world, 5)
    workload = world.run().workloads["capped"]
    most = 10 * (world.clock.now + DEPTH_NS) + workload.reservation.job_bytes
    assert 0.9 * most < workload.counters.bytes_moved <= most


def test_an_overloaded_partition_still_switches():
    workloads = {"swamped": job(5, 100, 1000, late="run"), "new": job(1, 1)}
    world = world_of(workloads, 6, a={}, b={"new": {}})
    world.models["swamped"].run_ns = 15 * MS
    world.send_periodically("swamped", 100)
    world.switch_at(100, "b")
    assert world.run().switches_ms == [PATIENCE_NS / MS]
