"""Finds the overhead of each way in: measured on this host, saved before, or else assumed."""

import asyncio
import logging
import time

from schedd.admission.bandwidth import SourcedValue
from schedd.admission.candidates import CPU
from schedd.admission.overhead import ASSUMED, Overheads, Way
from schedd.admission.profile import Times
from schedd.config import Config
from schedd.daemon.control.overhead_probe import Probe, broker_probe, socket_probe
from schedd.daemon.control.profile_cache import Legs, ProfileStore
from schedd.daemon.control.profiler import times_of

log = logging.getLogger(__name__)
_TRIALS, _LEAST_TRIALS, _SERIES_S = 16, 3, 0.3
_GAP_S = 0.004  # for the cores to fall asleep
_STILL_TRUE = 0.25
# There a real job empties the caches that its reply needs, and nothing polls for its end.
_ON_THE_CPU = 1.5
# More than this is a stall of the host's. If it lasts, the running daemon says so.
_MOST_ON_THE_SOCKET_MS = 3


def saved_overheads(config: Config, device: str) -> Overheads:
    return _overheads(config, device, ProfileStore(config).find_legs(device))


class OverheadMeter:
    """It measures once, when a config first needs that. Only a daemon has a broker to time."""

    def __init__(self, *, times_broker: bool = False) -> None:
        self._times_broker = times_broker
        self._legs: Legs = {}

    async def overheads(self, config: Config, device: str, *, again: bool = False) -> Overheads:
        """`again` takes one more series of each leg, and the quicker counts."""
        if _is_needed(config) and (again or not self._legs):
            store = ProfileStore(config)
            saved = self._legs or await asyncio.to_thread(store.find_legs, device)
            legs, settle = dict(saved), _quicker if again else _confirmed
            with socket_probe() as probe:
                legs["socket"] = await settle(probe, saved.get("socket"))
            if self._times_broker:
                try:
                    async with broker_probe(config) as probe:
                        legs[_broker(config)] = await settle(probe, saved.get(_broker(config)))
                except OSError as error:
                    log.info("the broker could not be timed: %s", str(error) or "it did not answer")
            if legs != saved:
                await asyncio.to_thread(store.save_legs, device, legs)
            self._legs = legs
        return _overheads(config, device, self._legs)


def _is_needed(config: Config) -> bool:
    critical = any(workload.critical for workload in config.workloads.values())
    return critical and config.admission.overhead_ms is None


def _broker(config: Config) -> str:
    return "embedded broker" if config.broker.embedded else f"broker {config.broker.address.host}"


def _overheads(config: Config, device: str, legs: Legs) -> Overheads:
    if (declared_ms := config.admission.overhead_ms) is not None:
        return dict.fromkeys(ASSUMED, SourcedValue(declared_ms, "declared"))
    found: dict[Way, SourcedValue] = dict(ASSUMED)
    factor = _ON_THE_CPU if device == CPU else 1
    if socket := legs.get("socket"):
        socket_ms = min(factor * socket.high_ms, _MOST_ON_THE_SOCKET_MS)
        found["socket"] = SourcedValue(socket_ms, "measured")
        if broker := legs.get(_broker(config)):
            found["mqtt"] = SourcedValue(socket_ms + factor * broker.high_ms, "measured")
    return found


async def _confirmed(probe: Probe, saved: Times | None) -> Times:
    """A saved series stands while a new one bears it out, so that a verdict does not wander."""
    now = await _series(probe)
    margin_ms = _STILL_TRUE * now.typical_ms + 0.05
    agrees = saved and abs(saved.typical_ms - now.typical_ms) <= margin_ms
    if saved and agrees and saved.high_ms <= 2 * now.high_ms:
        return saved
    return await _quicker(probe, now)


async def _quicker(probe: Probe, before: Times | None) -> Times:
    """A stall can only add time."""
    now = await _series(probe)
    return min(now, before or now, key=lambda times: times.high_ms)


async def _series(probe: Probe) -> Times:
    await probe()  # the first of all runs cold code
    trials, give_up = list[float](), time.monotonic() + _SERIES_S
    while len(trials) < _LEAST_TRIALS or (len(trials) < _TRIALS and time.monotonic() < give_up):
        await asyncio.sleep(_GAP_S)
        trials.append(round(await probe(), 3))
    return times_of(trials)
