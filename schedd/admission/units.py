"""Each budget's unit in the metrics, and how many of those make one of its own."""

from schedd.admission.profile import MIB

METRIC_UNITS = {
    "time": ("ratio", 0.01),
    "residency": ("threads", 1),
    "bandwidth": ("bytes_per_second", 1e9),
    "memory": ("bytes", MIB),
}
