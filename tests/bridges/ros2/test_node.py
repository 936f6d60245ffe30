"""One bridge on a real rclpy, between one daemon and another node."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import tomllib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from PIL import Image

from schedd.bridges.ros2.config import PACKAGES
from tests import onnx_text
from tests.bridges.ros2 import sandbox
from tests.support import ROOT, eventually

PAGE = (ROOT / "docs/ros2.md").read_text()
MODELS = {
    "same": "(uint8[1,3,144,160] x) => (uint8[1,3,144,160] y) { y = Identity(x) }",
    "depth": "(uint16[2,3] x) => (float[2,3] y) { y = Cast<to = 1>(x) }",
    "photo": """(float[1,3,4,4] x) => (float[1,3] y)
        { y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }""",
    "act": """(uint8[1,3] eye, float[1,3] state, float[3] goal, string task)
        => (float[1,3] action, string said)
        { seen = Cast<to = 1>(eye)  action = Sum(seen, state, goal)  said = Identity(task) }""",
    "count": "(int64[2] x, int64[2] before) => (int64[2] y, int64[2] after) "
    "{ y = Add(x, before)  after = Identity(y) }",
}
FRAME = {"format": "bgr", "width": 160, "height": 144}
MODES = {"mode": "day", "modes": {"day": {"workloads": {"photo": {}}}, "night": {}}}
SETTINGS = {
    "photo": {"image": {"resize": "stretch", "scale": 1, "frames": [FRAME]}},
    "count": {"state": {"before": "after"}},
}
ROUTES = """
modes = true

[routes.same]
inputs.x = { topic = "/same/in", type = "sensor_msgs/msg/Image", max_age_ms = 1e6 }
outputs.y = { topic = "/same/out", type = "Image", qos = "latched" }

[routes.timed]
workload = "depth"
deadline_ms = 5000
inputs.x = { topic = "/depth/in", type = "Image", qos = "latched", max_age_ms = 1e6 }
outputs.y = { topic = "/depth/out", type = "Image", qos = "latched" }

[routes.photo]
inputs.x = { topic = "/photo/in", type = "CompressedImage", qos = "latched", max_age_ms = 1e6 }
outputs.y = { topic = "/photo/out", type = "Float64MultiArray", qos = "latched" }

[routes.raw]
workload = "photo"
inputs.x = { topic = "/raw/in", type = "Image", qos = "latched", max_age_ms = 1e6 }
outputs.y = { topic = "/raw/out", type = "Float64MultiArray", qos = "latched" }

[routes.act]
inputs.task = { topic = "/task", type = "String", qos = "latched", default = "wait" }
inputs.goal = { topic = "/goal", type = "Float64MultiArray", qos = "latched" }
inputs.eye = { topic = "/eye", type = "Image", qos = "latched", max_age_ms = 1e6 }
outputs.said = { topic = "/said", type = "String", qos = "latched" }

[routes.act.outputs.action]
topic = "/action"
type = "JointState"
qos = "latched"
joints = ["a", "b", "c"]

[routes.act.inputs.state]
topic = "/joint_states"
type = "JointState"
qos = "latched"
joints = ["a", "b", "c"]
max_age_ms = 1e6

[routes.left]
workload = "count"
inputs.x = { topic = "/left/in", type = "Int32MultiArray", qos = "latched" }
outputs.y = { topic = "/left/out", type = "Int64MultiArray", qos = "latched" }

[routes.right]
workload = "count"
inputs.x = { topic = "/right/in", type = "Int32MultiArray", qos = "latched" }
outputs.y = { topic = "/right/out", type = "Int8MultiArray", qos = "latched" }

