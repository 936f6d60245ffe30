"""The config's keys outside [workloads], with their defaults and the rules between them."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from schedd.config.endpoints import BrokerConfig, SocketConfig
from schedd.config.fields import Amount, Count, File, Index, Name, PolicyName, Section, parsed_by
from schedd.config.modes import ModeConfig
from schedd.config.workload import WorkloadConfig
from schedd.errors import ScheddError, suggest
from schedd.policies import policy_named
from schedd.policies.base import Policy
from schedd.transport import addresses


class DeviceConfig(Section):
    id: str = "cuda:0"
    split: Literal["none", "green", "mig"] = "none"
    gates: bool = True

    @field_validator("id")
    @classmethod
    def _known_form(cls, value: str) -> str:
        if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", value):
            raise ValueError(f'{value!r} is not a device: write "cuda:0" or "cpu"')
        return "cuda:0" if value == "cuda" else value

    @property
    def gpu_index(self) -> int | None:
        """The GPU's number as nvidia-smi counts them, or None for the CPU."""
        return None if self.id == "cpu" else int(self.id.removeprefix("cuda:"))


class MetricsConfig(Section):
    listen: Annotated[str, parsed_by(addresses.listen_address)] = "127.0.0.1:9464"

    @property
    def address(self) -> addresses.Address:
        return addresses.listen_address(self.listen)


class PartitionConfig(Section):
    profile: str | None = None
    sms: Count | None = None
    placement: Index | None = None
    cores: Annotated[list[Index], Field(min_length=1)] | None = None
    graphics: bool = False
    policy: PolicyName | None = None

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.profile and self.sms:
            raise ValueError("profile and sms both give the size: keep one")
        return self


class AdmissionConfig(Section):
    headroom: Annotated[float, Field(ge=0, lt=1)] = 0.05
    overhead_ms: Annotated[float, Field(ge=0, le=1e9)] | None = None
    profile_dir: File | None = None


class SupervisionConfig(Section):
    load_s: Amount = 600
    max_failures: Count = 5
    retry_s: Amount = 30


class Config(Section):
    node: Name = Field(default_factory=addresses.default_node, validate_default=True)
    pool: Name | None = None
    policy: PolicyName = "deadline"
    model_dir: File = Field(Path(), validate_default=True)
    device: DeviceConfig = DeviceConfig()
    broker: BrokerConfig = BrokerConfig(embedded=True)
    socket: SocketConfig = SocketConfig()
    metrics: MetricsConfig = MetricsConfig()
    admission: AdmissionConfig = AdmissionConfig()
    supervision: SupervisionConfig = SupervisionConfig()
    partitions: dict[Name, PartitionConfig] = {}
    workloads: dict[Name, WorkloadConfig] = {}
    mode: str | None = None
    modes: dict[Name, ModeConfig] = {}

    def in_mode(self, name: str | None) -> Self:
        """With that mode's policy and figures. The workloads outside it stay, as they are."""
        if name is None:
            return self
        mode = self.modes[name]
        changed = {n: own.applied_to(self.workloads[n]) for n, own in mode.workloads.items()}
        policy, workloads = mode.policy or self.policy, self.workloads | changed
        return self.model_copy(update={"mode": name, "policy": policy, "workloads": workloads})

    def is_active(self, workload: str) -> bool:
        """Whether it is in `mode`. One that no mode names is in all of them."""
        naming = [name for name, mode in self.modes.items() if workload in mode.workloads]
        return not naming or self.mode in naming

    def why_not_a_mode(self, name: str) -> str | None:
        if name in self.modes:
            return None
        advice = suggest(name, self.modes) if self.modes else "the config has no [modes] tables"
        return f"no mode is called {name!r}; {advice}"

    def check_has_workloads(self) -> None:
        if not self.workloads:
            raise ScheddError("workloads: there are none: add a [workloads.NAME] table")

    def check_reloadable(self, new: "Config") -> None:
        def fixed(config: "Config") -> dict[str, object]:
            keys = ("node", "pool", "broker", "socket", "metrics")
            # The MIG mode changes only while nothing has the GPU open, and the daemon reads it.
            in_mig_mode = config.device.gpu_index is not None and config.device.split == "mig"
            device = config.device.id, in_mig_mode
            return {key: getattr(config, key) for key in keys} | {"device": device}

        if changed := [key for key, value in fixed(new).items() if value != fixed(self)[key]]:
            raise ScheddError(f"{', '.join(changed)}: only a restart changes this")

    def policy_name(self, partition: str) -> str:
        own = self.partitions[partition].policy if partition in self.partitions else None
        return own or self.policy

    def policy_of(self, partition: str) -> Policy:
        return policy_named(self.policy_name(partition))

    @model_validator(mode="after")
    def _can_be_pooled(self) -> Self:
        if self.pool == self.node:
            raise ValueError(
                "pool: it is the node's name too, and they would share topics: rename it"
            )
        if self.pool and self.broker.embedded:
            raise ValueError(
                "pool: the embedded broker has no shared subscriptions: run Mosquitto, and give "
                "its url in [broker]"
            )
        return self

    @model_validator(mode="after")
    def _modes_fit_the_workloads(self) -> Self:
        if self.modes and self.mode is None:
            raise ValueError(
                "mode is missing: name the one at start above the first table, as in "
                f'mode = "{next(iter(self.modes))}"'
            )
        if self.mode is not None and (why := self.why_not_a_mode(self.mode)):
            raise ValueError(f"mode: {why}")
        for mode_name, mode in self.modes.items():
            for name, own in mode.workloads.items():
                if name in self.workloads:
                    problem = own.problem_with(self.workloads[name])
                else:
                    problem = f"no workload is called {name!r}; {suggest(name, self.workloads)}"
                if problem:
                    raise ValueError(f"modes.{mode_name}.workloads.{name}: {problem}")
        return self

    @model_validator(mode="after")
    def _one_graphics_partition(self) -> Self:
        graphics = [name for name, partition in self.partitions.items() if partition.graphics]
        if len(graphics) > 1:
            raise ValueError(
                f"partitions: {' and '.join(graphics)} each set graphics = true, but graphics "
                "runs on one partition: keep it on one of them"
            )
        return self

    @model_validator(mode="after")
    def _workloads_have_a_place(self) -> Self:
        graphics = next((name for name, p in self.partitions.items() if p.graphics), None)
        for name, workload in self.workloads.items():
            if workload.partition is not None and workload.partition not in self.partitions:
                raise ValueError(
                    f"workloads.{name}.partition: no partition is called {workload.partition!r}; "
                    + suggest(workload.partition, self.partitions)
                )
            placed = workload.partition or workload.graphics or len(self.partitions) < 2
            if workload.is_program and not placed:
                raise ValueError(
                    f"workloads.{name}.partition is missing: a program starts on its partition "
                    f"before admission can choose one: name one of {', '.join(self.partitions)}"
                )
            if workload.graphics and self.partitions and graphics is None:
                raise ValueError(
                    f"workloads.{name}.graphics: no partition can draw: set graphics = true on one"
                )
            if workload.graphics and workload.partition not in (None, graphics):
                raise ValueError(
                    f"workloads.{name}.partition: graphics runs only on {graphics!r}: "
                    "name that partition, or none"
                )
        return self
