"""The CUDA contexts of a worker: the whole visible device, or green contexts that split it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from schedd.devices.partitions.shares import SmRequest, share_sms
from schedd.errors import ScheddError
from schedd.system.cuda_driver import CudaError, attribute, call, cu, device_name, smallest_sm_split

_NEEDS_DRIVER = 13000


@dataclass(frozen=True, eq=False)
class Context:
    handle: Any
    device_name: str
    sms: int
    green: Any = None

    def enter(self) -> None:
        call(cu.cuCtxSetCurrent, self.handle)

    def new_stream(self, *, urgent: bool) -> Any:
        lowest, highest = call(cu.cuCtxGetStreamPriorityRange)
        priority = highest if urgent else lowest
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        if self.green is None:
            return call(cu.cuStreamCreateWithPriority, flags, priority)
        return call(cu.cuGreenCtxStreamCreate, self.green, flags, priority)


def open_context(green: Mapping[str, SmRequest], partition: str) -> Context:
    """The partition's context, made current in this thread."""
    context = _green_contexts(tuple(green.items()))[partition] if green else _primary_context()
    context.enter()
    return context


def pin(address: int, size: int) -> int:
    """Lets the GPU reach host memory, and gives the address by which it does."""
    flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    call(cu.cuMemHostRegister, address, size, flags)
    return int(call(cu.cuMemHostGetDevicePointer, address, 0))


@functools.cache
def _device() -> Any:
    try:
        call(cu.cuInit, 0)
        device = call(cu.cuDeviceGet, 0)
    except (CudaError, RuntimeError) as error:  # the bindings raise the latter with no driver
        raise ScheddError(
            f"no usable GPU ({str(error).splitlines()[0]}): check the driver and device.id, "
            'or set device.id = "cpu"'
        ) from None
    if (version := call(cu.cuDriverGetVersion)) < _NEEDS_DRIVER:
        raise ScheddError(
            f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}: "
            "upgrade to one for CUDA 13 (R580, JetPack 7 on Thor or JetPack 7.2 on Orin)"
        )
    return device


@functools.cache
def _primary_context() -> Context:
    device = _device()
    sms = attribute("MULTIPROCESSOR_COUNT")
    return Context(call(cu.cuDevicePrimaryCtxRetain, device), device_name(), sms)


@functools.cache
def _green_contexts(requests: tuple[tuple[str, SmRequest], ...]) -> dict[str, Context]:
    """All come from one split, which is what makes them disjoint."""
    primary, device = _primary_context(), _device()
    primary.enter()
    groups, remainder = smallest_sm_split(device)
    shares = share_sms(dict(requests), len(groups), groups[0].sm.smCount, remainder.sm.smCount)
    contexts = {}
    for name, share in shares.items():
        parts = [groups[index] for index in share.groups]
        if share.with_remainder and remainder.sm.smCount:
            parts.append(remainder)
        description = call(cu.cuDevResourceGenerateDesc, parts, len(parts))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        green = call(cu.cuGreenCtxCreate, description, device, flags)
        sms = sum(part.sm.smCount for part in parts)
        contexts[name] = Context(call(cu.cuCtxFromGreenCtx, green), primary.device_name, sms, green)
    return contexts