[routes.typo]
workload = "same"
inputs.xx = { topic = "/typo/in", type = "Image" }
outputs.y = { topic = "/typo/out", type = "Image" }
"""


def from_page(first_line):
    return re.search(rf"{re.escape(first_line)}\n(.*?\n)END\n", PAGE, re.DOTALL)[1]


class Robot:
    def __init__(self, box, folder):
        self.box, self.folder, self.heard = box, folder, defaultdict(list)
        (folder / "ros2.toml").write_text(ROUTES + from_page("cat > ros2.toml <<'END'"))
        with (folder / "bridge.log").open("w") as log:
            self.bridge = box.start_node(
                *("-m", "schedd", "bridge", "ros2", "ros2.toml", "--ros-args"),
                *("-p", "diagnostic_updater.period:=0.1", "-r", "/same/in:=/camera"),
                env={"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"},  # as setup.bash leaves it
                cwd=folder,
                stderr=log,
            )
        sent, heard = {"/camera": "sensor_msgs/Image"}, {}
        for route in tomllib.loads(ROUTES)["routes"].values():
            for types, ports in ((sent, route["inputs"]), (heard, route["outputs"])):
                for port in ports.values():
                    if port.get("qos") and (kind := port["type"]):
                        types[port["topic"]] = f"{PACKAGES[kind]}/{kind}"
        heard["/diagnostics"] = "diagnostic_msgs/DiagnosticArray"
        sent["/schedd_bridge/set_mode"] = heard["/schedd_bridge/mode"] = "std_msgs/String"
        script, pipes = Path(__file__).with_name("peer.py"), subprocess.PIPE
        self.peer = box.start_node(
            script, *map(json.dumps, (sent, heard)), stdin=pipes, stdout=pipes
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for topic, message in map(json.loads, self.peer.stdout):
            self.heard[topic].append(message)

    def start_daemon(self):
        self.daemon = self.box.start(
            sys.executable, "-m", "schedd", "serve", "schedd.toml", cwd=self.folder
        )
        for route in tomllib.loads(ROUTES)["routes"]:
            self.until(route, lambda now: not re.match(r"waiting|node|\w+ is not", now["message"]))

    def send(self, topic, **fields):
        print(json.dumps([topic, fields]), file=self.peer.stdin, flush=True)

    def ask(self, topic, answer, **fields):
        before = len(self.heard[answer])
        self.send(topic, **fields)
        return eventually(lambda: self.heard[answer][before:])[0]

    def ask_lossy(self, topic, answer, **fields):
        """Best effort may lose a message, so it is sent until one with its header comes back."""

        def answered():
            self.send(topic, **fields)
            time.sleep(0.1)
            return [each for each in self.heard[answer] if each["header"] == fields["header"]]

        return eventually(answered)[0]

    def until(self, route, condition):
        """The route's diagnostics, once they meet the condition."""

        def met():
            assert self.bridge.poll() is None
            for report in self.heard["/diagnostics"][-1:]:
                (status,) = (s for s in report["status"] if s["name"] == f"schedd_bridge: {route}")
                now = defaultdict(str, {each["key"]: each["value"] for each in status["values"]})
                now.update(
                    message=status["message"], level=["OK", "WARN", "ERROR"][status["level"][0]]
                )
                return condition(now) and now
            return None

        return eventually(met)

    @property
    def log(self):
        return (self.folder / "bridge.log").read_text()


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    if not (sandbox.FOLDER / "installed").exists():
        stop("rclpy is not installed: run `make test`")
    try:
        box = sandbox.Sandbox()
    except sandbox.NoSandbox as error:
        stop(f"ROS 2 is run only in a network namespace, and none can be made: {error}")
    folder = tmp_path_factory.mktemp("ros")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(from_page("python - <<'END'"), {})
    for name, text in MODELS.items():
        onnx_text.write(folder / f"{name}.onnx", text, opset=17)
    workloads = {
        name: {"model": f"{name}.onnx", "group": "all", **SETTINGS.get(name, {})}
        for name in [*MODELS, "colour"]
    }
    where = {"node": f"ros-{os.getpid()}", "socket": {"path": "s"}, "broker": {"embedded": True}}
    config = {**where, "device": {"id": "cpu"}, "workloads": workloads, **MODES}
    (folder / "schedd.toml").write_text(tomli_w.dumps(config))
    with box:
        robot = Robot(box, folder)
        try:
            robot.before_daemon = robot.until("same", bool)
            robot.start_daemon()
            yield robot
        finally:
            print(robot.log)


def header(age_s=0, frame_id="eye"):
    sec, nanosec = divmod(time.time_ns() - int(age_s * 1e9), 10**9)
    return {"stamp": {"sec": sec, "nanosec": nanosec}, "frame_id": frame_id}


