"""Admission's promises, tried against the real policies in simulated time."""

import random
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from schedd.policies.ranked import DeadlinePolicy
from schedd.scheduler.bandwidth import DEPTH_NS
from tests.planning import admitted, job, outside
from tests.scheduler.simulation import MS, World

SPLIT = {"device": {"split": "green"}, "partitions": {"a": {"sms": 8}, "b": {}}}


def random_set(rng):
    workloads = {}
    for number in range(rng.randint(2, 6)):
        rate_hz = rng.choice([2, 5, 10, 15, 30, 50, 60, 100])
        period_ms = 1e3 / rate_hz
        run_ms = period_ms * rng.uniform(0.02, 0.3)
        pace = {
            "deadline_ms": period_ms * rng.uniform(0.4, 2.5),
            "sources": rng.choice([1, 1, 2, 3]),
            "burst": rng.choice([1, 1, 1, 3]),
            "priority": rng.randint(0, 3),
            "required": False,
        }
        profile = {"blocking_ms": rng.uniform(0.1, 2), "traffic_mib": run_ms * rng.uniform(1, 200)}
        is_model = rng.random() < 0.85
        workloads[f"c{number}"] = (
            job(run_ms, rate_hz, profile=profile, **pace)
            if is_model
            else outside(run_ms, rate_hz, **pace)
        )
    for number in range(rng.randint(0, 2)):
        run_ms = rng.uniform(2, 80)
        profile = {"blocking_ms": rng.uniform(0.1, 2), "traffic_mib": run_ms * rng.uniform(50, 250)}
        cap = {"bandwidth_gbps": rng.uniform(20, 200)} if rng.random() < 0.5 else {}
        workloads[f"b{number}"] = job(run_ms, profile=profile, weight=rng.randint(1, 4), **cap)
    return workloads


def drive(world, rng, overload=1):
    in_step = rng.random() < 0.5
    for name, demand in world.admission.admitted.items():
        config = demand.config
        if not config.critical:
            world.keep_busy(name)
            continue
        jitter_ms = config.lead_ms % config.period_ms
        for source in map(str, range(config.sources)):
            start_ms = 1 if in_step else rng.uniform(0, config.period_ms)
            world.send_at([start_ms] * (config.burst - 1), name, source)

            def late_ms(most=jitter_ms * 0.99):
                return rng.choice([0, most, rng.uniform(0, most)])

            world.send_periodically(name, config.rate_hz * overload, source, start_ms, late_ms)
    return world.run()


@settings(max_examples=150)
@example(1312, "priority", True)  # a hold from another partition cuts into an equal's burst
@example(1029, "priority", True)  # holds that waited on another partition come bunched
@example(1367, "priority", True)
@given(st.integers(0, 10**6), st.sampled_from(["deadline", "priority"]), st.booleans())
def test_no_admitted_set_misses_or_exceeds_a_budget(seed, policy, split):
    rng = random.Random(seed)
    tight = {"headroom": 0, "overhead_ms": 0}
    layout = SPLIT if split else {}
    admission = admitted(random_set(rng), "thor", policy=policy, admission=tight, **layout)
    world = drive(World(admission, seconds=1.5), rng)
    elapsed_ns, analysis = world.clock.now, admission.analysis
    for name, demand in admission.admitted.items():
        assert set(world.reasons(name)) == {"ok"}
        if demand.config.critical:
            response = analysis.response(demand)
            assert world.worst_ms(name) <= response.total_ms - response.overhead_ms + 0.001
    for bucket in {a for w in world.workloads.values() for a in w.buckets}:
        users = [w for w in world.workloads.values() if bucket in w.buckets]
        overdraft = sum(w.reservation.job_bytes for w in users)  # each one's last job
        most = bucket.gbps * (elapsed_ns + DEPTH_NS) + overdraft
        assert sum(w.counters.bytes_moved for w in users) <= most


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from(["deadline", "priority", "fair", "fifo"]))
def test_every_job_gets_one_outcome_under_overload(seed, policy):
    rng = random.Random(seed)
    workloads = {
        name: {**workload, "queue": rng.choice(["fifo", "latest"]), "max_queued": 4}
        for name, workload in random_set(rng).items()
    }
    world = drive(World(admitted(workloads, "thor", policy=policy), 0.5), rng, overload=4)
    assert len(world.outcomes) == len(world.sent)
    assert not any(w.running or w.waiting for w in world.workloads.values())


