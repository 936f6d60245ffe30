"""The C++ client, whose checks are in cpp_calls.cpp, and a hold's overrun in Python's."""

import os
import re
import subprocess
import time
from pathlib import Path

from schedd.client import BlockingClient, HoldOverrun
from schedd.protocol.messages import Reason
from tests.onnx_text import write
from tests.support import NAME, ROOT, connect, critical, eventually, external, metric, serving

PICK = """(float[2] x, int64[1] index, string[1] text)
    => (float[1] y, string[1] said, bool[2] positive, float16[2] half) {
    y = Gather(x, index) said = Identity(text)
    positive = Cast<to = 9>(x) half = Cast<to = 10>(x)}"""
SUM = """(float[1] x, float[1] h_in) => (float[1] total, float[1] h_out) {
    h_out = Add(x, h_in) total = Identity(h_out)}"""
LOOP = """(int64[1] turns) => (int64[1] y) {y = Loop(turns, , turns) <body =
    each (int64 n, bool go, int64[1] a) => (bool on, int64[1] b) {on = Identity(go) b = Neg(a)}>}"""
ARMED = """(float[20000] x, float[1] gain, float[1] h_in)
    => (float[1] total, float[1] peak, float[1] h_out) {
    peak = ReduceMax(x) step = Mul(peak, gain) h_out = Add(step, h_in) total = Identity(h_out)}"""
FRAMED = "(uint8[1, 2, 2, 3] x) => (uint8[1, 2, 2, 3] y) {y = Identity(x)}"
FRAMES = {"resize": "stretch", "frames": [{"format": "bgr", "width": 8, "height": 6}]}
MODES = {"mode": "seeing", "modes": {"seeing": {"workloads": {"framed": {}}}, "blind": {}}}
HOLDS = {"long": external(10_000), "brief": external(10), "idle": {"kind": "external", "run_ms": 9}}


def test_jobs_states_holds_doorbells_modes_and_a_restart(mosquitto, tmp_path):
    program, node = tmp_path / "calls", f"cpp-{os.urandom(4).hex()}"
    source, include = Path(__file__).with_name("cpp_calls.cpp"), ROOT / "clients/cpp/include"
    subprocess.run(["g++", "-std=c++17", "-I", include, source, "-o", program], check=True)
    pick = {"model": str(write(tmp_path / "pick.onnx", PICK)), "group": "all"}
    total = {"model": str(write(tmp_path / "sum.onnx", SUM)), "state": {"h_in": "h_out"}}
    loop = {"model": str(write(tmp_path / "loop.onnx", LOOP)), "example": {"turns": [2]}}
    workloads = {"loop": loop, "pick": pick, "sum": total | {"group": "all"}, **HOLDS}
    urgent = critical(100_000, profile={"run_ms": 0.001}, group="all")
    for name, text, own in (
        ("armed", ARMED, {"state": {"h_in": "h_out"}}),
        ("framed", FRAMED, {"image": FRAMES}),
    ):
        workloads[name] = {"model": str(write(tmp_path / f"{name}.onnx", text)), **urgent, **own}
    environment = os.environ | {"SCHEDD_NODE": node}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(program, env=environment, **pipes) as calls:
        try:
            with serving(mosquitto, workloads, node=node, **MODES) as daemon:
                answered = int(calls.stdout.readline())
                counted = (
                    metric(daemon, "schedd_jobs_total", workload=name, status="ok")
                    for name in ("armed", "framed")
                )
                assert sum(counted) == answered
                assert calls.stdout.readline() == "kill\n"
                assert metric(daemon, "schedd_hold_overruns_total") == 1
                eventually(lambda: metric(daemon, "schedd_jobs_waiting", workload="sum"))
                daemon.process.kill()
                assert calls.stdout.readline() == "start\n"
            with serving(mosquitto, {"sum": total}, node=node):
                assert (calls.stdout.read(), calls.wait()) == ("", 0)
        finally:
            calls.kill()
    assert not list(Path("/dev/shm").glob(f"schedd.{node}.*"))


def test_it_has_a_name_for_each_reason():
    header = (ROOT / "clients/cpp/include/schedd/errors.hpp").read_text()
    members, names = (
        re.findall(r"\w+", re.search(rf"{start} {{(.*?)}}", header, re.DOTALL)[1])
        for start in ("enum class Reason", r"names\[] =")
    )
    assert members == [*names, "other"] and set(names) >= set(Reason)


async def test_a_python_hold_reports_its_overrun(mosquitto, recwarn):
    with serving(mosquitto, HOLDS) as daemon:
        async with connect(daemon) as client:
            async with client.hold("long") as kept:
                pass
            async with client.hold("brief") as first:
                time.sleep(0.03)
        at_the_end = first.overrun_ms
        blocking = BlockingClient("unix://", node=daemon.node, name=NAME)
        with blocking, blocking.hold("brief") as second:
            time.sleep(0.03)
    assert kept.overrun_ms == 0 and first.overrun_ms == at_the_end >= 20 and second.overrun_ms >= 20
    assert [each.filename for each in recwarn if each.category is HoldOverrun] == [__file__] * 2
