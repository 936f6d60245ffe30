"""Which model is quarantined, and for how long."""

import math

import pytest

from schedd.config.schema import SupervisionConfig
from schedd.daemon.workers.restart_policy import RestartPolicy


def new_policy(*names, critical=()):
    made = RestartPolicy(names, SupervisionConfig(max_failures=3, retry_s=30))
    made.critical = set(critical)
    return made


def fail(policy, times, *suspects, lasted_s=0):
    culprits = []
    for _ in range(times):
        policy.served(lasted_s)
        culprits.append(policy.fail(set(suspects), now=0))
    return culprits


@pytest.mark.parametrize(("critical", "longest_s"), [((), 30), (("a",), 2)])
def test_idle_losses_back_off_and_blame_no_one(critical, longest_s):
    policy, delays = new_policy("a", critical=critical), []
    for _ in range(2000):
        assert fail(policy, 1) == [None]
        delays.append(policy.delay_s)
    assert (delays[:3], delays[-1]) == ([0.1, 0.2, 0.4], longest_s)
    fail(policy, 1, lasted_s=60)
    assert policy.delay_s == 0.1


def test_the_back_off_doubles_and_one_failure_ends_a_new_try():
    policy = new_policy("a", "b")
    assert fail(policy, 3, "a") == [None, None, "a"]
    assert (policy.due(29), policy.due(30)) == ([], ["a"])
    for backoff_s in (60, 120, 240, 480, 960, 960):
        policy.release("a")
        assert (fail(policy, 1, "a"), policy.backoff_s("a")) == (["a"], backoff_s)
    policy.release("a")
    assert fail(policy, 5, "a", lasted_s=60) == [None] * 5


def test_poison_cannot_keep_a_lone_critical_model_out():
    policy = new_policy("a", critical="a")
    assert fail(policy, 100, "a", lasted_s=10) == [None] * 100
    assert fail(policy, 2, "a") == [None, "a"]
    for _ in range(10):
        assert policy.due(30) == ["a"]
        policy.release("a")
        assert fail(policy, 1, "a") == ["a"]


def test_a_background_model_never_restarts_a_critical_neighbour_to_return():
    policy = new_policy("urgent", "idle", critical=["urgent"])
    assert fail(policy, 3, "urgent", "idle")[-1] == "idle"
    assert (policy.backoff_s("idle"), policy.due(1e9)) == (math.inf, [])


@pytest.mark.parametrize("guilty", ["a", "b", "c"])
def test_of_models_that_always_ran_together_only_the_guilty_one_stays_out(guilty):
    policy = new_policy("a", "b", "c", critical="c")
    for _ in range(6):
        if guilty not in policy.quarantined:
            fail(policy, 1, *({"a", "b", "c"} - policy.quarantined))
    assert policy.quarantined == {guilty}
