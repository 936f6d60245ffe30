"""One route at work: its subscriptions, its jobs and its publishers."""

import functools
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from std_msgs.msg import Header

from schedd.bridges.ros2 import outputs
from schedd.bridges.ros2.config import STAMPED, Input, Qos, Route
from schedd.bridges.ros2.health import Health, Report
from schedd.bridges.ros2.inbox import HISTORY, Inbox, Sample
from schedd.bridges.ros2.jobs import Jobs
from schedd.bridges.ros2.values import Misfit
from schedd.client import JobError, Unavailable
from schedd.protocol.messages import Reason

_LOG_EVERY_S = 10


class RunningRoute:
    """Callbacks only file messages. Whichever thread then `claim`s a job must `run` it."""

    def __init__(self, node: Node, name: str, route: Route, unserved: str) -> None:
        """`unserved` is what to report until `jobs` is set."""
        self.name, self._route, self._unserved = name, route, unserved
        self._clock, self._log = node.get_clock(), node.get_logger()
        self._inbox, self._health = Inbox(route), Health()
        self.started_s = -math.inf  # of the job that is running
        self._lock = threading.Lock()  # guards those three
        self.jobs: Jobs | None = None
        self._stopped = False
        self._logged_s: dict[str, float] = {}
        self._counts_from = "arrival"
        self._publishers = []
        for key, output in route.outputs.items():
            msgs, qos = outputs.messages_of(output.type), qos_named(output.qos or "reliable", 5)
            publisher = node.create_publisher(getattr(msgs, output.type), output.topic, qos)
            output.topic = publisher.topic_name  # as remapped, for errors to name
            self._publishers.append((key, output, msgs, publisher))
        for key, source in route.inputs.items():
            kind = getattr(outputs.messages_of(source.type), source.type)
            receive = functools.partial(self._receive, key)
            qos = self._input_qos(source)
            source.topic = node.create_subscription(kind, source.topic, receive, qos).topic_name

    def claim(self) -> dict[str, Sample] | None:
        """The messages of the next job, if there is one and none is running."""
        with self._lock:
            return None if self.started_s > -math.inf else self._next()

    def run(self, samples: dict[str, Sample] | None) -> None:
        """Goes on with the jobs that have come meanwhile."""
        while samples:
            try:
                if not self.jobs:
                    raise Unavailable(self._unserved)
                result = self.jobs.run(samples)
            except JobError as error:
                self._fail(error.reason, error.detail)
            except (Unavailable, OSError) as error:
                self._fail("unavailable", str(error))
            else:
                self._publish(result, samples)
            with self._lock:
                samples = self._next()

    def stop(self) -> None:
        self._stopped = True

    def report(self) -> Report:
        unserved = self.jobs.why_unserved() if self.jobs else self._unserved
        with self._lock:
            inbox, now_s = self._inbox, time.monotonic()
            report = self._health.report(unserved, waiting := inbox.why_waiting(now_s), now_s)
            counts = {"received": inbox.received, "skipped": inbox.skipped}
        if why := unserved or waiting:
            self._warn(why, why, every_s=60)
        about = {"workload": self._route.workload, "deadline_from": self._counts_from}
        about["shared_memory"] = str(bool(self.jobs and self.jobs.sharing.works)).lower()
        return report._replace(values=about | counts | report.values)

    def _input_qos(self, source: Input) -> QoSProfile:
        """A prompt comes once, so it must not be lost. Each joint's message must be seen."""
        pairs = any(each.sync_ms is not None for each in self._route.inputs.values())
        depth = HISTORY if pairs or source.type == "JointState" else 1
        return qos_named(
            source.qos or ("reliable" if source.type == "String" else "sensor_data"), depth
        )

    def _receive(self, name: str, message: Any) -> None:
        # Simulated time says nothing of how long a frame has waited.
        ros_ns = None if self._clock.ros_time_is_active else time.time_ns()
        with self._lock:
            self._inbox.put(name, message, time.monotonic(), ros_ns)

    def _next(self) -> dict[str, Sample] | None:
        now_s = time.monotonic()
        samples = None if self._stopped else self._inbox.take(now_s)
        self.started_s = now_s if samples else -math.inf
        return samples

    def _publish(self, result: Mapping[str, Any], samples: Mapping[str, Sample]) -> None:
        """All of a job's messages, or none."""
        trigger, header, messages = samples[self._route.trigger], self._header(samples), []
        for name, output, msgs, publisher in self._publishers:
            try:
                messages.append((publisher, outputs.write(result, name, output, header, msgs)))
            except Misfit as error:
                self._fail("undeliverable", f"output {name!r} to {output.topic}: {error}")
                return
        if self._stopped:
            return
        for publisher, message in messages:
            publisher.publish(message)
        self._counts_from = self._route.deadline_from if trigger.taken_s else "arrival"
        with self._lock:
            now_s = time.monotonic()
            self._health.succeeded((now_s - trigger.arrived_s) * 1e3, now_s)

    def _header(self, samples: Mapping[str, Sample]) -> Any:
        """The trigger's, or else that of the first input that has one."""
        for name in (self._route.trigger, *self._route.inputs):
            if self._route.inputs[name].type in STAMPED:
                return samples[name].header
        return Header(stamp=self._clock.now().to_msg())

    def _fail(self, reason: str, detail: str) -> None:
        if reason != Reason.INACTIVE:
            self._warn(reason, f"{reason}: {detail}", every_s=_LOG_EVERY_S)
        with self._lock:
            self._health.failed(str(reason), detail, time.monotonic())

    def _warn(self, kind: str, text: str, every_s: float) -> None:
        kind, now_s = kind[:30], time.monotonic()  # what follows may hold a changing number
        if not self._stopped and now_s - self._logged_s.get(kind, float("-inf")) >= every_s:
            self._logged_s[kind] = now_s
            self._log.warning(f"{self.name}: {text}")


def qos_named(name: Qos, depth: int) -> QoSProfile:
    reliable, latched = name != "sensor_data", name == "latched"
    return QoSProfile(
        depth=1 if latched else depth,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
    )
