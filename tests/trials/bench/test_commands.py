"""Each benchmark from end to end, on the CPU. Nothing here depends on how fast it was."""

import json
import subprocess
import sys

import tomli_w

from schedd.trials import catalog
from tests.support import ROOT, schedd
from tests.trials.bench import declared


def bench(tmp_path, words):
    where = "--device", "cpu", "--out", tmp_path / "run"
    done = schedd("bench", *words.split(), *where, "--json", module=declared.__name__)
    print(done.stderr)
    return done.returncode, json.loads(done.stdout)


def test_a_contender_fails_alone_and_the_report_can_be_made_again(tmp_path):
    setups = "socket,mqtt=8,mqtt-poisson,policy=20,processes,streams,green,mps"
    status, found = bench(
        tmp_path, f"--setups {setups} --backgrounds gemm --jobs 12 --other-jobs 8 --settle-jobs 1"
    )
    assert {failure["what"] for failure in found["failures"]} == {"green", "mps"} and status == 1
    rows = {row["setup"]: row for row in found["interference"]}
    assert {name: row["jobs"] for name, row in rows.items()} == {
        "socket": 12,
        "mqtt": 8,
        "mqtt-poisson": 8,
        "policy": 20,
        "processes": 8,
        "streams": 8,
    }
    assert all(row["misses"] == 0 and row["solo_per_s"] > 0 for row in rows.values())
    assert [name for name, row in rows.items() if not row["bare"]] == ["policy"]
    assert (rows["socket"]["differing"], rows["policy"]["lost_steps"]) == (0, 0)
    added = rows["socket"]["added"]
    assert 0 < added["in_daemon"]["alone_p50"] < added["client"]["alone_p50"]
    assert [(own["setup"], bool(own["echo"])) for own in found["own_time"]] == [
        ("socket", False),
        ("mqtt", True),
    ]
    assert {each["setup"]: each["jobs"] for each in found["stalls"]}["bare"] == 12

    again = schedd("bench", "report", tmp_path / "run.jsonl", "--out", tmp_path / "again", "--json")
    assert json.loads(again.stdout) == found
    assert (tmp_path / "again.png").exists()
    refused = schedd("bench", "--device", "cpu", "--out", tmp_path / "run")
    assert "choose another --out" in refused.stderr


def test_a_gpu_that_is_not_there_is_refused_before_anything_starts(tmp_path):
    refused = schedd("bench", "--device", "cuda:99", "--out", tmp_path / "run")
    (line,) = refused.stderr.splitlines()
    assert refused.returncode == 1 and "no usable GPU" in line and "--device cpu" in line
    assert not list(tmp_path.iterdir())


def test_disb(tmp_path):
    status, found = bench(tmp_path, "disb --workloads A,REAL --seconds 0.5")
    assert status == 0
    a, real = found["disb"]
    assert (a["jobs"], list(a["by_model"]), len(real["by_model"])) == (50, ["vgg19"], 5)
    assert all(row["misses"] == row["misses_alone"] == 0 for row in (a, real))


def test_overhead(tmp_path):
    status, found = bench(tmp_path, "overhead --parts calls,small-jobs --seconds 0.05")
    assert (status, found["failures"]) == (0, [])
    assert [call["problem"] for call in found["calls"]] == [None] * 40
    assert len(found["targets"]) == 11


def test_the_robot_reports_each_workload(tmp_path):
    workloads = {
        "policy": catalog.policy() | catalog.critical(5, 20_000, sources=2),
        "render": {"kind": "external", "run_ms": 10} | catalog.critical(5, 20_000),
        "other": catalog.small(),
    }
    config = tmp_path / "robot.toml"
    config.write_text(tomli_w.dumps({"device": {"id": "cpu"}, "workloads": workloads}))
    script = [sys.executable, ROOT / "benchmarks/humanoid.py", config]
    lines = subprocess.check_output([*script, "--seconds", "1", "--alone-seconds", "1"])
    policy, render, other = map(json.loads, lines.splitlines())
    assert (policy["jobs"], policy["misses"], render["jobs"], render["misses"]) == (10, 0, 5, 0)
    assert other.keys() == {"workload", "jobs_per_s", "jobs_per_s_alone"}
