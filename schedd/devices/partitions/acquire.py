"""Gets a config's partitions on the real device."""

import contextlib
import logging
import os
from collections.abc import Iterator

from schedd.config import Config
from schedd.devices import mig
from schedd.devices.partitions.layout import WHOLE, Partition, lay_out
from schedd.devices.partitions.lock import gpu_lock
from schedd.errors import ScheddError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def claim_device(config: Config) -> Iterator[dict[str, Partition]]:
    """For the daemon: locks the GPU, and splits it if the config says `split = "mig"`."""
    index = config.device.gpu_index
    with contextlib.nullcontext() if index is None else gpu_lock(index):
        partitions = _lay_out(config, may_change=True)
        if config.partitions and partitions.keys() == {WHOLE}:
            log.warning('device.split is "none", so all partitions share the whole GPU')
        yield partitions


def find_partitions(config: Config) -> dict[str, Partition]:
    """Changes nothing and takes no lock."""
    return _lay_out(config, may_change=False)


def _lay_out(config: Config, *, may_change: bool) -> dict[str, Partition]:
    index, instances = config.device.gpu_index, {}
    if index is not None and config.device.split == "mig":
        instances = mig.ensure_layout(config) if may_change else mig.find_layout(config)
    elif index is not None and mig.mig_enabled(index):
        raise ScheddError(
            f'device.split: "{config.device.split}" needs the whole GPU, but it is in MIG mode: '
            'set split = "mig", or run `schedd partition reset`'
        )
    return lay_out(config, instances, sorted(os.sched_getaffinity(0)))
