"""`schedd device`: a GPU's attributes, what they allow, and its budgets."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schedd.cli.common import AsJson, Record

if TYPE_CHECKING:
    from schedd.devices import DeviceRecord


def device(
    record: Record = None,
    threads_per_block: Annotated[
        int, typer.Option(min=1, metavar="N", help="Show residency for blocks of this size.")
    ] = 1024,
    as_json: AsJson = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a record, for use with --record.")
    ] = None,
    gpu: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="The GPU's number in nvidia-smi, or in deviceQuery's output."
        ),
    ] = 0,
) -> None:
    """Print a GPU's attributes, what they allow, and its budgets."""
    from schedd.devices import load_record, report, save_record

    found = _probe(gpu) if record is None else load_record(record, gpu)
    if as_json:
        print(json.dumps(report.device_json(found, threads_per_block), indent=2))
    else:
        print(report.device_text(found, threads_per_block))
    if save:
        save_record(found, save)


def _probe(gpu: int) -> "DeviceRecord":
    from schedd.devices.probe import probe_gpu
    from schedd.partitions.layout import only_visible
    from schedd.partitions.lock import gpu_lock_if_free

    with gpu_lock_if_free(gpu) as free:
        if not free:
            print(f"GPU {gpu} is in use by schedd, so bandwidth is not measured", file=sys.stderr)
        return probe_gpu(only_visible(str(gpu)), measure=free)
