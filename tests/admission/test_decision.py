import json
import math

import pytest

from schedd.admission.profile import Profile, ProfiledOn, Times
from schedd.admission.response_time import Task, response_time
from schedd.admission.traffic import off_chip_bytes
from tests.planning import admitted, job, outside
from tests.support import ROOT, schedd

THOR_MIG = {
    "device": {"split": "mig"},
    "partitions": {"display": {"sms": 12, "graphics": True}, "control": {"sms": 8}},
}


def humanoid(slow_hz):
    return {
        "policy": job(1, 50),
        "detect": job(4, 30, sources=2),
        "pose": job(2, 30, sources=2),
        "render": outside(3, 60),
        "plan": job(90, slow_hz),
    }


def task(name, rank, cost_ms, period_ms=math.inf, blocking_ms=0.0, **rest):
    return Task(name, (rank,), cost_ms, blocking_ms, period_ms=period_ms, **rest)


@pytest.mark.parametrize("record", ["thor", "h100"])
def test_no_needless_refusals(record):
    assert not admitted(humanoid(2), record).refused
    refused = admitted(humanoid(10), record).refused
    assert list(refused) == ["plan"]
    assert "time on device: " in refused["plan"].reason
    assert refused["plan"].suggestions[0] == "rate_hz = 2.8 and deadline_ms = 357"


def test_response_times_worked_by_hand():
    first, second = task("first", 0, 3, 7.01), task("second", 1, 3, 12.01)
    assert response_time(task("third", 2, 5, 20.01), [first, second]).total_ms == 20
    # With a deadline past the period, the fifth job is the slowest, not the first (114).
    # Equals go in order of arrival, so the short one's later jobs are no obstacle.
    assert response_time(task("long", 0, 30, 100), [task("short", 0, 2, 5)]).total_ms == 32
    assert response_time(task("b", 1, 62, 100), [task("a", 0, 26, 70.001)]).total_ms == 118
    assert response_time(task("a", 0, 1, 10, lead_ms=20, sources=2), []).total_ms == 6
    assert response_time(task("b", 1, 6, 10), [task("a", 0, 5, 10)]).total_ms == math.inf


def test_idling_is_charged_once_a_source_in_a_busy_time():
    quick = task("quick", 0, 1, 10, sources=2, cold_ms=0.5)
    assert response_time(task("slow", 1, 40, 100, cold_ms=3), [quick]).total_ms == 40 + 3 + 12 + 1


def test_blocking_is_a_stretch_a_whole_run_or_the_drivers_slices():
    def blocked(**rest):
        ours = task("ours", 0, 3, 100, gpu_process="p")
        return response_time(ours, [task("theirs", 1, 50, **rest)]).total_ms - 3

    assert blocked(blocking_ms=1.5, gpu_process="q") == 1.5
    assert blocked(blocking_ms=None, gpu_process="p") == 50
    assert blocked(blocking_ms=None, gpu_process="q") == pytest.approx(2 * 2.3)


def test_each_way_out_passes_and_is_nearly_the_best():
    def with_late(**changes):
        return admitted({"first": job(5, 100), "late": job(12, 20, 20) | changes})

    refusal = with_late().refused["late"]
    assert "late is due in 20 ms, but 1 x 13 late + 4 x 5.76 first + 1.2 overhead" in refusal.reason
    (change,) = refusal.suggestions
    deadline_ms = float(change.removeprefix("deadline_ms = "))
    assert not with_late(deadline_ms=deadline_ms).refused
    assert with_late(deadline_ms=deadline_ms * 0.98).refused

    (change,) = with_late(rate_hz=60, deadline_ms=100).refused["late"].suggestions
    rate_hz = float(change.removeprefix("rate_hz = "))
    assert not with_late(rate_hz=rate_hz, deadline_ms=100).refused
    assert with_late(rate_hz=rate_hz * 1.02, deadline_ms=100).refused


def test_placement_finds_room_and_a_pinned_workload_is_told_where():
    workloads = {"a": job(7, 100, 15), "b": job(1, 10), "c": job(1, 10), "d": job(7, 100, 15)}
    placement = admitted(workloads, "thor", **THOR_MIG).placement
    assert placement["a"] != placement["d"]
    pinned = {name: {**workload, "partition": "control"} for name, workload in workloads.items()}
    assert 'partition = "display"' in admitted(pinned, "thor", **THOR_MIG).refused["d"].suggestions


def test_graphics_stays_on_the_graphics_partition_even_when_it_is_full():
    workloads = {
        "busy": job(7, 100, 15, partition="display"),
        "render": outside(8, 60, graphics=True),
    }
    refusal = admitted(workloads, "thor", **THOR_MIG).refused["render"]
    assert not any("partition" in change for change in refusal.suggestions)
    del workloads["busy"]
    assert admitted(workloads, "thor", **THOR_MIG).placement == {"render": "display"}


