"""Switches the daemon's mode when a topic asks, and publishes the mode that is in force."""

import contextlib
import queue
import threading
from typing import Any

from rclpy.node import Node
from std_msgs.msg import String

from schedd.bridges.ros2.health import Report
from schedd.bridges.ros2.route import qos_named
from schedd.bridges.upstream import Workloads
from schedd.client import BlockingClient, JobError, Unavailable
from schedd.protocol.modes import MAX_NAME_BYTES

_LOOK_AGAIN_S = 0.1


class ModeSwitch:
    """Only the newest request waits, whether for the switch before it or for a daemon."""

    name = "(mode)"

    def __init__(self, node: Node, unserved: str) -> None:
        """`unserved` is what to report until it has a daemon."""
        self._log = node.get_logger()
        self._publisher = node.create_publisher(String, "~/mode", qos_named("latched", 1))
        node.create_subscription(String, "~/set_mode", self._receive, qos_named("reliable", 1))
        self._wanted: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._unserved: str | None = unserved
        self._mode: str | None = None
        self._failure: str | None = None  # of the latest request

    def serve(self, client: BlockingClient, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                mode = Workloads(client).status.mode
            except Unavailable as error:
                self._unserved = str(error)
                stopping.wait(_LOOK_AGAIN_S)
                continue
            self._unserved = None
            if mode != self._mode:
                self._mode, self._failure = mode, None
                self._publisher.publish(String(data=mode or ""))
            with contextlib.suppress(queue.Empty):
                self._switch(client, self._wanted.get(timeout=_LOOK_AGAIN_S))

    def report(self) -> Report:
        values: dict[str, object] = {"mode": self._mode or ""}
        if unserved := self._unserved:
            return Report("ERROR", unserved, values)
        if failure := self._failure:
            return Report("WARN", failure, values)
        return Report("OK", f"in mode {self._mode}" if self._mode else "there are no modes", values)

    def _receive(self, message: Any) -> None:
        with contextlib.suppress(queue.Empty):
            self._wanted.get_nowait()
        self._wanted.put(message.data[: MAX_NAME_BYTES + 1])

    def _switch(self, client: BlockingClient, mode: str) -> None:
        try:
            client.set_mode(mode)
        except (JobError, Unavailable) as error:
            self._failure = f"cannot switch modes: {getattr(error, 'detail', error)}"
            self._log.warning(self._failure)
        else:
            self._failure = None
