"""All the front ends, as the rest of the daemon sees them."""

import asyncio
import contextlib
import os
from collections.abc import Callable

import msgspec

from schedd.config import Config
from schedd.daemon.control.deployment import Deployment
from schedd.daemon.frontend.broker.embedded import EmbeddedBroker
from schedd.daemon.frontend.handler import RequestHandler
from schedd.daemon.frontend.mqtt.frontend import MqttFrontend
from schedd.daemon.frontend.switching import ModeRequests
from schedd.daemon.frontend.unix import UnixFrontend
from schedd.daemon.programs.registry import Programs
from schedd.daemon.telemetry.metrics import Metrics
from schedd.protocol import segments
from schedd.protocol.status import Status
from schedd.scheduler.driver import Driver
from schedd.transport.addresses import UNIX

_SWEEP_S = 5


class Frontends:
    def __init__(
        self,
        config: Config,
        driver: Driver,
        metrics: Metrics,
        on_change: Callable[[], None],
        on_hold: Callable[[str, int | None], None],
    ) -> None:
        self._config = config
        self.handler = RequestHandler(driver, metrics, on_hold)
        self.programs = Programs(driver, on_change)
        self.modes = ModeRequests(self.handler, on_change)
        self._socket = UnixFrontend(config, self.handler, self.programs, self.modes.take)
        self._mqtt = MqttFrontend(config, self.handler, on_change, self.modes.take)
        if not config.broker.embedded:
            driver.warm_broker = self._mqtt.warm

    @property
    def problem(self) -> str | None:
        return self._socket.listener.problem or self._mqtt.problem

    async def open(self, stack: contextlib.AsyncExitStack) -> None:
        stack.push_async_callback(self.handler.close)
        self._socket.listener.start()  # first, as it tells whether this node is served already
        stack.push_async_callback(self._socket.close)
        stack.callback(asyncio.create_task(_keep_sweeping()).cancel)
        if self._config.broker.embedded:
            broker, group_id = EmbeddedBroker(), self._socket.listener.group_id
            stack.push_async_callback(broker.close)
            await broker.open(self._config.broker.address, self._config.node, group_id)
        stack.push_async_callback(self._mqtt.close)
        self._mqtt.start()

    def apply_deployment(self, deployment: Deployment) -> None:
        self.programs.apply_deployment(deployment)
        self._mqtt.apply_deployment(deployment)
        self.handler.apply_deployment(deployment.workloads, deployment.admission.refused)

    def publish_status(self, status: Status) -> None:
        url = f"{UNIX}{self._socket.listener.path}"
        status = msgspec.structs.replace(status, socket=url, pid=os.getpid())
        status.switches, status.mode_problem = self.modes.switches, self.modes.problem
        self._mqtt.publish_status(status)
        if status.state == "starting" and status.workloads:  # it waits only for the broker
            status.state = "degraded"
        self._socket.publish_status(status)


async def _keep_sweeping() -> None:
    def sweep() -> None:
        segments.remove_abandoned()
        segments.forget_removed()

    while True:
        await asyncio.to_thread(sweep)  # freeing memory takes its time
        await asyncio.sleep(_SWEEP_S)
