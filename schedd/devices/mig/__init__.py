"""Splits a GPU into MIG instances.

`gpu` reads a `state`, `planner` turns it and the config into `steps`, and `apply` performs them.
The functions here import those when called, so that importing this package loads no driver.
"""

from schedd.config import Config
from schedd.devices.mig.layout import wanted_partitions
from schedd.devices.mig.state import Instance

__all__ = ["Instance", "ensure_layout", "find_layout", "mig_enabled"]


def ensure_layout(config: Config) -> dict[str, Instance]:
    """Makes the GPU match the config, or leaves it as it was. Blocks. Hold `gpu_lock` first.

    Needs no privilege if the layout is already in place.
    """
    from schedd.devices.mig import apply, gpu

    apply.apply_layout(gpu.Gpu.of(config), wanted_partitions(config) or {})
    return find_layout(config)


def find_layout(config: Config) -> dict[str, Instance]:
    """The instance of each partition. Changes nothing and needs no privilege."""
    from schedd.devices.mig import gpu, planner

    return planner.instances_in_place(gpu.Gpu.of(config).read(), wanted_partitions(config) or {})


def mig_enabled(gpu_index: int) -> bool:
    """False also where there is no NVML, no such GPU, or no MIG."""
    from schedd.devices.mig import nvml

    return nvml.Nvml(gpu_index).mig_enabled()
