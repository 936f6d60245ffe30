"""Which jobs the scheduler lets a worker start by itself. The simulation checks each such start."""

from schedd.policies.base import Ticket
from schedd.protocol.messages import Options, Request
from schedd.protocol.topics import JobId
from schedd.scheduler import events
from schedd.scheduler.job import Job
from tests.planning import admitted, job, outside
from tests.scheduler.simulation import MS, World


def test_a_workload_is_armed_only_while_nothing_would_go_before_it():
    world = World(admitted({"urgent": job(1, 100, 5), "less": job(3, 50)}), seconds=0.2)
    armed = []
    for name in ("urgent", "less"):
        world.send_at([0], name)
    world.send_at([100], "urgent")
    world.send_at([150], "less")
    for at_ms in (50, 100.5, 151):
        world.clock.call_at(
            at_ms * MS, lambda: armed.append({n for n, m in world.models.items() if m.permits})
        )
    world.run()
    assert armed == [{"urgent", "less"}, set(), {"urgent"}]
    assert [each.counters.armed for each in world.workloads.values()] == [1, 1]


def test_a_worker_is_disarmed_before_a_more_urgent_hold_is_granted():
    world = World(admitted({"render": outside(2, 100), "less": job(3, 20)}), seconds=0.1)
    permits, less = [], world.models["less"]
    world.send_at([0], "less")
    world.clock.call_at(49 * MS, lambda: permits.append(bool(less.permits)))

    def on_grant(_):
        permits.append(bool(less.permits))

    hold = Job(JobId("render", "a", "1"), Ticket(50 * MS, 50 * MS), Request(Options()), on_grant)
    arrived = events.Arrived(world.workloads["render"], hold)
    world.clock.call_at(50 * MS, lambda: world.driver.post(arrived))
    world.run()
    assert permits == [True, False]


def test_jobs_are_chained_only_where_the_policy_has_no_other_choice():
    def chains(*busy, **settings):
        world = World(admitted({"a": job(2), "b": job(2)}, **settings), seconds=0.1)
        for name in busy:
            world.keep_busy(name)
        world.clock.call_at(99 * MS, lambda: counts.append(world.models["a"].chains))
        world.run()

    counts = []
    chains("a")
    chains("a", "b")
    chains("a", policy="fair")
    assert counts[0] > 40 and counts[1:] == [0, 0]


def test_a_run_whose_job_was_withdrawn_as_it_started_is_still_preempted():
    world = World(admitted({"camera": job(1, 10, 5), "busy": job(20)}), seconds=0.1)
    busy = world.workloads["busy"]
    world.send_at([0, 1], "busy")

    def withdraw_too_late():
        model = world.models["busy"]
        model.chain = lambda *_: None
        world.driver.post(events.Cancelled(busy, JobId("busy", "a", "1")))

    world.clock.call_at(19 * MS, withdraw_too_late)
    world.send_at([25], "camera")
    world.run()
    assert world.reasons("busy") == ["ok", "cancelled"]
    steps = [step for _, step, *about in world.driver.journal if about[-1] == "withdrawn"]
    assert steps == ["start", "pause", "resume", "end"]
