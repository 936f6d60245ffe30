"""A stateful GPU, built from a device record, that refuses what a driver refuses."""

import uuid
from dataclasses import dataclass, field

import pynvml

from schedd.devices import MigProfile, Placement, load_record


class Refusal(Exception):
    def __init__(self, code):
        self.code = code


def require(condition, code):
    if not condition:
        raise Refusal(code)


def slices_of(profile):
    return int(profile.name.partition("g")[0])


@dataclass
class Compute:
    slices: int
    uuid: str
    pids: set = field(default_factory=set)


@dataclass
class Instance:
    id: int
    profile: MigProfile
    placement: Placement
    computes: list = field(default_factory=list)


class Card:
    def __init__(self, record_name):
        self.record = record = load_record(record_name)
        self.name = record.device_name
        self.thor = "Thor" in self.name
        self.driver = "580.00" if record.cuda_version == "13.0" else "595.78"
        # Thor on JetPack 7.0 shows the mode, and can do nothing with it.
        self.has_mode = bool(record.mig_profile) or self.thor
        self.profiles = [
            profile if profile.placements else profile.model_copy(update=_FILLS_THOR)
            for profile in record.mig_profile
        ]
        self.enabled = self.pending = self.persistence = False
        self.instances = []
        self.pids = set()
        self.programs = {}
        self.root = True
        self.monitored = False
        self.needs_reboot = False
        self.open_clients = 0
        # Every change asked for, and the errors to answer some with, by their place in that list.
        self.changes = []
        self.faults = {}

    @property
    def layout(self):
        return self.enabled, sorted(
            (i.profile.name, i.placement.start, sorted(c.slices for c in i.computes))
            for i in self.instances
        )

    @property
    def computes(self):
        return [compute for instance in self.instances for compute in instance.computes]

    def instance(self, profile_name):
        return next(i for i in self.instances if i.profile.name == profile_name)

    def by_id(self, instance_id):
        found = [instance for instance in self.instances if instance.id == instance_id]
        require(found, pynvml.NVML_ERROR_NOT_FOUND)
        return found[0]

    def profile(self, profile_id):
        require(self.enabled, pynvml.NVML_ERROR_NOT_SUPPORTED)
        found = [profile for profile in self.profiles if profile.id == profile_id]
        require(found, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return found[0]

    def device_name(self, instance, compute):
        part = "" if compute.slices == slices_of(instance.profile) else f"{compute.slices}c."
        return f"{self.name} MIG {part}{instance.profile.size_name}"

    def launch(self, name, on=None, *, graphics=False):
        pid = 1000 + len(self.programs)
        self.programs[pid] = name, graphics
        (on or self).pids.add(pid)
        return pid

    def end(self, pid):
        for holder in (self, *self.computes):
            holder.pids.discard(pid)

    def reboot(self):
        keeps_mode = self.record.compute_capability == "8.0"
        self.enabled = self.pending = self.pending and keeps_mode
        self.instances, self.pids = [], set()
        self.persistence = self.needs_reboot = False

    def change(self, what):
        self.changes.append(what)
        require(self.root, pynvml.NVML_ERROR_NO_PERMISSION)
        fault = self.faults.get(len(self.changes) - 1)
        require(fault is None, fault)

    def set_persistence(self):
        self.change("persistence")
        self.persistence = True

    def set_mode(self, enabled):
        """Returns the activation status."""
        require(self.profiles, pynvml.NVML_ERROR_NOT_SUPPORTED)
        self.change(f"mode {'on' if enabled else 'off'}")
        require(enabled or not self.instances, pynvml.NVML_ERROR_IN_USE)
        self.pending = enabled
        if enabled == self.enabled:
            return pynvml.NVML_SUCCESS
        if self.pids or self.monitored or self.open_clients > 1:
            return pynvml.NVML_ERROR_IN_USE
        if self.needs_reboot:
            return pynvml.NVML_ERROR_RESET_REQUIRED
        self.enabled = enabled
        self.persistence &= not self.thor
        return pynvml.NVML_SUCCESS

    def create_instance(self, profile_id, placement=None):
        profile = self.profile(profile_id)
        self.change(f"create {profile.name}")
        require(placement in (None, *profile.placements), pynvml.NVML_ERROR_INVALID_ARGUMENT)
        taken = {s for i in self.instances for s in _slices(i.placement)}
        free = [p for p in profile.placements if placement in (None, p) and not taken & _slices(p)]
        alike = [instance for instance in self.instances if instance.profile == profile]
        require(free and len(alike) < profile.instances, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        if self.thor and not profile.graphics:
            only_compute = all(instance.profile.graphics for instance in self.instances)
            require(only_compute, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        # Ids do not rise with placements on a real card either.
        instance_id = max(set(range(1, 15)) - {instance.id for instance in self.instances})
        self.instances.append(Instance(instance_id, profile, free[0]))
        return self.instances[-1]

    def create_compute(self, instance, slices):
        self.change(f"create compute in {instance.profile.name}")
        room = slices_of(instance.profile) - sum(compute.slices for compute in instance.computes)
        require(slices <= room, pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES)
        name = uuid.uuid5(uuid.NAMESPACE_OID, str(len(self.changes)))
        instance.computes.append(Compute(slices, f"MIG-{name}"))
        return instance.computes[-1]

    def destroy_compute(self, instance, compute):
        self.change(f"destroy compute in {instance.profile.name}")
        require(not compute.pids, pynvml.NVML_ERROR_IN_USE)
        instance.computes.remove(compute)

    def destroy_instance(self, instance):
        self.change(f"destroy {instance.profile.name}")
        require(not instance.computes, pynvml.NVML_ERROR_IN_USE)
        self.instances.remove(instance)

    def split_by_hand(self, profile_name, start, *computes):
        """As an operator would with nvidia-smi."""
        self.enabled = self.pending = True
        profile = next(profile for profile in self.profiles if profile.name == profile_name)
        placement = next(p for p in profile.placements if p.start == start)
        instance = self.create_instance(profile.id, placement)
        for slices in computes:
            self.create_compute(instance, slices)
        return instance


_FILLS_THOR = {"placements": (Placement(0, 3),)}


def _slices(placement):
    return set(range(placement.start, placement.start + placement.size))
