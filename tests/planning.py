"""Admission from declared profiles against a device record."""

from schedd.config import Config
from schedd.daemon.control.discovery import supply_of
from schedd.daemon.control.offline import admit_offline
from schedd.devices import load_record


def job(run_ms, rate_hz=None, deadline_ms=None, profile=(), **settings):
    """Critical if it has a rate, and then due by its next period unless told otherwise."""
    promise = {}
    if rate_hz:
        promise = {
            "class": "critical",
            "rate_hz": rate_hz,
            "deadline_ms": deadline_ms or 1e3 / rate_hz,
        }
    return {
        "model": "m.onnx",
        "profile": {"run_ms": run_ms, **dict(profile)},
        **promise,
        **settings,
    }


def outside(run_ms, rate_hz, **settings):
    pace = {"class": "critical", "rate_hz": rate_hz, "deadline_ms": 1e3 / rate_hz}
    return {"kind": "external", "run_ms": run_ms, **pace, **settings}


def admitted(workloads, record="h100", **settings):
    config = Config.model_validate({"workloads": workloads, **settings})
    return admit_offline(config, supply_of(config, load_record(record)))
