"""What a daemon and its children hold, for telling a leak."""

import contextlib
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from schedd.admission.profile import MIB
from schedd.protocol import segments
from schedd.protocol.messages import Reason
from schedd.trials.daemon import TrialDaemon
from schedd.trials.soak.report import Gauges

_SWEPT_WITHIN_S = 15  # the daemon and its workers close removed segments by a timer


def read_gauges(daemon: TrialDaemon) -> Gauges:
    process = psutil.Process(daemon.process.pid)
    give_up = time.monotonic() + _SWEPT_WITHIN_S
    for each in (process, *process.children(recursive=True)):
        while not all(map(Path.exists, _segments(each))) and time.monotonic() < give_up:
            time.sleep(0.1)
    own_mib, own_descriptors = _held(process)
    children = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            children.append(_held(child))
    return {
        "daemon_mib": round(own_mib, 1),
        "daemon_descriptors": own_descriptors,
        "children": len(children),
        "children_mib": round(sum(mib for mib, _ in children), 1),
        "children_descriptors": sum(descriptors for _, descriptors in children),
        "series": _series(daemon),
    }


def _held(process: psutil.Process) -> tuple[float, int]:
    """Leaves out clients' live segments, each of which a process opens when it first needs it."""
    in_use = sum(map(Path.exists, _segments(process)))
    return process.memory_info().rss / MIB, process.num_fds() - in_use


def _segments(process: psutil.Process) -> list[Path]:
    targets = []
    for link in Path(f"/proc/{process.pid}/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(link.readlink())
    return [target for target in targets if target.is_relative_to(segments.FOLDER)]


def _series(daemon: TrialDaemon) -> int:
    """Leaves out the counts by reason, a closed set of which each shows at its first use."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{daemon.metrics_url}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    reasons = set(Reason)
    return sum(s.labels.get("reason") not in reasons for f in families for s in f.samples)
