"""Device records: what a GPU is like, written down so that it can be planned for from afar."""

from schedd.devices.catalog import bundled_names, load_record, mig_record_for, save_record
from schedd.devices.record import DeviceRecord, MigProfile, Placement

__all__ = [
    "DeviceRecord",
    "MigProfile",
    "Placement",
    "bundled_names",
    "load_record",
    "mig_record_for",
    "save_record",
]
