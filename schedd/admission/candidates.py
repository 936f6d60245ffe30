"""Turns the profiles that are at hand into each workload's demand on each partition."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from schedd.admission.decision import Admission, admit
from schedd.admission.demand import Demand, declared_profile
from schedd.admission.profile import Profile, ProfiledOn
from schedd.admission.roofline import Counts, Estimate, estimate
from schedd.admission.supply import Supply
from schedd.config import Config, WorkloadConfig
from schedd.devices.partitions.layout import fixed_partition
from schedd.errors import ScheddError
from schedd.protocol.image_tables import with_pictures
from schedd.signature import Signature

CPU = "CPU"
_NO_PROFILE = (
    "nothing is known of its cost: run `schedd plan` once on a device like this one, or declare "
    "it, as in profile = { run_ms = 4 }"
)
_STREAMS = "it streams for as long as it likes, so no deadline can be promised: remove its class"


def admit_from(
    config: Config,
    supply: Supply,
    preferred: Mapping[str, str],
    known: Mapping[str, Sequence[Profile]],
    unfit: Mapping[str, str],
    counted: Mapping[str, Counts] = {},
) -> Admission:
    """`known` holds profiles from anywhere. Of equally near ones, the first counts.

    A workload in `counted` is taken at its floor instead.
    """
    options, estimates, unfit = {}, {}, dict(unfit)
    for name, workload in config.workloads.items():
        demands = []
        for partition in sorted(supply.capacities, key=lambda p: p != preferred.get(name)):
            nearest = _nearest(known.get(name, ()), supply.profiled_on(partition))
            if name in counted:
                estimates[name, partition] = estimate(counted[name], workload, supply, partition)
                nearest = estimates[name, partition].profile
            if profile := declared_profile(workload, supply.capacities[partition], nearest):
                demands.append(Demand(name, workload, supply, partition, profile))
        if workload.critical and any(demand.profile.streams for demand in demands):
            unfit.setdefault(name, _STREAMS)
        elif not demands:
            unfit.setdefault(name, _NO_PROFILE)
        elif name not in unfit:
            options[name] = demands
    admission = admit(config, supply, options, unfit)

    def at_best(name: str) -> Estimate:
        where = admission.placement.get(name) or fixed_partition(name, config, supply.partitions)
        choices = [estimates[name, p] for p in supply.capacities if where in (None, p)]
        return min(choices, key=lambda each: each.floor_ms)

    return replace(admission, estimates={name: at_best(name) for name in counted})


def has_profile(config: WorkloadConfig, supply: Supply, known: Sequence[Profile]) -> bool:
    return bool(config.profile or _nearest(known, supply.profiled_on(min(supply.capacities))))


def _nearest(profiles: Sequence[Profile], here: ProfiledOn) -> Profile | None:
    """A time on a CPU says nothing of a GPU, nor the other way round."""
    distances = [
        ((there.device != here.device, abs(there.units - here.units)), index)
        for index, p in enumerate(profiles)
        if (there := p.profiled_on) and (there.device == CPU) == (here.device == CPU)
    ]
    return profiles[min(distances)[1]].moved_to(here) if distances else None


def check_image(name: str, workload: WorkloadConfig, signature: Signature) -> None:
    sent = {key: spec for key, spec in signature.inputs.items() if key not in workload.state}
    try:
        with_pictures(Signature(sent, signature.sizes), workload.image)
    except ScheddError as error:
        raise ScheddError(f"workloads.{name}.{error}") from None
