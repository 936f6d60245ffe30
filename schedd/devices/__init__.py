"""Device records: what a GPU is like, written down so that it can be planned for from afar."""

from schedd.devices.catalog import load_record
from schedd.devices.record import DeviceRecord, MigProfile, Placement

__all__ = ["DeviceRecord", "MigProfile", "Placement", "load_record"]
