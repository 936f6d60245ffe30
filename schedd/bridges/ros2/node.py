"""The node's life: it joins the graph, finds its daemon, reports on each route, and stops."""

import contextlib
import functools
import queue
import re
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import NameValidationException
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from schedd.bridges.ros2.config import BridgeConfig, Route
from schedd.bridges.ros2.jobs import Jobs
from schedd.bridges.ros2.modes import ModeSwitch
from schedd.bridges.ros2.route import RunningRoute
from schedd.client import BlockingClient
from schedd.client.discovery import Location, answering_url
from schedd.errors import ScheddError
from schedd.system.malloc import keep_freed_memory
from schedd.transport.addresses import UNIX

_LOOK_AGAIN_S = 0.5
_DRAIN_S = 2
_HEAD_START_S = 1e-3


def run(
    config: BridgeConfig, where: Location, name: str | None, timeout_s: float, ros_args: list[str]
) -> None:
    """Until SIGINT or SIGTERM. rclpy's own handlers would end the context under a publisher."""
    keep_freed_memory()
    ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: ended.put(None))

    def start(work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                ended.put(error)

        (thread := threading.Thread(target=guarded, daemon=True)).start()
        return thread

    with contextlib.ExitStack() as stack:
        try:
            rclpy.init(args=ros_args, signal_handler_options=SignalHandlerOptions.NO)
        except RuntimeError as error:
            raise ScheddError(f"ROS 2 does not start: {error}") from None
        stack.callback(rclpy.shutdown)
        node = rclpy.create_node("schedd_bridge")
        stack.callback(node.destroy_node)
        waiting = f"waiting for a daemon to answer as node {where.node!r}"
        routes = [_running(node, *pair, waiting) for pair in config.routes.items()]
        switch = ModeSwitch(node, waiting) if config.modes else None
        _publish_diagnostics(node, [*routes, switch] if switch else routes, where.node)
        names = _client_names(name or where.name(_usual_name(node)), config)
        stopping = threading.Event()

        def connect() -> None:
            while not (url := answering_url(where)):
                if stopping.wait(_LOOK_AGAIN_S):
                    return
            with contextlib.ExitStack() as clients:
                for running, own in zip(routes, names, strict=True):
                    client = BlockingClient(
                        url, name=own, timeout_s=timeout_s, **where.options(url)
                    )
                    clients.enter_context(client)
                    route = config.routes[running.name]
                    running.jobs = Jobs(route, client, shares=url.startswith(UNIX))
                node.get_logger().info(f"connected to node {where.node!r} through {url}")
                if switch:
                    switch.serve(client, stopping)
                stopping.wait()
                _join(workers, _DRAIN_S)

        executor, turn = SingleThreadedExecutor(), threading.Lock()
        executor.add_node(node)
        work = functools.partial(_work, executor, turn, routes, stopping)
        workers = [start(work) for _ in range(len(routes) + 1)]
        connection = start(connect)
        crash = ended.get()
        stopping.set()
        for running in routes:
            running.stop()
        executor.shutdown(_DRAIN_S)
        _join([*workers, connection], _DRAIN_S + 1)
    if crash:
        raise crash


def _work(
    executor: SingleThreadedExecutor,
    turn: threading.Lock,
    routes: Sequence[RunningRoute],
    stopping: threading.Event,
) -> None:
    """The thread that takes a message runs its job, while another takes over the executor.

    Handing the job over instead would have it wait for the executor to let go of the GIL. With a
    thread more than there are routes, a slow job holds up no other route. While no route is free,
    the executor can start nothing, so it stays out of a short job's way.
    """
    while not stopping.is_set():
        with turn:
            while not (claimed := next(((r, job) for r in routes if (job := r.claim())), None)):
                wait_s = min(r.started_s for r in routes) + _HEAD_START_S - time.monotonic()
                if wait_s > 0 or stopping.is_set():
                    break
                executor.spin_once()
        if claimed:
            claimed[0].run(claimed[1])
        elif wait_s > 0:
            time.sleep(wait_s)


def _join(threads: Sequence[threading.Thread], timeout_s: float) -> None:
    give_up = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(max(0, give_up - time.monotonic()))


def _running(node: Node, name: str, route: Route, waiting: str) -> RunningRoute:
    try:
        return RunningRoute(node, name, route, waiting)
    except (NameValidationException, RuntimeError, ScheddError) as error:
        raise ScheddError(f"routes.{name}: {error}") from None


def _usual_name(node: Node) -> str:
    """A node's name is unique in its graph, and the same after a restart."""
    return re.sub(r"[^\w]+", "-", f"{node.get_namespace()}/{node.get_name()}").strip("-")[-60:]


def _client_names(name: str, config: BridgeConfig) -> list[str]:
    """Two routes to one workload are two sources, each with a rate and a state of its own."""
    seen: Counter[str] = Counter()
    names = []
    for route in config.routes.values():
        seen[route.workload] += 1
        names.append(name if (count := seen[route.workload]) == 1 else f"{name[:60]}-{count}")
    return names


def _publish_diagnostics(
    node: Node, routes: Sequence[RunningRoute | ModeSwitch], daemon: str
) -> None:
    publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)

    def publish() -> None:
        message = DiagnosticArray()
        message.header.stamp = node.get_clock().now().to_msg()
        for route in routes:
            level, text, values = route.report()
            status = DiagnosticStatus(
                level=getattr(DiagnosticStatus, level),
                name=f"{_usual_name(node)}: {route.name}",
                message=text,
                hardware_id=daemon,
                values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
            )
            message.status.append(status)
        publisher.publish(message)

    # The parameter has diagnostic_updater's name. Simulated time may stand still.
    any_type = ParameterDescriptor(dynamic_typing=True, read_only=True)
    period_s = node.declare_parameter("diagnostic_updater.period", 1.0, any_type).value
    if not (isinstance(period_s, int | float) and 0.01 <= period_s <= 3600):
        raise ScheddError("diagnostic_updater.period: give from 0.01 to 3600 seconds")
    node.create_timer(period_s, publish, clock=Clock(clock_type=ClockType.STEADY_TIME))
