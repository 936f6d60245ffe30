"""On paper, an H100 admits what the benchmarks ask for, and those terms cover their arrivals."""

import pytest

from schedd.trials.bench import disb_workloads
from schedd.trials.bench.arrivals import burst_for, periodic
from schedd.trials.bench.plan import InterferencePlan
from schedd.trials.bench.setups import BACKGROUNDS, choose, with_references
from tests.planning import admitted, job


def most_over_rate(times, rate_hz):
    """By the definition: the most jobs in any stretch, beyond what the rate gives it."""
    return max(
        later - first + 1 - (times[later] - times[first]) * rate_hz
        for first in range(len(times))
        for later in range(first, len(times))
    )


def test_a_burst_is_the_most_jobs_ahead_of_the_rate():
    assert burst_for([periodic(100, 50)], 100) == 1
    assert burst_for([[0, 0.001, 0.002, 0.5]], 100) == 3
    assert burst_for([[0.5, 0.501], [0.001, 0.002]], 100) == 4


def test_the_trace_is_disbs():
    counts = {model: len(times) for model, times in disb_workloads.real_trace().items()}
    assert list(counts.values()) == [560, 375, 202, 374, 173]


@pytest.mark.parametrize("run_ms", [1, 4])
@pytest.mark.parametrize("seconds", [4, 60])
@pytest.mark.parametrize("workload", disb_workloads.BACKGROUNDS)
def test_disb_is_admitted(workload, seconds, run_ms):
    planned = disb_workloads.schedule(workload, seconds, {})
    critical = {model: job(run_ms) | terms for model, terms in planned.terms.items()}
    assert not admitted(critical | {f"{model}-b": job(run_ms) for model in critical}).refused
    for arrivals in planned.rounds:
        for model, times in arrivals.items():
            terms = planned.terms[model]
            assert not times or most_over_rate(times, terms["rate_hz"]) <= terms.get("burst", 1.001)


def test_a_short_real_run_samples_the_whole_trace_and_a_long_one_all_of_it():
    for seconds, share in ((8, 8 / 38), (60, 1)):
        rounds = disb_workloads.schedule("REAL", seconds, {}).rounds
        counted = [
            t for r in rounds for ts in r.values() for t in ts if t >= disb_workloads.WARMUP_S
        ]
        assert len(counted) == pytest.approx(1660 * share, rel=0.02 if share == 1 else 0.15)
        assert rounds[0]["vgg19"] and not rounds[-1]["vgg19"]  # it falls silent at 29 s


def test_d_is_staggered_by_the_models_times():
    (arrivals,) = disb_workloads.schedule("D", 1, dict.fromkeys(disb_workloads.MODELS, 2)).rounds
    assert [times[0] for times in arrivals.values()] == pytest.approx(
        [0, 0.002, 0.004, 0.006, 0.008]
    )


def test_every_set_up_is_admitted_and_gets_its_jobs():
    chosen = with_references(choose(["all", "untuned"], 3000, 3001))
    plan = InterferencePlan(chosen, list(BACKGROUNDS))
    times = {"resnet": 1.2, "detr": 5, "whisper": 1.5, "distilbert": 0.8, "gpt2": 1.2}
    models = {name: job(ms) for name, ms in (times | {"policy": 0.3}).items()}
    models |= {name: job(10, profile={"blocking_ms": 1.5}) for name in BACKGROUNDS}
    assert len(plan.stages()) == 4
    assert sorted(name for names in plan.stages() for name in names) == sorted(chosen)
    for names in plan.stages():
        assert not admitted(plan.workloads(names, models, 100)).refused
    for name, jobs in plan.jobs.items():
        assert sum(len(turn.times) - turn.skip for turn in plan.turns(name)) == jobs


def test_the_bare_line_has_the_arrivals_of_every_set_up_that_it_is_for():
    chosen = with_references({"socket-poisson": 250, "processes-poisson": 130})
    plan = InterferencePlan(chosen, ["vit"])
    bare = plan.turns("bare-poisson")
    for turn in plan.turns("socket-poisson") + plan.turns("processes-poisson"):
        assert turn.times == bare[turn.number].times[: len(turn.times)]
