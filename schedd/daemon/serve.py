"""Puts the daemon together, and takes it through its states: starting, ready, draining."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
from collections.abc import Mapping

import uvloop

from schedd.config import Config
from schedd.daemon.assignments import assign
from schedd.daemon.dispatcher import Dispatcher
from schedd.daemon.embedded_broker import embedded_broker
from schedd.daemon.holds import Holds
from schedd.daemon.http import serve_http
from schedd.daemon.intake import Intake
from schedd.daemon.metrics import Metrics
from schedd.daemon.mqtt_front import MqttFront
from schedd.daemon.report import build_status
from schedd.daemon.supervisor import Supervisor
from schedd.daemon.workload import Workload
from schedd.errors import ScheddError
from schedd.partitions.claim import claim_device
from schedd.partitions.layout import Partition, place
from schedd.policies import POLICIES
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.status import State

log = logging.getLogger(__name__)
DRAIN_S = 10


def serve(config: Config) -> None:
    if not config.workloads:
        raise ScheddError("workloads: there are none to serve: add a [workloads.NAME] table")
    sys.setswitchinterval(50e-6)  # the loop waits this long for a thread that serves a scrape

    async def run(partitions: Mapping[str, Partition]) -> None:
        await Daemon(config, partitions).run()

    with claim_device(config) as partitions:
        uvloop.run(run(partitions))


class Daemon:
    def __init__(self, config: Config, partitions: Mapping[str, Partition]) -> None:
        self._config = config
        self._partitions = partitions
        self._workloads = [
            Workload(name, config.workloads[name], partition)
            for name, partition in place(config, partitions).items()
        ]
        policy = POLICIES[config.policy]
        dispatcher = Dispatcher(policy, self._workloads)
        self._metrics = Metrics(self._workloads, lambda: self._why_unready() is None)
        self._intake = Intake(config.node, dispatcher, self._metrics)
        self._front = MqttFront(config, self._intake, self._metrics, self._changed)
        assignments = assign(config, policy, partitions, self._workloads)
        self._supervisor = Supervisor(assignments, dispatcher, self._metrics, self._changed)
        for workload in self._workloads:
            if workload.config.kind == "external":
                Holds(dispatcher, workload, self._metrics.of(workload).overruns.inc)
        self._phase: State = "starting"
        self._announced: State | None = None
        self._all_loaded = asyncio.Event()

    async def run(self) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGHUP, log.warning, "SIGHUP ignored: restart schedd to apply a new config"
        )
        async with contextlib.AsyncExitStack() as stack:
            address = self._config.metrics.address
            stack.enter_context(serve_http(address, self._metrics.registry, self._why_unready))
            if self._config.broker.embedded:
                await stack.enter_async_context(embedded_broker(self._config.broker.address))
            stack.callback(self._intake.close)
            stack.push_async_callback(self._front.close)
            self._front.start()

            supervising = asyncio.create_task(self._supervisor.run())
            tasks = [
                supervising,
                asyncio.create_task(self._open()),
                asyncio.create_task(stop.wait()),
            ]
            await asyncio.wait([supervising, tasks[-1]], return_when=asyncio.FIRST_COMPLETED)
            await self._drain()
            for task in tasks:
                task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await supervising

    async def _open(self) -> None:
        self._changed()
        await self._all_loaded.wait()
        await self._intake.open()
        gc.freeze()  # what exists now lasts, so collections need not walk it
        self._phase = "ready"
        self._changed()

    async def _drain(self) -> None:
        self._phase = "draining"
        self._intake.closed = Failure("refused", Reason.DRAINING, "schedd is shutting down")
        self._changed()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_S):
                while self._intake.open_jobs:
                    await asyncio.sleep(0.01)

    @property
    def _state(self) -> State:
        if self._phase != "ready":
            return self._phase
        if self._front.problem and self._announced not in ("ready", "degraded"):
            return "starting"
        whole = all(workload.executor for workload in self._workloads) and not self._front.problem
        return "ready" if whole else "degraded"

    def _why_unready(self) -> str | None:
        if self._state == "ready":
            return None
        problems = [f"{w.name}: {w.problem}" for w in self._workloads if w.problem]
        return "\n".join(filter(None, [self._state, self._front.problem, *problems]))

    def _changed(self) -> None:
        if all(workload.executor for workload in self._workloads):
            self._all_loaded.set()
        state, config = self._state, self._config
        if state != self._announced:
            log.info("node %s is %s (broker %s)", config.node, state, config.broker.url)
            self._announced = state
        self._front.publish_status(build_status(state, config, self._partitions, self._workloads))
