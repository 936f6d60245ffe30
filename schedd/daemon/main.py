"""Puts the daemon together, and takes it through its states: starting, ready, draining."""

import asyncio
import contextlib
import functools
import gc
import itertools
import logging
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping

import uvloop

from schedd.admission.supply import Supply
from schedd.config import Config
from schedd.daemon.cache_warmer import CacheWarmer
from schedd.daemon.control.deployment import Deployment
from schedd.daemon.control.discovery import discover
from schedd.daemon.control.monitor import ProcessMonitor
from schedd.daemon.control.reconciler import Reconciler
from schedd.daemon.frontend.frontends import Frontends
from schedd.daemon.stalls import prevent_stalls
from schedd.daemon.telemetry.http import serve_http
from schedd.daemon.telemetry.metrics import Metrics
from schedd.daemon.telemetry.state_metrics import StateMetrics
from schedd.daemon.telemetry.status import build_status, shortfalls, summarize
from schedd.daemon.workers.draining import drain
from schedd.devices.mig.remote_apply import RemoteMigApplier, accepting_offers
from schedd.devices.partitions.acquire import claim_device
from schedd.devices.partitions.layout import Partition
from schedd.devices.readings import GpuReadings
from schedd.errors import ScheddError
from schedd.protocol.messages import Failure, Reason
from schedd.protocol.status import Reload, State
from schedd.scheduler.clock import LoopClock
from schedd.scheduler.driver import Driver
from schedd.system.descriptors import lift_descriptor_limit, reserve_descriptors
from schedd.system.notify import Notifier

log = logging.getLogger(__name__)
_SHUTTING_DOWN = Failure("refused", Reason.DRAINING, "schedd is shutting down")
_RECHECK_S = 1
_CLAIM_S = 600  # for changing MIG and probing, each step of which has a timeout of its own


def serve(config: Config, read_again: Callable[[], Config]) -> None:
    config.check_has_workloads()
    notifier, hang_up = Notifier(), asyncio.Event()
    notifier.extend_timeout(_CLAIM_S)
    # Until the event loop takes the signals over.
    signal.signal(signal.SIGHUP, lambda *_: hang_up.set())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # the command held it back
    sys.setswitchinterval(50e-6)  # the loop waits this long for a thread that serves a scrape
    lift_descriptor_limit()
    reserve_descriptors()

    async def run(partitions: Mapping[str, Partition]) -> None:
        daemon = Daemon(config, read_again, notifier, hang_up)
        await daemon.run(await daemon.discover(partitions))

    with claim_device(config) as partitions:
        uvloop.run(run(partitions))