def frame(pixels, encoding, padding=0, **fields):
    rows = [row.tobytes() + b"\xee" * padding for row in pixels]
    size = {"height": pixels.shape[0], "width": pixels.shape[1], "step": len(rows[0])}
    return {"header": header(), "encoding": encoding, "data": [*b"".join(rows)], **size, **fields}


def pixels_of(message, dtype):
    values = np.frombuffer(bytes(message["data"]), dtype)
    return values.reshape(message["height"], message["width"], -1)


BGRA = np.random.default_rng(0).integers(256, size=(144, 160, 4), dtype=np.uint8)
DEPTH = np.array([[1, 256, 1000], [0, 65535, 7]], ">u2")


def test_it_waits_for_a_daemon_and_says_so(robot):
    assert robot.before_daemon["level"] == "ERROR"
    assert robot.before_daemon["message"].startswith("waiting for a daemon to answer as node 'ros-")


def test_a_padded_bgra_frame_goes_through_shared_memory_and_keeps_its_header(robot):
    answer = robot.ask_lossy("/camera", "/same/out", **frame(BGRA, "bgra8", padding=5))
    assert (answer["encoding"], answer["step"]) == ("rgb8", 160 * 3)
    np.testing.assert_array_equal(pixels_of(answer, "u1"), BGRA[..., 2::-1])
    assert re.search(
        r"/dev/shm/schedd\S+schedd_bridge", Path(f"/proc/{robot.bridge.pid}/maps").read_text()
    )
    assert robot.until("same", lambda now: now["ok"] != "0")["shared_memory"] == "true"


def test_a_frame_of_another_size_is_reported_and_the_next_is_served(robot):
    def is_refused(now):
        robot.send("/camera", **frame(BGRA[:2, :3], "bgra8"))
        return now["bad_input"]

    detail = robot.until("same", is_refused)["last_failure"]
    assert "expected uint8[1, 3, 144, 160]; got a bgra8 frame 3 wide and 2 high" in detail
    assert detail in robot.log
    robot.ask_lossy("/camera", "/same/out", **frame(BGRA, "bgra8"))


def test_the_deadline_runs_from_the_stamp_only_once_the_clocks_agree(robot):
    def ask(age_s):
        sent = frame(DEPTH, "16UC1", is_bigendian=1, header=header(age_s))
        answer = robot.ask("/depth/in", "/depth/out", **sent)
        assert (answer["header"], answer["encoding"]) == (sent["header"], "32FC1")
        np.testing.assert_array_equal(pixels_of(answer, "<f4")[..., 0], DEPTH)

    ask(age_s=3600)  # as from a bag
    assert robot.until("timed", lambda now: now["ok"] == "1")["deadline_from"] == "arrival"
    robot.until("timed", lambda now: now["deadline_from"] == "stamp" or ask(age_s=0))
    ask(age_s=0)
    answers = len(robot.heard["/depth/out"])
    robot.send("/depth/in", **frame(DEPTH, "16UC1", header=header(age_s=6)))
    now = robot.until("timed", lambda now: now["deadline"] == "1")
    assert 'deadline_from = "arrival"' in now["last_failure"]
    assert len(robot.heard["/depth/out"]) == answers


def test_the_daemon_decodes_and_resizes_a_compressed_frame(robot):
    Image.new("RGB", (64, 48), (200, 100, 50)).save(file := io.BytesIO(), "PNG")
    sent = {"header": header(), "format": "rgb8; png compressed bgr8"}
    answer = robot.ask("/photo/in", "/photo/out", **sent, data=[*file.getvalue()])
    assert answer["data"] == [200, 100, 50]
    assert [(dim["size"], dim["stride"]) for dim in answer["layout"]["dim"]] == [(1, 3), (3, 3)]
    robot.send("/photo/in", **sent, data=[])
    assert "'x'" in robot.until("photo", lambda now: now["bad_input"])["last_failure"]


def test_the_workload_converts_a_frame_that_it_declares(robot):
    pixels = np.full((144, 160, 3), (50, 100, 200), np.uint8)
    assert robot.ask("/raw/in", "/raw/out", **frame(pixels, "bgr8"))["data"] == [200, 100, 50]


