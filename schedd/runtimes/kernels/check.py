"""Refuses, without a GPU, a kernel that the device could not launch."""

import math
from collections.abc import Collection
from pathlib import Path

from schedd.admission.residency import WARP_THREADS, Kernel, block_limits, blocks_per_sm
from schedd.config.kernel import KernelConfig
from schedd.devices import DeviceRecord
from schedd.devices.architectures import largest_cluster
from schedd.devices.files import naming
from schedd.errors import ScheddError
from schedd.runtimes.kernels.arguments import match_arguments
from schedd.runtimes.kernels.build import build
from schedd.runtimes.kernels.cubin import Entry

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK_DEPTH = 64


def check_kernel(
    path: Path, kernel: KernelConfig, device: DeviceRecord, inputs: Collection[str] | None = None
) -> Kernel:
    """What the launch asks of the device. Given the inputs' names, it checks the arguments too."""
    with naming(path):
        if kernel.cluster and not largest_cluster(device):  # plainer than the compiler's error
            raise ScheddError(
                f"clusters need compute capability 9.0, and {device.device_name} has "
                f"{device.compute_capability}: remove kernel.cluster"
            )
        _, entry = build(path, kernel, device.capability)
        launch = Kernel(
            blocks=math.prod(kernel.grid),
            threads_per_block=math.prod(kernel.block),
            registers=entry.registers,
            shared_bytes=entry.static_shared_bytes + kernel.shared_bytes,
        )
        _check_resident(launch, entry, device)
        _check_shape(kernel, entry)
        _check_cluster(kernel, entry, device)
        if inputs is not None:
            match_arguments(kernel, inputs, entry)
        return launch


def _check_resident(launch: Kernel, entry: Entry, device: DeviceRecord) -> None:
    limits, threads = block_limits(device, launch), launch.threads_per_block
    if limits["threads"] == 0:
        cause = f"a block has at most {device.max_threads_per_block}: make kernel.block smaller"
    elif limits.get("shared_memory") == 0:
        cause = (
            f"it takes {entry.static_shared_bytes} static + "
            f"{launch.shared_bytes - entry.static_shared_bytes} dynamic bytes of shared memory, "
            f"and may have {device.shared_memory_per_block_optin_bytes}: lower kernel.shared_bytes"
        )
    elif limits.get("registers") == 0:
        warps = blocks_per_sm(device, Kernel(1, WARP_THREADS, launch.registers, 0))
        cause = (
            f"at {launch.registers} registers a thread it outgrows an SM's "
            f"{device.registers_per_sm}: use at most {warps * WARP_THREADS} threads, or compile "
            f"with __launch_bounds__({threads})"
        )
    else:
        return
    raise ScheddError(
        f"a block of {threads} threads cannot be resident on {device.device_name}: {cause}"
    )


def _check_shape(kernel: KernelConfig, entry: Entry) -> None:
    if any(size > most for size, most in zip(kernel.grid, _LARGEST_GRID, strict=True)):
        raise ScheddError(f"kernel.grid is too large: keep it within {list(_LARGEST_GRID)}")
    if kernel.block[2] > _LARGEST_BLOCK_DEPTH:
        raise ScheddError(f"kernel.block is too deep: keep z within {_LARGEST_BLOCK_DEPTH}")
    if entry.required_block not in (None, kernel.block):
        raise ScheddError(
            f"{entry.name} was compiled for one block shape: "
            f"set kernel.block = {list(entry.required_block or ())}"
        )
    if entry.max_threads and math.prod(kernel.block) > entry.max_threads:
        raise ScheddError(
            f"{entry.name} was compiled for at most {entry.max_threads} threads a block: "
            "make kernel.block smaller, or raise its __launch_bounds__"
        )


def _check_cluster(kernel: KernelConfig, entry: Entry, device: DeviceRecord) -> None:
    cluster = entry.required_cluster or kernel.cluster
    if cluster is None:
        if entry.needs_cluster:
            raise ScheddError(f"{entry.name} runs only in clusters: set kernel.cluster")
        return
    if kernel.cluster not in (None, cluster):
        raise ScheddError(
            f"{entry.name} was compiled for clusters of {list(cluster)}: remove kernel.cluster"
        )
    for limited, most in (
        (device.device_name, largest_cluster(device)),
        (entry.name, entry.max_cluster),
    ):
        if most is not None and math.prod(cluster) > most:
            raise ScheddError(
                f"a cluster of {math.prod(cluster)} blocks is too large: {limited} allows {most}"
            )
    if any(blocks % size for blocks, size in zip(kernel.grid, cluster, strict=True)):
        raise ScheddError(
            f"clusters of {list(cluster)} do not divide the grid {list(kernel.grid)}: "
            "make each of kernel.grid's sizes a multiple of the cluster's"
        )