class Daemon:
    def __init__(
        self,
        config: Config,
        read_again: Callable[[], Config],
        notifier: Notifier,
        hang_up: asyncio.Event,
    ) -> None:
        self._config = config  # as at the start, which holds for all that a reload cannot change
        self._read_again = read_again
        self._notifier = notifier
        self._hang_up = hang_up
        self._appliers: deque[RemoteMigApplier] = deque()
        self._metrics = Metrics()
        self._driver = Driver(LoopClock(), self._metrics.preempted)
        self._monitor = ProcessMonitor(lambda: self._reconciler.deployment)
        self._frontends = Frontends(
            config, self._driver, self._metrics, self._changed, self._monitor.note_hold
        )
        self._reconciler = Reconciler(self._driver, self._frontends, self._metrics, self._changed)
        self._reload: Reload | None = None
        self._draining = False
        self._announced: State | None = None

    async def discover(self, partitions: Mapping[str, Partition]) -> Supply:
        """Blocks the loop, which has nothing to serve yet. The workers' imports go on meanwhile."""
        measure = functools.partial(discover, self._config, partitions, measure=True)
        # On the CPU, they would slow the copy that it times.
        supply = measure() if self._config.device.gpu_index is None else None
        await self._reconciler.expect(self._config, partitions)
        return supply or measure()

    async def run(self, supply: Supply) -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._hang_up.set)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(self._notifier.keep_beating()).cancel)
            await self._open_frontends(stack)
            working = asyncio.create_task(self._work(supply))
            others = [
                asyncio.create_task(self._keep_rechecking()),
                asyncio.create_task(self._frontends.modes.serve(self._reconciler.switch)),
                asyncio.create_task(prevent_stalls(lambda: self._reconciler.serving)),
                asyncio.create_task(stop.wait()),
            ]
            done, _ = await asyncio.wait([working, *others], return_when=asyncio.FIRST_COMPLETED)
            self._begin_draining()
            for task in (working, *others):
                task.cancel()
            await asyncio.wait([working, *others])
            await drain(lambda: self._frontends.handler.open_jobs > 0)
            for task in done:
                task.result()

    async def _open_frontends(self, stack: contextlib.AsyncExitStack) -> None:
        config, registry = self._config, self._metrics.registry
        self._metrics.describe(config)
        registry.register(
            StateMetrics(lambda: self._reconciler.deployment, lambda: self._state == "ready")
        )
        if (index := config.device.gpu_index) is not None:
            registry.register(stack.enter_context(contextlib.closing(GpuReadings(index))))
            self._driver.warm_caches = stack.enter_context(contextlib.closing(CacheWarmer()))
            self._monitor.start(str(index))
            stack.push_async_callback(self._monitor.close)
            if config.device.split == "mig":
                await stack.enter_async_context(accepting_offers(index, self._on_offer))
        journal = self._driver.journal
        stack.enter_context(
            serve_http(config.metrics.address, registry, self._why_unready, journal)
        )
        await self._frontends.open(stack)
        stack.push_async_callback(self._reconciler.close)
        self._changed()

    def _begin_draining(self) -> None:
        self._draining = True
        self._notifier.stopping()
        self._frontends.handler.closed = _SHUTTING_DOWN
        self._changed()

    def _on_offer(self, applier: RemoteMigApplier) -> None:
        self._appliers.append(applier)
        self._hang_up.set()

    async def _work(self, supply: Supply) -> None:
        await self._reconciler.deploy(self._config, supply)
        self._log_deployment(None)
        gc.freeze()  # what exists now lasts, so collections need not walk it
        for number in itertools.count(1):
            self._changed()
            self._notifier.ready()  # with or without the broker, since the socket serves
            await self._reconciler.garbage_collect()
            await self._hang_up.wait()
            applier = self._appliers.popleft() if self._appliers else None
            if not self._appliers:
                self._hang_up.clear()
            began_ns = time.monotonic_ns()
            self._notifier.reloading()
            with self._monitor.paused():
                problem, warnings = await self._try_reload(applier)
            self._reload = Reload(number, problem, began_ns, warnings)
            self._metrics.reloaded(rejected=problem is not None)
            if applier:
                applier.close(problem)

    async def _try_reload(
        self, applier: RemoteMigApplier | None
    ) -> tuple[str | None, tuple[str, ...]]:
        """Returns why the old config stays, or else what the new one gives up."""
        log.info("reloading the config")
        old = self._reconciler.deployment
        try:
            await self._reconciler.reload(await asyncio.to_thread(self._read_again), applier)
        except Exception as error:  # whatever it is, the old config must go on serving
            known = isinstance(error, ScheddError)
            log.error("keeping the old config: %s", error, exc_info=not known)
            return str(error) if known else repr(error), ()
        await self._recheck()
        warnings = self._log_deployment(old)
        log.info("the new config is in force")
        return None, warnings

    def _log_deployment(self, old: Deployment | None) -> tuple[str, ...]:
        deployment = self._reconciler.deployment
        assert deployment is not None
        for name, workload in deployment.workloads.items():
            log.info("%s", summarize(workload, deployment.predicted_ms.get(name)))
        warnings = tuple(shortfalls(deployment, old))
        for warning in warnings:
            log.warning("%s", warning)
        return warnings

    async def _keep_rechecking(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_S)
            # The socket's file comes and goes unannounced.
            if await self._recheck() or self._state != self._announced:
                self._changed()

    async def _recheck(self) -> bool:
        deployment = self._reconciler.deployment
        return bool(deployment and await deployment.recheck_admission(self._monitor.occupants))

    @property
    def _state(self) -> State:
        if self._draining:
            return "draining"
        if not self._reconciler.deployment or (
            self._frontends.problem and self._announced == "starting"
        ):
            return "starting"
        return "degraded" if self._unready() or self._frontends.problem else "ready"

    def _unready(self) -> list[str]:
        """A program is its owner's to start, so the daemon is whole without it."""
        return [
            f"{name}: {why}"
            for name, workload in self._reconciler.serving.items()
            if (why := workload.unready_because) and not workload.reservation.config.is_program
        ]

    def _why_unready(self) -> str | None:
        if self._state == "ready":
            return None
        return "\n".join(filter(None, [self._state, self._frontends.problem, *self._unready()]))

    def _changed(self) -> None:
        state, config = self._state, self._config
        if state != self._announced:
            log.info("node %s is %s (broker %s)", config.node, state, config.broker.url)
            self._announced = state
        notes = (self._why_unready() or state).splitlines()
        if self._reload and self._reload.problem:
            notes.append(f"reload rejected: {self._reload.problem}")
        self._notifier.status("; ".join(notes))
        status = build_status(state, self._reconciler.deployment, self._reload)
        status.metrics = f"http://{config.metrics.address}"
        self._frontends.publish_status(status)