def test_an_optional_workload_gives_way_however_urgent_it_is():
    admission = admitted({"extra": job(3, 200, 5.9, required=False), "needed": job(10, 50)})
    assert (list(admission.admitted), admission.blocked) == (["needed"], None)
    assert admission.refused["extra"].reason.startswith("time")


def test_thor_shares_memory_and_bandwidth_and_an_h100s_instances_do_not():
    def pair(**use):
        return {p: outside(1, 10, partition=p, **use) for p in ("display", "control")}

    thor = admitted(pair(bandwidth_gbps=150), "thor", **THOR_MIG)
    assert "150 display + 150 control = 300 of 259.3 GB/s" in thor.refused["control"].reason
    assert "memory on" in admitted(pair(memory_mib=70_000), "thor", **THOR_MIG).blocked
    assert [c.units for c in thor.supply.capacities.values()] == [12, 8]

    halves = {"device": {"split": "mig"}, "partitions": {p: {"sms": 60} for p in pair()}}
    assert not admitted(pair(memory_mib=30_000, bandwidth_gbps=1200), **halves).refused
    assert len(admitted(pair(memory_mib=45_000), **halves).refused) == 2


def test_thread_time_must_fit():
    def wide(threads):
        workload = job(60, 10, 1000, profile={"threads": threads})
        return admitted({"wide": workload}, "thor", admission={"headroom": 0.5})

    assert "residency on device: 18,524 wide = 18,524 of 15,360 threads" in wide(30_720).blocked
    assert not wide(20_000).refused


def test_the_roofline_overrules_an_impossible_declaration():
    assert admitted({"decode": job(1, 10, 10, profile={"traffic_mib": 4000})}, "thor").refused


def test_policies_without_ranks_promise_nothing():
    admission = admitted({"fast": job(1, 100), "heavy": job(500)}, policy="fifo")
    assert admission.analysis.response(admission.admitted["fast"]) is None


def test_a_workload_without_any_profile_is_refused_not_guessed():
    assert "profile = { run_ms" in admitted({"unknown": {"model": "m.onnx"}}).blocked


def test_a_profile_from_elsewhere_is_slowed_and_marked():
    h100 = ProfiledOn("H100", 132, 3000)
    profile = Profile(
        origin="measured", profiled_on=h100, back_to_back=Times(1, 2), blocking_ms=0.1
    )
    assert profile.moved_to(h100) is profile
    moved = profile.moved_to(ProfiledOn("Thor", 20, 300))
    assert (moved.origin, moved.back_to_back, moved.blocking_ms) == ("estimate", Times(10, 20), 1)


def test_only_the_gaps_that_a_rate_leaves_count():
    idle = {10: Times(2, 2), 100: Times(3, 3), 400: Times(9, 9)}
    times = {"back_to_back": Times(1, 1), "after_idle": idle, "contended": Times(4, 4)}
    profile = Profile(origin="measured", blocking_ms=None, **times)
    assert [profile.at_pace(p, contended=False).high_ms for p in (0, 5, 33, 2000)] == [1, 2, 3, 9]
    assert profile.at_pace(5, contended=True).high_ms == 4


def test_off_chip_bytes_leave_out_what_the_cache_holds():
    accesses = [(1, 40), (2, 40), (1, 40), (3, 40), (2, 40), (9, 500), (9, 500)]
    assert off_chip_bytes(accesses, 100) == 40 + 40 + 40 + 40 + 500 + 500


@pytest.mark.parametrize("name", ["thor", "orin", "h100"])
def test_shipped_configs_are_admitted_on_their_device(name):
    done = schedd("plan", ROOT / f"configs/{name}.toml", "--record", name, "--json")
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["ok"], len(plan["partitions"])) == (0, True, 2)
    assert plan["workloads"]["detect"]["predicted_ms"] > 3
    for partition in plan["partitions"].values():
        assert list(partition["budgets"]) == ["time", "residency", "bandwidth", "memory"]


def test_plan_shows_bars_and_exits_1_with_a_way_out(tmp_path):
    config = (ROOT / "configs/thor.toml").read_text().replace("deadline_ms = 20", "deadline_ms = 9")
    (tmp_path / "tight.toml").write_text(config)
    done = schedd("plan", tmp_path / "tight.toml", "--record", "thor")
    assert done.returncode == 1
    assert "time      [#######.............] 36.4 of 100.0 %" in done.stdout
    assert "detect: REFUSED\n  time: detect is due in 9 ms, but 2 x 6.62 detect" in done.stdout
    assert "would pass with deadline_ms = 14.5" in done.stdout
