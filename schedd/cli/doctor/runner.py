"""Runs the checks that bear on a config, or on the bare machine if there is none."""

from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from schedd.cli.doctor import clocks, endpoints, gpu, priority, processes
from schedd.cli.doctor.frameworks import check_frameworks
from schedd.cli.doctor.payloads import check_shared_memory, payloads_of
from schedd.cli.doctor.results import Finding
from schedd.cli.doctor.workloads import check_workloads
from schedd.client.discovery import Location, locate, status_of
from schedd.config import BrokerConfig, Config, load_config
from schedd.devices.partitions.layout import only_visible
from schedd.devices.probe import ProbeFailed, describe_gpu
from schedd.errors import ScheddError
from schedd.protocol.status import Status
from schedd.transport.addresses import why_not_free

Announce = Callable[[str], None]


def examine(
    path: Path | None, url: str | None, node: str | None, announce: Announce
) -> Iterator[Finding]:
    config = None
    if path:
        try:
            config = load_config(path)
            if not config.partitions:
                config.check_has_workloads()
        except ScheddError as error:
            yield Finding("config", "fail", str(error), "correct it, and run this again")
            return
        yield Finding("config", "ok", f"{path} is valid")
    where = locate(path, url, node)
    found = list(_device(config, announce))
    announce("Checking the daemon and the broker")
    status = status_of(where)
    if any((each.check, each.verdict) == ("driver", "ok") for each in found):
        found.append(processes.check_unmanaged(config or Config(), status))
    if config and any(workload.critical for workload in config.workloads.values()):
        found.append(priority.check_priority(processes.local_pid(status)))
    found += _endpoints(config, where, status, broker_named=bool(url))
    found += processes.check_programs(status) if status else ()
    yield from found
    if config and config.workloads:
        announce("Checking the models")
        unready = any(f.verdict == "fail" or (f.check == "MIG" and f.mend) for f in found)
        yield check_workloads(config, may_load=not (status or unready))


def _device(config: Config | None, announce: Announce) -> Iterator[Finding]:
    settings = config or Config()
    index = settings.device.gpu_index
    if index is None:
        yield Finding("driver", "skip", 'device.id is "cpu", so no GPU is checked')
        yield clocks.check_cpu_clocks()
    else:
        announce("Checking the GPU")
        idle_clocks = clocks.check_gpu_clocks(index)  # before the other checks wake it
        try:
            record = describe_gpu(only_visible(index), measure=False)
        except ProbeFailed as cause:
            yield gpu.no_gpu(str(cause), config)
            if settings.device.split == "mig":  # CUDA sees nothing of a GPU with no instances
                yield gpu.check_mig(settings, capable=True)
            index = None
        else:
            yield from gpu.check_driver(record)
            yield gpu.check_mig(settings, capable=bool(record.mig_capable))
            yield from gpu.check_gates(settings)
            yield idle_clocks
    announce("Checking the frameworks")
    yield from check_frameworks(config, index)


def _endpoints(
    config: Config | None, where: Location, status: Status | None, *, broker_named: bool
) -> Iterator[Finding]:
    broker = BrokerConfig.model_construct(**msgspec.structs.asdict(where.broker))
    if config and not broker_named:
        broker = config.broker
    elif not broker_named and broker.address.is_loopback and not why_not_free(broker.address):
        broker = broker.model_copy(update={"embedded": True})  # as `schedd init` would choose
    settings = (config or Config()).model_copy(update={"node": where.node, "broker": broker})
    if status is None:
        yield Finding("daemon", "skip", f"node {where.node!r} is not running")
    elif status.state == "degraded":
        problems = [f"{name}: {w.problem}" for name, w in status.workloads.items() if w.problem]
        detail = "\n".join([f"node {where.node!r} is degraded", *problems])
        yield Finding("daemon", "warn", detail, "see its log")
    else:
        yield Finding("daemon", "ok", f"node {where.node!r} is {status.state}")
    payloads = payloads_of(settings, status)
    yield check_shared_memory(settings, payloads)
    yield from endpoints.check_broker(settings, payloads, running=status is not None)
    if config and status is None:
        yield endpoints.check_socket(config)
        yield endpoints.check_metrics(config)
