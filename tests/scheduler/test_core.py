"""The scheduler as a state machine: who may start a job, and who may change one."""

import ast
import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schedd import policies
from schedd.policies.base import Plan, Ticket
from schedd.policies.ranked import DeadlinePolicy
from schedd.protocol.messages import Options, Request
from schedd.protocol.topics import JobId
from schedd.scheduler import events
from schedd.scheduler.job import MOVES, IllegalMove, Job
from schedd.scheduler.workload import Workload
from tests.planning import admitted, job, outside
from tests.scheduler.simulation import MS, World
from tests.scheduler.test_simulated import drive, random_set
from tests.support import ROOT


class Custom(DeadlinePolicy):
    """It claims to keep ranks, which is what would let a scheduler think that it need not ask."""

    def __init__(self, plan):
        self.plan = plan

    def interrupts(self, workload, other):
        return True


def world_under(plan, workloads, seconds):
    with mock.patch.dict(policies._BUILT_IN, custom=Custom(plan)):
        policies.policy_named.cache_clear()
        return World(admitted(workloads, "thor", policy="custom"), seconds)


def started(world):
    return [(at_ns, name) for at_ns, step, name, *_ in world.driver.journal if step == "start"]


@pytest.mark.parametrize("workload", [job(1, 100), job(1) | {"deadline_ms": 5}, outside(1, 100)])
@pytest.mark.parametrize("header_first", [False, True])
def test_nothing_runs_if_the_policy_runs_nothing(workload, header_first):
    world = world_under(lambda view: Plan(), {"lone": workload}, seconds=0.3)
    for at_ms in range(0, 300, 10) if header_first else ():
        seen = events.HeaderSeen(world.workloads["lone"])
        world.clock.call_at(at_ms * MS, lambda seen=seen: world.driver.post(seen))
    world.send_periodically("lone", 100)
    assert set(world.run().reasons("lone")) <= {"deadline", "too_late"}
    assert started(world) == []


def test_a_job_waits_until_the_policy_asks_to_be_woken():
    def plan(view):
        return Plan(view.lanes) if view.now_ns >= 7 * MS else Plan((), 7 * MS)

    world = world_under(plan, {"camera": job(1, 10)}, seconds=0.1)
    world.send_at([0], "camera")
    assert started(world.run()) == [(7 * MS, "camera")]


def test_background_work_goes_first_if_the_policy_says_so():
    def plan(view):
        return Plan([min(view.lanes, key=lambda lane: lane.workload.critical)])

    world = world_under(plan, {"camera": job(5, 10), "chore": job(5)}, seconds=0.1)
    world.send_at([0], "camera")
    world.send_at([1], "chore")
    assert world.run().of("chore")[0].timing.queue_ms == 0
    assert world.of("camera")[0].timing.paused_ms > 5


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_every_start_and_resumption_is_in_a_plan_of_that_moment(seed):
    rng, planned = random.Random(seed), set()

    def plan(view):
        run = rng.sample(view.lanes, rng.choice([0, 1, 1, 1]))
        planned.update((view.now_ns, lane.workload.name) for lane in run)
        return Plan(run, view.now_ns + MS)

    world = drive(world_under(plan, random_set(rng), seconds=0.3), rng)
    moves = {
        (at, name) for at, step, name, *_ in world.driver.journal if step in ("start", "resume")
    }
    assert moves <= planned
    assert moves or not world.sent


def test_every_way_through_the_table_has_one_answer():
    seen, pending = set(), [("new", 0)]
    while pending:
        seen.add(here := pending.pop())
        phase, answers = here
        onward = {(to, answers + (move == "answer")) for move, to in MOVES[phase].items()}
        pending += onward - seen
        assert answers <= 1
    assert {phase for phase, _ in seen} == MOVES.keys()
    assert [each for each in seen if not MOVES[each[0]]] == [("done", 1)]


def test_a_second_answer_is_an_error_that_names_the_job():
    once = Job(JobId("w", "c", "7"), Ticket(0, 0), Request(Options()), print)
    once.move("answer", 0)
    with pytest.raises(IllegalMove, match=r"'7'.* cannot answer, as it is done"):
        once.move("answer", 1)


def test_only_the_scheduler_assigns_to_workloads_and_started_jobs():
    fields = {*vars(Workload("w", "p")), *Job.__slots__}
    found = [
        f"{path}:{node.lineno}"
        for path in (ROOT / "schedd/daemon").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in fields
        and ast.unparse(node.value).lower().endswith(("workload", "job", "w"))
    ]
    assert found == []
