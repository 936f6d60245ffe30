import math

import pytest

from schedd.errors import ScheddError
from schedd.trials.bench import records
from schedd.trials.bench.alternatives import best_split
from schedd.trials.bench.records import Model, Pace, Round
from schedd.trials.bench.report import report
from schedd.trials.bench.sender import Latencies
from schedd.trials.bench.setups import choose
from schedd.trials.bench.summary import calls_of, disb_rows, rows_of
from schedd.trials.bench.targets import call_targets, interference_targets


def played(setup, background, slowest, run="1", pace=None, variant=None):
    """100 jobs in a second, of which two are as slow as that."""
    latencies = {"resnet": Latencies([1.0] * 98 + [slowest] * 2)}
    return Round(setup, variant, background, latencies, 1, pace, run=run)


def rounds(setup, alone, loaded, background="vit", **more):
    return [played(setup, None, alone, **more), played(setup, background, loaded, **more)] * 2


def test_added_p99_and_throughput():
    (row,) = rows_of(
        [
            Model("resnet", replay_ms=1),
            Round("socket", None, "vit", pace=Pace(40, 0.5), run="1"),
            played("socket", None, 1.5),
            played("socket", None, 1.25),
            played("socket", "vit", 2, pace=Pace(50, 1)),
            played("socket", "vit", 2, pace=Pace(58, 1)),
        ]
    )
    assert (row.jobs, row.client.alone_p99, row.client.added_p99) == (200, 1.25, 0.75)
    assert (row.control, row.interval) == (-0.25, (0.5, 0.75))
    assert (row.free, row.throughput) == pytest.approx((0.9, 54 / (80 * 0.9)))


@pytest.mark.parametrize("alone, loaded", [(1, None), (None, 1), (None, None)])
def test_a_tail_of_misses_meets_no_target(alone, loaded):
    rows = rows_of(rounds("socket", alone, loaded) + rounds("mps", 1, 5))
    assert rows[0].client.added_p99 == math.inf
    assert [target.met for target in interference_targets(rows)] == [False, False]


def test_a_baseline_comes_only_from_the_runs_and_split_of_its_row():
    found = rows_of(
        rounds("green", 2, 3, variant="a")
        + rounds("green", 7, 9, "gemm", variant="b")
        + rounds("green", 20, 24, "decode", variant="a", run="2")
    )
    assert [row.client.added_p99 for row in found] == [1, 4, 2]


def test_targets_go_by_the_best_alternative_under_the_same_arrivals():
    tails = {"socket": 1.2, "socket-poisson": 3, "mps": 9, "green": 1.3, "processes-poisson": 3.5}
    rows = rows_of([r for name, ms in tails.items() for r in rounds(name, 1, ms, "gemm")])
    assert [(t.what, round(t.limit, 2), t.met) for t in interference_targets(rows)] == [
        ("socket, gemm: added p99", 0.25, True),
        ("socket, gemm: against half of green", 0.15, False),
        ("socket-poisson, gemm: against processes-poisson", 2.5, True),
    ]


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
    assert [(t.value, t.met) for t in call_targets(calls)] == [(0.25, True), (0.75, False)]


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
    document = report(rounds("socket", 1, None) + rounds("mps", 1, 5), tmp_path / "out")
    assert [row["client"]["added_p99"] for row in document["interference"]] == [None, 4]
    assert "missed" in capsys.readouterr().out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ScheddError, match=r"give a \.jsonl file"):
        records.read([tmp_path / "out.json"])
