"""Admission from files alone: declared and saved profiles, or else first estimates."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from schedd.admission.candidates import admit_from, has_profile
from schedd.admission.decision import Admission
from schedd.admission.roofline import Counts
from schedd.admission.supply import Supply
from schedd.config import Config
from schedd.daemon.control.overhead import saved_overheads
from schedd.daemon.control.profile_cache import ProfileStore, model_key
from schedd.daemon.workers.specs import assign, source_of
from schedd.devices.partitions.layout import place
from schedd.errors import ScheddError
from schedd.runtimes.base import Source
from schedd.runtimes.kernels.check import check_kernel

Count = Callable[[Source], Counts | None]  # None for a kind of model that cannot be counted


def admit_offline(
    config: Config, supply: Supply, faults: Mapping[str, str] = {}, count: Count | None = None
) -> Admission:
    """`faults` tells why a workload would not load. `count` is for those with no profile."""
    store = ProfileStore(config)
    supply = replace(supply, overheads=saved_overheads(config, supply.device_name))
    keys = {n: model_key(source_of(config, w)) for n, w in config.workloads.items() if w.model}
    known = {name: store.find_all(key) for name, key in keys.items()}
    refused = {**faults, **unfit(config, supply)}
    counted = {}
    for name, profiles in known.items():
        workload = config.workloads[name]
        if count and name not in refused and not has_profile(workload, supply, profiles):
            try:
                if counts := count(source_of(config, workload)):
                    counted[name] = counts
            except ScheddError as error:
                refused[name] = str(error)
    preferred = place(config, supply.partitions)
    admission = admit_from(config, supply, preferred, known, refused, counted)
    models = {n: (config.workloads[n], p) for n, p in admission.placement.items() if n in keys}
    assign(config, supply.partitions, models)  # raises if they cannot share their processes
    return admission


def unfit(config: Config, supply: Supply) -> dict[str, str]:
    """Why each kernel that this device cannot run is refused."""
    reasons = {}
    for name, workload in config.workloads.items():
        if workload.kernel and supply.gpu is None:
            reasons[name] = 'a CUDA kernel needs a GPU: set device.id = "cuda:0"'
        elif workload.kernel and workload.model and supply.gpu:
            try:
                path = config.model_dir / workload.model
                check_kernel(path, workload.kernel, supply.gpu, workload.signature.inputs)
            except ScheddError as error:
                reasons[name] = str(error)
    return reasons
