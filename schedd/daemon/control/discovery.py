"""Finds the supply: from the device itself, or from a record of one."""

import os
from collections.abc import Mapping
from dataclasses import replace

from schedd.admission.bandwidth import SourcedValue, budget_bandwidth
from schedd.admission.candidates import CPU
from schedd.admission.profile import MIB
from schedd.admission.supply import Capacity, MemoryDomain, Supply
from schedd.config import Config
from schedd.devices import DeviceRecord
from schedd.devices.mig import planner, thor
from schedd.devices.mig.layout import usable_sms
from schedd.devices.mig.state import Instance, freshly_booted
from schedd.devices.partitions.layout import WHOLE, Partition, cuda_environment, lay_out
from schedd.devices.partitions.shares import share_sms
from schedd.devices.probe import probe_gpu
from schedd.errors import ScheddError
from schedd.system import host

_USUAL_SM_GROUP = 8


def discover(config: Config, partitions: Mapping[str, Partition], *, measure: bool) -> Supply:
    """Blocks. `measure` times a large copy, so nothing else may be using the device."""
    if config.device.gpu_index is None:
        cores = len(os.sched_getaffinity(0))
        bandwidth = SourcedValue(host.copy_gbps(cores), "measured") if measure else None
        domain = MemoryDomain(WHOLE, bandwidth, SourcedValue(host.available_bytes(), "measured"))
        return Supply(CPU, None, _cores(partitions, domain))
    first = next(iter(partitions.values()))
    if not first.instance:
        return _whole_or_green(
            probe_gpu(cuda_environment(config, first), measure=measure), partitions
        )

    # One instance cannot fill a bus that it shares, so Thor's datasheet stands.
    apart = first.instance.own_memory
    seen = {
        name: probe_gpu(cuda_environment(config, partition), measure=measure and apart)
        for name, partition in partitions.items()
    }
    gpu = seen[first.name]
    capacities = {
        name: _capacity(
            gpu, partitions[name], r.sm_count, _domain(name, r) if apart else _domain(WHOLE, gpu)
        )
        for name, r in seen.items()
    }
    return Supply(gpu.device_name.partition(" MIG ")[0], gpu, capacities)


def rediscover(config: Config, partitions: Mapping[str, Partition], before: Supply) -> Supply:
    """For another layout of a device that is serving. Blocks.

    What was measured stands: a copy would disturb jobs, and workers now hold some of the memory.
    """
    if partitions == before.partitions:
        return before
    shared, gpu = next(iter(before.capacities.values())).domain, before.gpu
    if gpu is None:
        return replace(before, capacities=_cores(partitions, shared))
    known = {i.uuid: c for c in before.capacities.values() if (i := c.partition.instance)}
    if not known:
        return _whole_or_green(gpu, partitions)
    capacities = {}
    for name, partition in partitions.items():
        assert partition.instance is not None
        apart = partition.instance.own_memory
        if kept := known.get(partition.instance.uuid):
            sms, domain = kept.units, replace(kept.domain, name=name)
        else:
            seen = probe_gpu(cuda_environment(config, partition), measure=apart)
            sms, domain = seen.sm_count, _domain(name, seen)
        capacities[name] = _capacity(gpu, partition, sms, domain if apart else shared)
    return replace(before, capacities=capacities)


def supply_of(config: Config, record: DeviceRecord) -> Supply:
    if config.device.gpu_index is None:
        raise ScheddError('device.id: a record describes a GPU, not the CPU: set id = "cuda:0"')
    if config.device.split != "mig":
        return _whole_or_green(record, lay_out(config, {}, ()))
    state = freshly_booted(record)
    profiles = {
        n: placed.profile for n, placed in planner.plan(state, config.partitions).layout.items()
    }
    apart = not thor.is_thor(record.device_name)
    instances = {n: Instance("", p.name, p.graphics, apart) for n, p in profiles.items()}
    whole, capacities = _domain(WHOLE, record), {}
    for name, partition in lay_out(config, instances, ()).items():
        domain, memory_mib = whole, profiles[name].memory_mib
        if apart:  # an instance's share of the memory is its share of the memory controllers
            share = memory_mib / max(profile.memory_mib for profile in record.mig_profile)
            bandwidth = whole.bandwidth_gbps
            bandwidth = bandwidth and bandwidth._replace(value=bandwidth.value * share)
            domain = MemoryDomain(name, bandwidth, SourcedValue(memory_mib * MIB, "attribute"))
        capacities[name] = _capacity(record, partition, usable_sms(profiles[name], state), domain)
    return Supply(record.device_name, record, capacities)


def with_sms_seen(supply: Supply, sms: Mapping[str, int]) -> Supply:
    """Workers have the last word, since only they make the green contexts."""
    if (gpu := supply.gpu) is None:
        return supply
    capacities = {
        name: _capacity(gpu, capacity.partition, sms.get(name, capacity.units), capacity.domain)
        for name, capacity in supply.capacities.items()
    }
    return replace(supply, capacities=capacities)


def _whole_or_green(gpu: DeviceRecord, partitions: Mapping[str, Partition]) -> Supply:
    sms = dict.fromkeys(partitions, gpu.sm_count)
    if requests := {name: p.sm_request for name, p in partitions.items() if p.sm_request}:
        group = gpu.sm_group or (2 if gpu.integrated and not gpu.mig_profile else _USUAL_SM_GROUP)
        groups, remainder = divmod(gpu.sm_count, group)
        for name, share in share_sms(requests, groups, group, remainder).items():
            sms[name] = len(share.groups) * group + remainder * share.with_remainder
    domain = _domain(WHOLE, gpu)
    capacities = {name: _capacity(gpu, p, sms[name], domain) for name, p in partitions.items()}
    return Supply(gpu.device_name, gpu, capacities)


def _cores(partitions: Mapping[str, Partition], domain: MemoryDomain) -> dict[str, Capacity]:
    return {name: Capacity(p, len(p.cores), 0, domain) for name, p in partitions.items()}


def _capacity(gpu: DeviceRecord, partition: Partition, sms: int, domain: MemoryDomain) -> Capacity:
    return Capacity(partition, sms, sms * gpu.max_threads_per_sm, domain)


def _domain(name: str, gpu: DeviceRecord) -> MemoryDomain:
    free = gpu.free_memory_bytes
    memory = SourcedValue(free, "measured") if free else SourcedValue(gpu.memory_bytes, "attribute")
    return MemoryDomain(name, budget_bandwidth(gpu), memory)
