"""Which model is taken out, and for how long."""

import math

import pytest

from schedd.config.schema import SupervisionConfig
from schedd.daemon.workers.restart_policy import RestartPolicy


def strikes(*names, critical=()):
    made = RestartPolicy(names, SupervisionConfig(max_failures=3, retry_s=30))
    made.critical = set(critical)
    return made


def fail(record, times, *suspects, lasted_s=0):
    culprits = []
    for _ in range(times):
        record.served(lasted_s)
        culprits.append(record.fail(set(suspects), now=0))
    return culprits


@pytest.mark.parametrize(("critical", "longest_s"), [((), 30), (("a",), 2)])
def test_idle_losses_back_off_and_blame_no_one(critical, longest_s):
    record, delays = strikes("a", critical=critical), []
    for _ in range(2000):
        assert fail(record, 1) == [None]
        delays.append(record.delay_s)
    assert (delays[:3], delays[-1]) == ([0.1, 0.2, 0.4], longest_s)
    fail(record, 1, lasted_s=60)
    assert record.delay_s == 0.1


def test_rests_double_and_one_failure_ends_a_new_try():
    record = strikes("a", "b")
    assert fail(record, 3, "a") == [None, None, "a"]
    assert (record.rested(29), record.rested(30)) == ([], ["a"])
    for rest_s in (60, 120, 240, 480, 960, 960):
        record.bring_back("a")
        assert (fail(record, 1, "a"), record.rest_s("a")) == (["a"], rest_s)
    record.bring_back("a")
    assert fail(record, 5, "a", lasted_s=60) == [None] * 5


def test_poison_cannot_keep_a_lone_critical_model_out():
    record = strikes("a", critical="a")
    assert fail(record, 100, "a", lasted_s=10) == [None] * 100
    assert fail(record, 2, "a") == [None, "a"]
    for _ in range(10):
        assert record.rested(30) == ["a"]
        record.bring_back("a")
        assert fail(record, 1, "a") == ["a"]


def test_a_background_model_never_restarts_a_critical_neighbour_to_return():
    record = strikes("urgent", "idle", critical=["urgent"])
    assert fail(record, 3, "urgent", "idle")[-1] == "idle"
    assert (record.rest_s("idle"), record.rested(1e9)) == (math.inf, [])


@pytest.mark.parametrize("guilty", ["a", "b", "c"])
def test_of_models_that_always_ran_together_only_the_guilty_one_stays_out(guilty):
    record = strikes("a", "b", "c", critical="c")
    for _ in range(6):
        if guilty not in record.out:
            fail(record, 1, *({"a", "b", "c"} - record.out))
    assert record.out == {guilty}
