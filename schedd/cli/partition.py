"""`schedd partition`: shows and changes a GPU's MIG layout."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schedd.cli.common import output
from schedd.cli.common.options import AsJson, ConfigPath, Record
from schedd.system.logs import log_to_stderr

if TYPE_CHECKING:
    from schedd.config import Config
    from schedd.devices.mig.gpu import Gpu
    from schedd.devices.mig.state import GpuState

app = typer.Typer(
    help="Show or change the GPU's MIG layout.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)

GpuConfigFile = Annotated[
    Path | None,
    typer.Argument(metavar="[CONFIG]", help="A config that names the GPU. Without one, GPU 0."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the steps and change nothing.")]


@app.command()
def show(config_file: GpuConfigFile = None, record: Record = None, as_json: AsJson = False) -> None:
    """Print the MIG mode, the instances and the profiles."""
    from schedd.devices.mig import report
    from schedd.devices.mig.gpu import Gpu

    state = report.state_json(_read(Gpu.of(_config(config_file)), record))
    output.report(as_json, state, report.state_text(state))


@app.command()
def apply(
    config_file: ConfigPath, dry_run: DryRun = False, record: Record = None, as_json: AsJson = False
) -> None:
    """Make the GPU match the config. Instances that match are left alone."""
    _change(_config(config_file), dry_run, record, as_json, reset=False)


@app.command()
def reset(
    config_file: GpuConfigFile = None,
    dry_run: DryRun = False,
    record: Record = None,
    as_json: AsJson = False,
) -> None:
    """Destroy every instance and turn MIG off."""
    _change(_config(config_file), dry_run, record, as_json, reset=True)


def _change(
    config: "Config", dry_run: bool, record: str | None, as_json: bool, *, reset: bool
) -> None:
    from schedd.devices.mig import layout, planner, report
    from schedd.devices.mig.gpu import Gpu
    from schedd.devices.mig.remote_apply import apply_with_daemon

    gpu, dry_run = Gpu.of(config), dry_run or record is not None
    partitions = None if reset else layout.wanted_partitions(config)
    if dry_run:
        state = _read(gpu, record)
        plan = planner.plan(state, partitions)
    else:
        log_to_stderr()
        plan = apply_with_daemon(gpu, partitions)
        state = gpu.read()
    outcome = report.plan_json(state, plan, dry_run=dry_run)
    output.report(as_json, outcome, report.plan_text(outcome))
    if plan.blocked:
        raise typer.Exit(1)


def _config(path: Path | None) -> "Config":
    from schedd.config import Config, load_config

    return load_config(path) if path else Config()


def _read(gpu: "Gpu", record: str | None) -> "GpuState":
    from schedd.devices import load_record
    from schedd.devices.mig.state import freshly_booted

    return gpu.read() if record is None else freshly_booted(load_record(record))
