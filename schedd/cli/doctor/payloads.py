"""Whether the config's tensors fit in the broker's packets and in shared memory."""

import os
import shutil
from collections.abc import Mapping
from typing import NamedTuple

from schedd.admission.profile import MIB
from schedd.cli.doctor.results import Finding
from schedd.cli.inspection import stated_inputs
from schedd.config import Config
from schedd.daemon.workers.specs import source_of
from schedd.errors import ScheddError
from schedd.protocol import segments
from schedd.protocol.image_tables import with_pictures
from schedd.protocol.status import Status
from schedd.signature import Signature
from schedd.tensors import total_bytes

_FRAMING_BYTES = 2048  # for a topic and a safetensors header
_SEGMENTS_A_SOURCE = 2  # one in flight, and one being filled


class Payload(NamedTuple):
    request_bytes: int
    reply_bytes: int | None = None  # only a daemon that has run the model knows


def payloads_of(config: Config, status: Status | None) -> dict[str, Payload | None]:
    """None for a workload whose inputs cannot be told."""
    payloads: dict[str, Payload | None] = {}
    for name, workload in config.workloads.items():
        if status and (served := status.workloads.get(name)) and served.ready:
            sides = served.signature.room, served.outputs
            payloads[name] = Payload(*map(total_bytes, sides))
        elif workload.model:
            try:
                inputs = stated_inputs(source_of(config, workload))
                sent = {key: spec for key, spec in inputs.items() if key not in workload.state}
                signature = Signature(sent, workload.signature.sizes)
                payloads[name] = Payload(total_bytes(with_pictures(signature, workload.image).room))
            except ScheddError:
                payloads[name] = None
    return payloads


def check_packet_limit(limit: int, payloads: Mapping[str, Payload | None]) -> Finding:
    sizes = {
        f"{name}'s {side}": size + _FRAMING_BYTES
        for name, payload in payloads.items()
        for side, size in zip(("inputs", "outputs"), payload or (), strict=False)
        if size
    }
    detail = f"the broker takes {limit:,} bytes"
    if over := {what: size for what, size in sizes.items() if size > limit}:
        needs = ", ".join(f"{what} need {size:,}" for what, size in over.items())
        mend = (
            f"set max_packet_size {1 << max(over.values()).bit_length()} in mosquitto.conf and "
            "restart it. Jobs on the local socket, or in shared memory, are not bound by it"
        )
        return Finding("packet limit", "fail", f"{detail}, but {needs}", mend)
    if sizes:
        largest = max(sizes, key=sizes.__getitem__)
        detail += f"; the largest, {largest}, need {sizes[largest]:,}"
    if unknown := [name for name, payload in payloads.items() if payload is None]:
        detail += f"; the inputs of {', '.join(unknown)} could not be read"
    if any(payload and payload.reply_bytes is None for payload in payloads.values()):
        detail += "; outputs are checked once the daemon runs"
    return Finding("packet limit", "ok", detail)


def check_shared_memory(config: Config, payloads: Mapping[str, Payload | None]) -> Finding:
    folder = segments.FOLDER
    if not os.access(folder, os.W_OK | os.X_OK):
        mend = f"mount a tmpfs at {folder}, with mode 1777"
        return Finding("/dev/shm", "fail", "it is missing, or this user may not write to it", mend)
    free = shutil.disk_usage(folder).free
    need = sum(
        (p.request_bytes + (p.reply_bytes or 0)) * config.workloads[name].sources
        for name, p in payloads.items()
        if p
    )
    need = max(MIB, need * _SEGMENTS_A_SOURCE)
    detail = f"{free / MIB:,.0f} MiB are free"
    if free >= need:
        return Finding("/dev/shm", "ok", detail)
    mend = f"clear it, run `sudo mount -o remount,size=SIZE {folder}`, or give Docker --shm-size"
    return Finding("/dev/shm", "fail", f"{detail}, and clients need {need / MIB:,.0f}", mend)