@pytest.mark.parametrize("queue", ["fifo", "latest"])
def test_a_client_above_its_rate_loses_only_its_own_excess(queue):
    workloads = {"camera": job(4, 30, sources=2, queue=queue), "slow": job(250, 2)}
    world = World(admitted(workloads), seconds=10)
    world.send_periodically("camera", 30, "good", start_ms=3)
    world.send_periodically("camera", 300, "greedy")
    world.send_periodically("camera", 30, "third", start_ms=5)
    world.send_periodically("slow", 2)
    world.run()
    assert set(world.reasons("camera", "good") + world.reasons("slow")) == {"ok"}
    greedy = world.reasons("camera", "greedy")
    assert 300 <= greedy.count("ok") <= 306
    assert set(greedy) <= {"ok", "over_rate", "superseded"}
    assert set(world.reasons("camera", "third")) == {"too_many_sources"}


def test_jitter_a_hiccup_and_a_declared_burst_pass():
    rng = random.Random(0)
    world = World(admitted({"steady": job(1, 100), "bursty": job(1, 10, burst=4)}), seconds=5)
    world.send_periodically(
        "steady", 100, late_ms=lambda: rng.choice([rng.uniform(0, 3)] * 9 + [7])
    )
    world.send_at([400 * (n // 4) for n in range(40)], "bursty")
    assert set(world.run().reasons("steady") + world.reasons("bursty")) == {"ok"}


def test_a_restarted_client_takes_over_its_source():
    world = World(admitted({"camera": job(1, 10)}), seconds=1)
    world.send_at([0, 100], "camera", "before")
    world.send_at([400, 500], "camera", "after")
    assert world.run().reasons("camera") == ["ok"] * 4


def test_latest_keeps_each_sources_newest_frame():
    world = World(admitted({"slow": job(50, queue="latest")}), seconds=1)
    world.send_at([0, 1, 2, 3], "slow", "left")
    world.send_at([1, 2], "slow", "right")
    assert world.run().reasons("slow", "left") == ["ok", "superseded", "superseded", "ok"]
    assert world.reasons("slow", "right") == ["superseded", "ok"]


def test_one_sources_backlog_does_not_hold_up_another():
    world = World(admitted({"shared": job(10)}), seconds=1)
    world.send_at([0] * 100, "shared", "flood")
    world.send_at([5], "shared", "modest")
    assert world.run().of("shared", "modest")[0].timing.queue_ms < 2 * 10.3
    assert world.reasons("shared", "flood").count("queue_full") == 100 - 65


@pytest.mark.parametrize("policy", ["deadline", "priority", "fair"])
def test_weights_divide_the_time_whatever_the_jobs_lengths(policy):
    workloads = {"long": job(300, weight=1), "short": job(2, weight=3), "third": job(25, weight=4)}
    world = World(admitted(workloads, policy=policy), seconds=30)
    for name in workloads:
        world.keep_busy(name)
    world.run()
    assert [world.share(name) for name in workloads] == pytest.approx(
        [1 / 8, 3 / 8, 4 / 8], abs=0.03
    )


def test_priority_overrides_deadlines_and_is_set_per_partition():
    def pair(partition):
        return {
            f"soon-{partition}": job(5, 10, 50, partition=partition),
            f"important-{partition}": job(20, 10, 90, priority=1, partition=partition),
        }

    partitions = {"a": {"sms": 8, "policy": "priority"}, "b": {}}
    admission = admitted(pair("a") | pair("b"), device=SPLIT["device"], partitions=partitions)
    world = World(admission, seconds=1)
    for name in admission.admitted:
        world.send_at([name.startswith("soon")], name)
    assert world.run().worst_ms("soon-a") > 20 > world.worst_ms("soon-b")


@pytest.mark.parametrize("share", [0.1, 0.25, 0.5])
def test_a_cap_is_met_not_just_kept(share):
    decode = job(4, profile={"traffic_mib": 1000}, bandwidth_gbps=250 * share)
    world = World(admitted({"decode": decode}, "thor"), seconds=5)
    world.keep_busy("decode")
    moved = world.run().workloads["decode"].counters.bytes_moved
    assert moved / world.clock.now == pytest.approx(250 * share, rel=0.02)


def test_background_gets_only_what_is_left_of_a_pool_on_another_partition():
    workloads = {
        "render": outside(1, 60, bandwidth_gbps=200, partition="a"),
        "decode": job(4, profile={"traffic_mib": 1000}, partition="b"),
    }
    world = World(admitted(workloads, "thor", **SPLIT), seconds=5)
    world.keep_busy("decode")
    moved = world.run().workloads["decode"].counters.bytes_moved
    assert moved / world.clock.now == pytest.approx(273.024 * 0.95 - 200, rel=0.02)


@pytest.mark.parametrize(
    ("threads", "group", "most"),
    [(10_000, "g", 3), (15_000, "g", 2), (16_000, "g", 1), (1, None, 1)],
)
def test_jobs_run_side_by_side_only_while_their_threads_fit(threads, group, most):
    workloads = {name: job(30, profile={"threads": threads}, group=group) for name in "abcd"}
    world = World(admitted(workloads, "thor"), seconds=1)  # 20 SMs hold 30,720 threads
    for name in workloads:
        world.keep_busy(name)
    assert max(map(len, world.run().side_by_side)) == most


def test_fifty_busy_workloads_share_evenly_though_a_policy_sees_few():
    world = World(admitted({f"w{n}": job(1 + n % 7 * 4) for n in range(50)}), seconds=20)
    for name in world.workloads:
        world.keep_busy(name)
    shares = list(map(world.run().share, world.workloads))
    assert min(shares) > 0.7 / 50
    assert sum(shares) > 0.97


def test_a_job_that_waits_behind_another_costs_no_decision():
    world = World(admitted({"first": job(5), "second": job(5)}), seconds=0.1)
    world.send_at([0], "first")
    world.send_at([1, 2, 3], "second")
    asked, plan = [], DeadlinePolicy.plan
    with mock.patch.object(DeadlinePolicy, "plan", lambda p, v: asked.append(v) or plan(p, v)):
        assert world.run().reasons("second") == ["ok"] * 3
    assert [view.now_ns // MS for view in asked[:3]] == [0, 1, 5]


def test_waiting_jobs_fill_the_largest_declared_batch_and_none_waits_for_more():
    world = World(admitted({"tag": job(5, batch=[4, 8])}), seconds=1)
    world.send_at([0] * 15, "tag")
    assert world.run().models["tag"].batches == [1, 8, 4, 1, 1]
    assert world.reasons("tag") == ["ok"] * 15


@pytest.mark.parametrize("settings", [{"late": "run"}, {"state": {"h_in": "h_out"}}])
def test_late_jobs_run_in_order_and_say_so(settings):
    world = World(admitted({"policy": job(3.7, 50, 10, **settings)}), seconds=1)
    world.send_at([0] * 6, "policy")
    timings = [outcome.timing for outcome in world.run().of("policy")]
    assert [timing.total_ms for timing in timings] == pytest.approx([4, 8, 12, 16, 20, 24])
    assert [timing.late for timing in timings] == [False] * 2 + [True] * 4


def test_a_flood_of_late_running_jobs_takes_no_other_critical_jobs_time():
    world = World(admitted({"policy": job(3, 50, 10, late="run"), "slow": job(60, 10)}), seconds=3)
    world.keep_busy("policy", window=1)
    world.send_periodically("slow", 10)
    assert set(world.run().reasons("slow") + world.reasons("policy")) == {"ok"}


def test_states_are_bounded_and_whoever_loses_one_is_told_once():
    world = World(admitted({"policy": job(5, state={"a": "b"}, max_states=2)}), seconds=1)
    world.send_at([0, 10, 100, 110], "policy", "first")
    world.send_at([20, 40, 111, 200], "policy", "second")
    world.send_at([30, 112], "policy", "third")
    world.send_at([300], "policy", "stranger", continues=True)
    world.send_at([400], "policy", "second", reset=True)
    world.run()

    def steps(client):
        return [getattr(o, "reason", None) or o.timing.step for o in world.of("policy", client)]

    assert steps("first") == [1, 2, "state_lost", 1]
    assert steps("second") == [1, 2, 3, 4, 1]
    assert steps("third") == [1, "state_lost"]
    assert steps("stranger") == ["state_lost"]
    assert len(world.workloads["policy"].states) == 2


@pytest.mark.parametrize("gbps", [25, 125])
def test_an_endless_stream_keeps_to_its_bandwidth_and_costs_no_deadline(gbps):
    talk = job(4, profile={"traffic_mib": 1000}, bandwidth_gbps=gbps)
    world = World(admitted({"talk": talk, "camera": job(1, 50, 6)}, "thor"), 5, ["talk"])
    stream = world.workloads["talk"]
    world.send_at([0], "talk")
    world.send_periodically("camera", 50)
    assert set(world.run().reasons("camera")) == {"ok"}
    assert world.of("talk")[0].timing.parts == stream.counters.parts
    assert stream.counters.parts * stream.reservation.job_bytes / world.clock.now == pytest.approx(
        gbps, rel=0.03
    )


def steps_of(*jobs, max_states=4):
    """Each job is a client and its options. Gives each one's step number, or why it had none."""
    world = World(admitted({"policy": job(5, state={"a": "b"}, max_states=max_states)}), seconds=1)
    for number, (client, options) in enumerate(jobs):
        world.send_at([10 * number], "policy", client, **options)
    return [getattr(o, "reason", None) or o.timing.step for o in world.run().of("policy")]


def test_a_step_whose_result_is_not_sent_is_not_committed():
    plain, unsent = ("arm", {}), ("arm", {"sent": False})
    unsent_reset = "arm", {"sent": False, "reset": True}
    assert steps_of(plain, unsent, plain, unsent_reset, plain) == [1, 2, 2, 1, 3]


def test_a_reset_that_is_not_committed_does_not_hide_a_loss():
    plain, unsent_reset = ("arm", {}), ("arm", {"sent": False, "reset": True})
    got = steps_of(plain, ("leg", {}), unsent_reset, plain, plain, max_states=1)
    assert got == [1, 1, 1, "state_lost", 1]


@pytest.mark.parametrize("first", [None, "a"])
def test_a_session_that_was_taken_over_is_told_and_then_has_a_state_of_its_own(first):
    a, b = ("arm", {"session": first}), ("arm", {"session": "b"})
    assert steps_of(a, b, a, a, b, a) == [1, 2, "state_lost", 1, 3, 2]


def test_a_restarted_program_hears_once_that_its_state_was_lost():
    runs = [("arm", {"session": str(number)}) for number in range(5)]
    got = steps_of(*runs[:2], ("leg", {}), *runs[2:], max_states=1)
    assert got == [1, 2, 1, "state_lost", 1, 2]


def test_sessions_that_do_not_inherit_hand_nothing_on_and_leave_room_for_other_names():
    apart = [("arm", {"session": str(number), "inherit": False}) for number in range(4)]
    got = steps_of(("leg", {}), *apart, ("arm", {"session": "new"}), ("leg", {}), max_states=3)
    assert got == [1, 1, 1, 1, 1, 1, 2]
