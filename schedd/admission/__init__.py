"""Whether workloads fit a device: residency, bandwidth, memory and time. All of it is pure."""
