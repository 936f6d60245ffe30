import pytest

from schedd.errors import ScheddError
from schedd.protocol.messages import Timing
from schedd.trials.bench.alternatives import best_split
from schedd.trials.bench.records import Model, Pace, Round, read
from schedd.trials.bench.report import report
from schedd.trials.bench.sender import Latencies, Sent, lost_steps
from schedd.trials.bench.setups import choose
from schedd.trials.bench.slow_jobs import slow_jobs, watched
from schedd.trials.bench.summary import calls_of, disb_rows, own_times, rows_of
from schedd.trials.bench.targets import call_targets, interference_targets
from schedd.trials.bench.timer import stalls_of


def played(setup, background, slowest, run="1", pace=None, variant=None, number=0):
    """100 jobs in a second, of which two are as slow as that."""
    latencies = {"resnet": Latencies([1.0] * 98 + [slowest] * 2)}
    return Round(setup, variant, background, latencies, 1, pace, number=number, run=run)


def verdicts(records):
    return {t.what: (round(t.value, 3), t.met) for t in interference_targets(rows_of(records))}


def test_a_row_is_measured_against_bare_and_against_itself_alone():
    (row,) = rows_of(
        [
            Model("resnet", replay_ms=1),
            Round("socket-poisson", None, "vit", pace=Pace(40, 0.5), run="1"),
            Round("mqtt", None, "vit", pace=Pace(1, 1), run="1"),
            Round("bare", None, "vit", pace=Pace(50, 0.5), run="1"),
            played("bare", None, 1.6),
            played("socket", None, 1.5),
            played("socket", None, 1.25),
            played("socket", "vit", 2, pace=Pace(50, 1)),
            played("socket", "vit", 2, pace=Pace(58, 1)),
        ]
    )
    assert (row.jobs, row.loaded.p99, row.interval) == (200, 2, (2, 2))
    assert (row.over_bare, row.excess, row.solo_share) == pytest.approx((1.25, 0.4, 0.8))
    added = row.added
    assert (added.client.added_p99, added.control, added.interval) == (0.75, -0.25, (0.5, 0.75))
    assert (row.free, row.throughput) == pytest.approx((0.9, 54 / (80 * 0.9)))


@pytest.mark.parametrize("bare, loaded", [(1, None), (None, 1), (None, None)])
def test_a_tail_of_misses_meets_no_target(bare, loaded):
    found = verdicts(
        [played("bare", None, bare), played("socket", "vit", loaded), played("mps", "vit", 5)]
    )
    assert [met for _, met in found.values()] == [False, False]


def test_bare_comes_only_from_the_runs_and_the_arrivals_of_its_row():
    found = rows_of(
        [
            *(played("bare", None, 2), played("green", "vit", 3)),
            *(played("bare", None, 20, run="2"), played("green", "decode", 24, run="2")),
            *(played("bare-poisson", None, 5), played("bare-poisson", None, 50, number=1)),
            played("socket-poisson", "gemm", 7),
        ]
    )
    assert [row.excess for row in found] == [1, 4, 2]


def test_targets_go_by_the_periodic_alternative_with_the_lowest_loaded_p99():
    tails = {"socket": 1.25, "socket-poisson": 3, "mps": 9, "green": 1.5, "processes-poisson": 1.1}
    records = [played("bare", None, 1), played("bare-poisson", None, 2.5)]
    records += [played(name, load, ms) for name, ms in tails.items() for load in ("vit", "gemm")]
    assert verdicts(records) == {
        "socket, vit: loaded p99 over bare": (1.25, False),
        "socket, vit: excess, over that of green": (0.5, False),
        "socket-poisson, vit: loaded p99 over bare": (1.2, True),
        "socket, gemm: loaded p99 over bare": (1.25, True),
        "socket, gemm: excess, over that of green": (0.5, False),
    }


def test_the_report_says_why_a_workload_was_not_armed(tmp_path, capsys):
    records = [played(setup, "vit", 1) for setup in ("socket", "mqtt", "mqtt", "mps")]
    records[0].armed = records[1].armed = True
    records[2].armed, records[2].not_armed = False, "its graph has no fixed shape"
    rows = report(records, tmp_path / "out")["interference"]
    assert [row["armed"] for row in rows] == [True, False, None]
    assert "mqtt was not armed: its graph has no fixed shape" in capsys.readouterr().out


