"""Every key of the config, with its default and the rules between keys."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from schedd import addresses
from schedd.config.fields import Amount, Count, File, Index, Name, Section, TensorConfig
from schedd.errors import suggest
from schedd.policies import POLICIES
from schedd.runtimes import MODEL_FORMS, runtime_for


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


class BrokerConfig(Section):
    url: str = addresses.DEFAULT_BROKER
    embedded: bool = False
    username: str | None = None
    password_file: File | None = None
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None

    @property
    def address(self) -> addresses.Address:
        return addresses.broker_address(self.url)

    @field_validator("url")
    @classmethod
    def _parses(cls, url: str) -> str:
        addresses.broker_address(url)
        return url

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.embedded and (self.address.tls or not self.address.is_loopback or self.username):
            raise ValueError(
                "the embedded broker has no TLS or passwords, so it serves mqtt:// on loopback "
                "only: use 127.0.0.1, or run Mosquitto and set embedded = false"
            )
        if not self.address.tls and (self.ca_file or self.cert_file or self.key_file):
            raise ValueError("certificates are used only over TLS: start url with mqtts://")
        if self.password_file and not self.username:
            raise ValueError("password_file needs a username")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        return self


class MetricsConfig(Section):
    listen: str = "127.0.0.1:9464"

    @property
    def address(self) -> addresses.Address:
        return addresses.listen_address(self.listen)

    @field_validator("listen")
    @classmethod
    def _parses(cls, listen: str) -> str:
        addresses.listen_address(listen)
        return listen


class PartitionConfig(Section):
    profile: str | None = None
    sms: Count | None = None
    placement: Index | None = None
    cores: Annotated[list[Index], Field(min_length=1)] | None = None
    graphics: bool = False

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.profile and self.sms:
            raise ValueError("profile and sms both give the size: keep one")
        return self


_ONLY_FOR = {
    "model": ("model", "args", "inputs", "group", "hang_s"),
    "external": ("run_ms", "graphics", "bandwidth_gbps", "memory_mib"),
}


class WorkloadConfig(Section):
    kind: Literal["model", "external"] = "model"
    class_: Literal["critical", "background"] = Field("background", alias="class")
    partition: str | None = None
    rate_hz: Amount | None = None
    sources: Count = 1
    deadline_ms: Amount | None = None
    max_queued: Count = 64

    model: str | None = None
    args: dict[str, Any] = {}
    inputs: dict[str, TensorConfig] = {}
    group: Name | None = None
    hang_s: Amount | None = None

    run_ms: Amount | None = None
    graphics: bool = False
    bandwidth_gbps: Amount | None = None
    memory_mib: Amount | None = None

    @property
    def critical(self) -> bool:
        return self.class_ == "critical"

    @field_validator("model")
    @classmethod
    def _has_runtime(cls, model: str) -> str:
        if runtime_for(model) is None:
            raise ValueError(f"no runtime loads {model!r}: give {MODEL_FORMS}")
        return model

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for kind, keys in _ONLY_FOR.items():
            if kind != self.kind and (stray := self.model_fields_set.intersection(keys)):
                raise ValueError(f'{min(stray)} is only for kind = "{kind}": remove it')
        if self.kind == "model" and self.model is None:
            raise ValueError(f"model is missing: give {MODEL_FORMS}")
        if self.kind == "external" and self.run_ms is None:
            raise ValueError("run_ms is missing: give the longest time that one hold may last")
        if self.critical and (self.rate_hz is None or self.deadline_ms is None):
            raise ValueError("a critical workload needs both rate_hz and deadline_ms: add them")
        if self.run_ms and self.deadline_ms and self.run_ms >= self.deadline_ms:
            raise ValueError(
                f"run_ms = {self.run_ms:g} leaves no time within deadline_ms = "
                f"{self.deadline_ms:g}: raise the deadline"
            )
        if self.args and not (self.model or "").startswith("python:"):
            raise ValueError("args are passed only to a python:module:factory model: remove them")
        return self


class Config(Section):
    node: Name = Field(default_factory=addresses.default_node, validate_default=True)
    policy: str = "deadline"
    device: DeviceConfig = DeviceConfig()
    broker: BrokerConfig = BrokerConfig(embedded=True)
    metrics: MetricsConfig = MetricsConfig()
    partitions: dict[Name, PartitionConfig] = {}
    workloads: dict[Name, WorkloadConfig] = {}
    _folder: Path

    def model_post_init(self, context: Any, /) -> None:
        self._folder = (context or {}).get("folder", Path.cwd())

    @property
    def folder(self) -> Path:
        """Where the config lies. Model files and factory modules are found from there."""
        return self._folder

    @field_validator("policy")
    @classmethod
    def _known_policy(cls, policy: str) -> str:
        if policy not in POLICIES:
            raise ValueError(f"unknown policy {policy!r}; {suggest(policy, POLICIES)}")
        return policy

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
