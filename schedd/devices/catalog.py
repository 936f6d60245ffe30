"""Finds a device record: in a file, or among those that ship with schedd."""

from pathlib import Path

from schedd.config.load import load_toml
from schedd.devices.record import DeviceRecord
from schedd.errors import ScheddError

_BUNDLED = Path(__file__).with_name("records")


def bundled_names() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.toml"))


def load_record(name_or_file: str) -> DeviceRecord:
    """What `--record` means. Part of a bundled name will do, as in "thor" or "h100"."""
    names = bundled_names()
    path = Path(name_or_file)
    if name_or_file in names:
        return _bundled(name_or_file)
    if path.suffix == ".toml" or "/" in name_or_file or path.is_file():
        return load_toml(path, DeviceRecord)
    matches = [name for name in names if f"-{name_or_file.lower()}-" in f"-{name}-"]
    # A record for an older release extends the name of the current one, which sorts first.
    if matches and all(name.startswith(matches[0]) for name in matches):
        return _bundled(matches[0])
    raise ScheddError(
        f"{name_or_file!r} does not name one device record: give a .toml file, or one of "
        + ", ".join(matches or names)
    )


def mig_record_for(device_name: str) -> DeviceRecord | None:
    """The bundled record with this GPU's MIG profiles. Drivers may add an edition to the name."""
    for record in map(_bundled, bundled_names()):
        if record.mig_profile and f"{device_name} ".startswith(f"{record.device_name} "):
            return record
    return None


def _bundled(name: str) -> DeviceRecord:
    return load_toml(_BUNDLED / f"{name}.toml", DeviceRecord)
