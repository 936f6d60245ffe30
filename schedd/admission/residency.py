"""How much of a kernel an SM holds at once. It bounds what can run together, and reserves nothing.

The hardware hands out threads, registers and shared memory in fixed units, so each demand is
rounded up before it is divided into the SM's supply.
"""

from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from schedd.devices import DeviceRecord

WARP_THREADS = 32
_REGISTER_UNIT = 256
_REGISTER_FILES = 4  # one to each quarter of an SM; a warp's registers lie in just one


class Kernel(msgspec.Struct, frozen=True):
    blocks: int
    threads_per_block: int
    registers: int  # per thread
    shared_bytes: int  # per block, static and dynamic


def block_limits(device: "DeviceRecord", kernel: Kernel) -> dict[str, int]:
    """How many blocks an SM has room for, by each resource that the kernel uses."""
    warps = _units(kernel.threads_per_block, WARP_THREADS)
    limits = {"threads": 0, "blocks": device.max_blocks_per_sm}
    if kernel.threads_per_block <= device.max_threads_per_block:
        limits["threads"] = device.max_threads_per_sm // WARP_THREADS // warps

    if units_per_warp := _units(kernel.registers * WARP_THREADS, _REGISTER_UNIT):
        units_per_file = device.registers_per_sm // _REGISTER_FILES // _REGISTER_UNIT
        limits["registers"] = units_per_file // units_per_warp * _REGISTER_FILES // warps

    # From Ampere on, the driver takes 1 KiB of each block's shared memory for itself.
    unit, reserved = (128, 1024) if device.capability >= (8, 0) else (256, 0)
    if kernel.shared_bytes > device.shared_memory_per_block_optin_bytes:
        limits["shared_memory"] = 0
    elif units := _units(kernel.shared_bytes + reserved, unit):
        limits["shared_memory"] = device.shared_memory_per_sm_bytes // unit // units
    return limits


def blocks_per_sm(device: "DeviceRecord", kernel: Kernel) -> int:
    """0 means that the kernel cannot be launched."""
    return min(block_limits(device, kernel).values())


def occupancy(device: "DeviceRecord", kernel: Kernel) -> float:
    """The share of an SM's warps that the kernel can fill."""
    warps = blocks_per_sm(device, kernel) * _units(kernel.threads_per_block, WARP_THREADS)
    return warps * WARP_THREADS / device.max_threads_per_sm


def resident_threads(device: "DeviceRecord", sms: int, kernel: Kernel) -> int:
    """The most threads that the kernel has on `sms` SMs at one time."""
    return min(kernel.blocks, sms * blocks_per_sm(device, kernel)) * kernel.threads_per_block


def _units(amount: int, unit: int) -> int:
    return -(-amount // unit)