def test_a_topic_switches_the_mode(robot):
    def switch(mode):
        robot.send("/schedd_bridge/set_mode", data=mode)
        return robot.until("(mode)", lambda now: mode in now["message"])

    robot.until("(mode)", lambda now: now["mode"] == "day")
    assert switch("night")["level"] == "OK"
    robot.send("/raw/in", **(sent := frame(BGRA[..., :3], "bgr8")))
    robot.until("raw", lambda now: now["inactive"] == "1")
    refused = switch("noon")
    assert (refused["level"], refused["mode"]) == ("WARN", "night")
    switch("day")
    assert robot.ask("/raw/in", "/raw/out", **sent)
    modes = [{"data": mode} for mode in ("day", "night", "day")]
    eventually(lambda: robot.heard["/schedd_bridge/mode"] == modes)


def test_four_topics_make_one_job(robot):
    eye = frame(np.array([[1, 2, 3]], np.uint8), "mono8")
    robot.send("/eye", **eye)
    robot.send("/goal", data=[0.5, 0.5, 0.5])
    robot.send("/joint_states", name=["c", "wheel", "a"], position=[30.0, 99.0, 10.0])
    robot.until("act", lambda now: now["message"] == "/joint_states gives no position of b")
    action = robot.ask("/joint_states", "/action", name=["b"], position=[20.0])
    assert (action["name"], action["position"]) == (["a", "b", "c"], [11.5, 22.5, 33.5])
    assert action["header"] == eye["header"]
    assert eventually(lambda: robot.heard["/said"]) == [{"data": "wait"}]
    robot.send("/task", data="拿起 the cup")
    eventually(lambda: robot.ask("/eye", "/said", **eye)["data"] == "拿起 the cup")


def test_two_routes_to_one_workload_have_a_state_each(robot):
    def step(side, *data):
        return robot.ask(f"/{side}/in", f"/{side}/out", data=data)["data"]

    assert [step("left", 1, 2), step("right", 10, 20), step("left", 1, 2)] == [
        [1, 2],
        [10, 20],
        [2, 4],
    ]
    robot.send("/right/in", data=[200, 0])
    now = robot.until("right", lambda now: now["undeliverable"])
    assert now["last_failure"].endswith("output 'y' to /right/out: int8 cannot hold 210")
    assert (now["received"], now["ok"], now["skipped"]) == ("2", "1", "0")


def test_a_wrong_name_is_reported_before_any_message_comes(robot):
    now = robot.until("typo", lambda now: "no input" in now["message"])
    assert (now["level"], now["message"]) == ("ERROR", "same has no input 'xx'; did you mean 'x'?")


def test_the_camera_of_the_manual_gets_its_colour(robot):
    camera = robot.box.start_node("-c", from_page("python3 - <<'END'"), stdout=subprocess.PIPE)
    assert (line := camera.stdout.readline()) == "camera [1.0, 0.0, 0.0]\n"
    assert line.strip() in PAGE
    camera.kill()


def test_discovery_stays_off_the_robots_network(robot):
    groups = Path(f"/proc/{robot.bridge.pid}/net/igmp").read_text()
    if "robot" not in groups:
        pytest.skip("this kernel has no veth")
    assert "0100FFEF" not in groups  # 239.255.0.1, where DDS announces itself


def test_it_outlives_a_restart_of_the_daemon(robot):
    robot.ask("/left/in", "/left/out", data=[1, 1])
    robot.daemon.terminate()
    robot.daemon.wait()
    robot.until("left", lambda now: now["level"] == "ERROR" and "offline" in now["message"])
    robot.send("/left/in", data=[1, 1])
    robot.until("left", lambda now: now["unavailable"] == "1")
    robot.start_daemon()
    answer = robot.ask_lossy("/camera", "/same/out", **frame(BGRA[..., :3], "rgb8"))
    np.testing.assert_array_equal(pixels_of(answer, "u1"), BGRA[..., :3])
    robot.send("/left/in", data=[1, 1])
    robot.until("left", lambda now: now["state_lost"] == "1")
    assert robot.ask("/left/in", "/left/out", data=[5, 6])["data"] == [5, 6]


def test_an_interrupt_ends_it_cleanly(robot):
    robot.bridge.send_signal(signal.SIGINT)
    assert robot.bridge.wait(60) == 0
    assert "Traceback" not in robot.log
    assert not list(Path(f"/proc/{robot.box.holder.pid}/root/dev/shm").glob("*schedd_bridge*"))
