"""Records a trace and writes its file."""

import time
from pathlib import Path
from typing import Any

import msgspec

from schedd.cli.common import files
from schedd.cli.common.discovery import Location, connect
from schedd.cli.common.endpoint import Endpoint
from schedd.cli.trace.chrome import chrome_trace
from schedd.cli.trace.recording import record_last, record_next
from schedd.cli.trace.spans import Timeline
from schedd.cli.trace.summary import summarize


async def save_trace(
    where: Location, metrics: str | None, seconds: float, path: Path | None, *, ahead: bool
) -> dict[str, Any]:
    """Gives a summary of it."""
    path = path or Path(f"trace-{where.node}-{time.strftime('%Y%m%d-%H%M%S')}.json")
    files.check_writable(path)
    async with connect(where) as daemon:
        record = record_next if ahead else record_last
        recording = await record(Endpoint(daemon, metrics), seconds)
    workloads = daemon.status.workloads
    timeline = Timeline(recording, [name for name, w in workloads.items() if w.kind == "external"])
    critical_first = sorted(workloads, key=lambda name: workloads[name].class_ != "critical")
    files.write(path, msgspec.json.encode(chrome_trace(timeline, critical_first)))
    return summarize(timeline, path, cut_short=recording.cut_short)
