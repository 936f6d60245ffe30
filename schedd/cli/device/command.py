"""`schedd device`: a GPU's attributes, what they allow, and its budgets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schedd.cli.common.options import AsJson, Record
from schedd.cli.common.output import note, report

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
    from schedd.cli.device import render
    from schedd.devices import load_record
    from schedd.devices.catalog import save_record

    found = _probe(gpu) if record is None else load_record(record, gpu)
    facts = render.device_json(found, threads_per_block)
    report(as_json, facts, render.device_text(found, facts))
    if save:
        save_record(found, save)


def _probe(gpu: int) -> "DeviceRecord":
    from schedd.devices.partitions.layout import only_visible
    from schedd.devices.partitions.lock import gpu_lock_if_free
    from schedd.devices.probe import probe_gpu

    with gpu_lock_if_free(gpu) as free:
        if not free:
            note(f"GPU {gpu} is in use by schedd, so bandwidth is not measured")
        return probe_gpu(only_visible(gpu), measure=free)
