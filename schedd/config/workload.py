"""The keys of a [workloads.NAME] table."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from schedd.config.fields import Amount, Count, Index, Name, Section, TensorConfig
from schedd.config.kernel import KernelConfig
from schedd.policies.base import Traits
from schedd.runtimes import KERNEL_SUFFIXES, MODEL_FORMS, runtime_for

_ONLY_FOR = {
    "model": ("model", "args", "inputs", "kernel", "profile", "group", "hang_s"),
    "external": ("run_ms", "graphics", "memory_mib"),
}
_CLOCK_TOLERANCE = 1.01  # a "30 Hz" camera may well run at 30.1
_DEFAULT_JITTER = (0.2, 5.0)  # this share of the period, and at most this many ms


class DeclaredProfile(Section):
    run_ms: Amount
    blocking_ms: Amount | None = None
    memory_mib: Amount | None = None
    traffic_mib: Amount | None = None
    gflop: Amount | None = None
    threads: Count | None = None


class WorkloadConfig(Section):
    kind: Literal["model", "external"] = "model"
    class_: Literal["critical", "background"] = Field("background", alias="class")
    partition: str | None = None
    required: bool = True

    rate_hz: Amount | None = None
    sources: Count = 1
    burst: Count = 1
    jitter_ms: Annotated[float, Field(ge=0, le=1e9)] | None = None
    deadline_ms: Amount | None = None
    queue: Literal["fifo", "latest"] = "fifo"
    max_queued: Count = 64
    priority: Index = 0
    weight: Amount = 1
    bandwidth_gbps: Amount | None = None

    model: str | None = None
    args: dict[str, Any] = {}
    inputs: dict[str, TensorConfig] = {}
    kernel: KernelConfig | None = None
    profile: DeclaredProfile | None = None
    group: Name | None = None
    hang_s: Amount | None = None

    run_ms: Amount | None = None
    graphics: bool = False
    memory_mib: Amount | None = None

    @property
    def critical(self) -> bool:
        return self.class_ == "critical"

    @property
    def period_ms(self) -> float:
        """The least time between a source's jobs, in the long run."""
        assert self.rate_hz is not None
        return 1000 / (self.rate_hz * _CLOCK_TOLERANCE)

    @property
    def lead_ms(self) -> float:
        """How far ahead of that pace a job may come, and still be due at once."""
        share, most_ms = _DEFAULT_JITTER
        jitter = min(share * self.period_ms, most_ms) if self.jitter_ms is None else self.jitter_ms
        return jitter + (self.burst - 1) * self.period_ms

    def traits(self, name: str) -> Traits:
        deadline_ns = round(self.deadline_ms * 1e6) if self.deadline_ms else None
        return Traits(name, self.critical, deadline_ns, self.priority, self.weight)

    @field_validator("model")
    @classmethod
    def _has_runtime(cls, model: str) -> str:
        if runtime_for(model) is None:
            raise ValueError(f"no runtime loads {model!r}: give {MODEL_FORMS}")
        return model

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        for kind, keys in _ONLY_FOR.items():
            if kind != self.kind and (stray := self.model_fields_set.intersection(keys)):
                raise ValueError(f'{min(stray)} is only for kind = "{kind}": remove it')
        if self.kind == "external":
            if self.run_ms is None:
                raise ValueError("run_ms is missing: give the longest time that one hold may last")
            return self
        if self.model is None:
            raise ValueError(f"model is missing: give {MODEL_FORMS}")
        if self.args and not self.model.startswith("python:"):
            raise ValueError("args are passed only to a python:module:factory model: remove them")
        if self.model.lower().endswith(KERNEL_SUFFIXES) != (self.kernel is not None):
            raise ValueError(
                "a kernel table goes with a .cu, .ptx or .cubin model: "
                + ("remove it" if self.kernel else "add one, with its grid, block and outputs")
            )
        return self

    @model_validator(mode="after")
    def _fits_its_class(self) -> Self:
        if self.critical and (self.rate_hz is None or self.deadline_ms is None):
            raise ValueError("a critical workload needs both rate_hz and deadline_ms: add them")
        if self.critical and self.kind == "model" and self.bandwidth_gbps:
            raise ValueError("bandwidth_gbps caps only a background model: remove it")
        return self