def test_a_policy_must_lose_no_step_for_a_minute():
    def step(number):
        return Sent(0, 0, 0, Timing(0, 0, 0, 0, step=number), None)

    lost = lost_steps([step(4), step(5), Sent(0, 0, 0, None, "refused"), step(6), step(1), step(2)])
    latencies = {"policy": Latencies([0.2] * 10, lost_steps=lost)}
    found = verdicts([Round("policy", None, "vit", latencies, 30)])
    assert list(found.values()) == [(0.2, True), (2, False), (30, False)]


def test_own_time_over_mqtt_is_beyond_the_echo_of_the_same_run():
    medians = [("mqtt", 2, "1"), ("bare", 1, "1"), ("echo", 0.75, "1"), ("echo", 0.1, "2")]
    records = [Round(name, None, None, {"": Latencies([ms])}, run=run) for name, ms, run in medians]
    assert [(each.setup, each.own) for each in own_times(records)] == [("mqtt", 0.25)]


def test_a_stall_of_the_timer_explains_only_the_job_that_it_held_up():
    due = [number / 1e3 for number in range(40)]
    ended, free = [], 0
    for number, start in enumerate(due):
        ended.append(free := max(start, free) + {5: 0.0042, 25: 0.0032}.get(number, 0.0002))
    client = [(end - start) * 1e3 for start, end in zip(due, ended, strict=True)]
    latencies = {"policy": Latencies(client, late=[0] * 40, due_s=due, ended_s=ended)}
    woken = [tick / 2e3 for tick in range(80) if not 10 < tick < 18]
    assert stalls_of(woken) == [(0.0055, 0.009)]
    records = [Round("policy", None, "vit", latencies, stalls=stalls_of(woken))]
    slow = slow_jobs(records)
    assert [(round(job.excess, 3), job.by_host) for job in slow] == [(4, True), (3, False)]
    (row,) = watched(records, slow)
    assert (row.stalls, row.by_host, row.others) == (1, 1, 1)


def test_own_time_leaves_out_the_broker_the_model_and_the_copy():
    p50 = {
        "resnet, mqtt, shm": 2,
        "resnet, bare replay": 1,
        "handle, broker echo": 0.75,
        "1080p, socket, shm": 1.5,
        "224x224, socket, shm": 0.5,
        "1080p, bare replay": 0.375,
        "224x224, bare replay": 0.125,
    }
    calls = calls_of([Round("call", n, None, {n: Latencies([ms])}) for n, ms in p50.items()])
    assert [(t.value, t.met) for t in call_targets(calls)] == [(0.25, False), (0.75, False)]


def test_disb_weighs_each_client_alike():
    def both(background, quick, slow, pace=None):
        latencies = {"a": Latencies([quick] * 9), "b": Latencies([slow])}
        return Round("disb", "D", background, latencies, 2, pace)

    (row,) = disb_rows([both(None, 1, 3), both("best-effort", 1, 5, Pace(200, 2))])
    assert (row.mean_ratio, row.p99_ratio, row.total_per_s) == pytest.approx((1.5, 5 / 3, 105))


def test_a_pace_counts_whole_jobs_within_its_window():
    assert Pace.of([0.5, 1.25, 1.5, 1.75, 2.5], 1, 2) == Pace(2, 0.5)
    assert Pace.of([], 1, 3) == Pace(0, 2)


def test_the_best_split_starves_nobody():
    assert best_split([(0.5, 0.9), (0.3, 0.75), (0.1, 0.5)]) == 1
    assert best_split([(0.5, 0.6), (0.1, 0.5)]) == 1


def test_choosing_set_ups():
    assert choose(["mqtt", "mps", "green=7"], 30, 10) == {"mqtt": 30, "mps": 10, "green": 7}
    assert choose(["alternatives=5", "green=7"], 30, 10)["green"] == 7
    for word, message in (("greem", "did you mean 'green'"), ("green=many", "number of jobs")):
        with pytest.raises(ScheddError, match=message):
            choose([word], 30, 10)


def test_misses_are_drawn_and_written_as_such(tmp_path, capsys):
    records = [played("bare", None, 1), played("socket", "vit", None), played("mps", "vit", 6)]
    document = report(records, tmp_path / "out")
    assert [row["excess"] for row in document["interference"]] == [None, 5]
    assert "missed" in capsys.readouterr().out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ScheddError, match=r"give a \.jsonl file"):
        read([tmp_path / "out.json"])
