"""A state or a plan as JSON values, and as text made from those. Pure."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from schedd.devices.mig import layout, thor
from schedd.devices.mig.planner import MigPlan
from schedd.devices.mig.state import GpuState, MigDevice, PlacedProfile

Json = dict[str, Any]
_RUNS = {True: "graphics and compute", False: "compute"}


def state_json(state: GpuState) -> Json:
    return {
        **_gpu_json(state),
        "driver": state.driver,
        "keeper": state.host.holder_uuid,
        "instances": [
            {
                "id": instance.id,
                **_placed_json(instance.placed, state),
                "devices": [_device_json(device) for device in instance.devices],
            }
            for instance in state.instances
        ],
        "unidentified_devices": [_device_json(device) for device in state.unidentified],
        "profiles": [
            profile.model_dump(mode="json")
            | {"sms": layout.usable_sms(profile, state), "hangs": layout.hangs(profile, state)}
            for profile in state.profiles
        ],
    }


def plan_json(state: GpuState, plan: MigPlan, *, dry_run: bool) -> Json:
    return {
        **_gpu_json(state),
        "dry_run": dry_run,
        "partitions": {name: _placed_json(placed, state) for name, placed in plan.layout.items()},
        "steps": [str(step) for step in plan.steps],
        "warnings": plan.warnings,
        "blocked": plan.blocked,
    }


def state_text(report: Json) -> str:
    lines = [_headline(report)]
    rows = [
        [
            instance["profile"],
            instance["placement"] or "?",
            device["uuid"] if device else "no compute instance",
            _users(device, report["keeper"]) if device else "",
        ]
        for instance in report["instances"]
        for device in instance["devices"] or [None]
    ]
    rows += [
        [f"{device['name']} (root can tell more)", "?", device["uuid"], _users(device, None)]
        for device in report["unidentified_devices"]
    ]
    lines += _table(["INSTANCE", "PLACEMENT", "UUID", "USED BY"], rows)
    rows = [
        [
            profile["name"],
            profile["sms"],
            profile["memory_mib"] or "shared",
            profile["instances"],
            " ".join(profile["placements"]) or "whole GPU",
            "hangs" if profile["hangs"] else "graphics" if profile["graphics"] else "",
        ]
        for profile in report["profiles"]
    ]
    lines += _table(["PROFILE", "SMS", "MIB", "AT MOST", "PLACEMENTS", ""], rows)
    if report["profiles_from_record"]:
        lines += ["", _record_note(report)]
    elif report["mig"] == "off":
        lines += ["", "This GPU lists its profiles only once MIG mode is on."]
    return "\n".join(lines)


def plan_text(report: Json) -> str:
    rows = [
        [
            name,
            placed["profile"],
            placed["placement"] or "-",
            placed["sms"],
            _RUNS[placed["graphics"]],
        ]
        for name, placed in report["partitions"].items()
    ]
    table = _table(["PARTITION", "PROFILE", "PLACEMENT", "SMS", "RUNS"], rows)
    if not report["dry_run"]:
        done = "The layout is applied." if rows else "MIG is off: the whole GPU is in one piece."
        return "\n".join([done if report["steps"] else "Nothing to do.", *table])
    lines = [_headline(report), *table, ""]
    lines += [f"{number:2}. {step}" for number, step in enumerate(report["steps"], start=1)]
    lines += [""] if report["steps"] else ["Nothing to do."]
    lines += [f"Warning: {warning}." for warning in report["warnings"]]
    if report["blocked"]:
        lines.append(f"Blocked: {report['blocked']}.")
    if rows and report["profiles_from_record"]:
        lines.append(_record_note(report))
    return "\n".join([*lines, "Dry run: nothing was changed."])


def _gpu_json(state: GpuState) -> Json:
    words = {True: "on", False: "off"}
    return {
        "gpu": state.name,
        "mig": words[state.mode.enabled] if state.mode else "unsupported",
        "mig_pending": words[state.mode.pending] if state.mode else "unsupported",
        "profiles_from_record": state.record if state.profiles else None,
    }


def _placed_json(placed: PlacedProfile, state: GpuState) -> Json:
    return {
        "profile": placed.profile.name,
        "placement": str(placed.placement) if placed.placement else None,
        "sms": layout.usable_sms(placed.profile, state),
        "graphics": placed.profile.graphics,
        "own_memory": not thor.is_thor(state.name),
    }


def _device_json(device: MigDevice) -> Json:
    processes = None if device.processes is None else list(map(asdict, device.processes))
    return {"uuid": device.uuid, "name": device.name, "processes": processes}


def _headline(report: Json) -> str:
    line = f"{report['gpu']}: MIG is {report['mig']}"
    if report["mig_pending"] != report["mig"]:
        return f"{line}, and {report['mig_pending']} after the next reboot"
    return line if report["mig"] == "on" else f"{line}, so the GPU is in one piece"


def _record_note(report: Json) -> str:
    return (
        f"The profiles come from the record {report['profiles_from_record']}. A driver lists its "
        "own only to root, with MIG on; a real apply goes by those."
    )


def _users(device: Json, holder: str | None) -> str:
    names = [f"{user['name']} ({user['pid']})" for user in device["processes"] or ()]
    users = "unknown" if device["processes"] is None else ", ".join(names) or "nothing"
    return f"{users}; keeper running" if device["uuid"] == holder else users


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    if not rows:
        return []
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]
