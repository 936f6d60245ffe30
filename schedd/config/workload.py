"""The keys of a [workloads.NAME] table."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, PlainValidator, field_validator, model_validator

from schedd.config.fields import Amount, Count, Index, Name, Section
from schedd.config.image import ImageConfig
from schedd.config.kernel import KernelConfig
from schedd.config.models import BUILTIN, MODEL_FORMS, PIPELINE, check_keys, runtime_for
from schedd.config.shapes import Batches, Inputs, Sizes, signature_of
from schedd.config.steps import StepConfig, in_order, wanted_outputs
from schedd.policies.base import Traits
from schedd.signature import Signature

_ONLY_FOR = {
    "model": (
        "model", "args", "inputs", "sizes", "image", "kernel", "profile", "group", "hang_s",
        "state", "max_states", "late", "batch", "half", "compile", "example", "outputs",
        "plugins", "context_tokens", "steps",
    ),
    "external": ("run_ms", "graphics", "memory_mib"),
}  # fmt: skip
_OF_A_STEP = ("model", "args", "half", "compile", "plugins", "kernel")
_OF_JOBS = ("rate_hz", "sources", "burst", "jitter_ms", "deadline_ms", "queue", "max_queued", "via")
_LEAST_STATES = 8
_CLOCK_TOLERANCE = 1.01  # a "30 Hz" camera may well run at 30.1
_DEFAULT_JITTER = (0.2, 5.0)  # this share of the period, and at most this many ms
_MOST_EXAMPLE_BYTES = 120 * 1024  # it has to fit in one message to the worker


def _example(value: object) -> object:
    if not (isinstance(value, dict) or (isinstance(value, str) and value)):
        raise ValueError('write a table, as in example.size = [48, 64], or a path, as "inputs.npz"')
    try:
        nbytes = len(msgspec.msgpack.encode(value))
    except OverflowError:
        raise ValueError("it has a whole number of more than 64 bits") from None
    if nbytes > _MOST_EXAMPLE_BYTES:
        raise ValueError("it is too long for a config: save it with numpy.savez, and give the path")
    return value


_Example = Annotated[
    dict[str, Any] | str, PlainValidator(_example, json_schema_input_type=dict[str, Any] | str)
]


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
    via: Literal["socket", "mqtt"] = "socket"
    queue: Literal["fifo", "latest"] = "fifo"
    late: Literal["drop", "run"] | None = None
    max_queued: Count = 64
    priority: Index = 0
    weight: Amount = 1
    bandwidth_gbps: Amount | None = None

    model: str | None = None
    steps: list[StepConfig] = []
    args: dict[str, Any] = {}
    inputs: Inputs = {}
    sizes: dict[Name, Sizes] = {}
    outputs: Annotated[list[str], Field(min_length=1)] | None = None
    image: ImageConfig | None = None
    state: dict[str, str] = {}
    max_states: Count | None = None
    batch: Batches | None = None
    half: bool = False
    compile: bool = False
    example: _Example = {}
    context_tokens: Count | None = None
    plugins: list[str] = []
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
    def is_program(self) -> bool:
        """It runs under `schedd exec`, which preempts it, and so takes no holds."""
        return self.kind == "external" and self.run_ms is None

    @property
    def models(self) -> Sequence["WorkloadConfig | StepConfig"]:
        """The tables that name a model for a runtime to load."""
        return self.steps or ([self] if self.model else [])

    @property
    def runs_late(self) -> bool:
        return self.late == "run" or bool(self.state)

    @property
    def state_limit(self) -> int:
        return self.max_states or max(_LEAST_STATES, self.sources if self.state else 0)

    @property
    def signature(self) -> Signature:
        """As far as the config declares it."""
        return signature_of(self.inputs, self.sizes)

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

    def with_inner_state(self, attributes: Sequence[str]) -> Self:
        """For a model that turns out to keep state in itself. Raises ValueError."""
        if not attributes:
            return self
        state = self.state | {name: name for name in attributes}
        found = self.model_copy(update={"state": state, "max_states": self.state_limit})
        found._check_state()
        return found

    @model_validator(mode="before")
    @classmethod
    def _steps_are_its_model(cls, table: object) -> object:
        if isinstance(table, dict) and table.get("steps") and table.get("kind") != "external":
            return {"model": PIPELINE} | table
        return table

    @field_validator("model")
    @classmethod
    def _has_runtime(cls, model: str) -> str:
        if model.startswith(BUILTIN):
            raise ValueError(f"{model} is only for one of a pipeline's steps: move it there")
        if model != PIPELINE and runtime_for(model) is None:
            raise ValueError(f"no runtime loads {model!r}: give {MODEL_FORMS}")
        return model

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        for kind, keys in _ONLY_FOR.items():
            if kind != self.kind and (stray := self.model_fields_set.intersection(keys)):
                raise ValueError(f'{min(stray)} is only for kind = "{kind}": remove it')
        if self.kind == "external":
            stray = self.model_fields_set.intersection(_OF_JOBS)
            if self.is_program and (self.critical or stray):
                key = 'class = "critical"' if self.critical else min(stray)
                raise ValueError(
                    f"run_ms is missing: give the longest time that one hold may last, or remove "
                    f"{key} for a program that runs in the background under `schedd exec`"
                )
            return self
        if self.model is None:
            raise ValueError(f"model is missing: give {MODEL_FORMS}")
        if self.steps or self.model == PIPELINE:
            self._check_steps()
        if self.context_tokens and not self.model.startswith("hf:"):
            raise ValueError("context_tokens is only for an hf: model: remove it")
        check_keys(self.model, self.args, self.plugins, has_kernel=self.kernel is not None)
        return self

    @model_validator(mode="after")
    def _fits_its_class(self) -> Self:
        if self.critical and (self.rate_hz is None or self.deadline_ms is None):
            raise ValueError("a critical workload needs both rate_hz and deadline_ms: add them")
        if self.critical and self.kind == "model" and self.bandwidth_gbps:
            raise ValueError("bandwidth_gbps caps only a background model: remove it")
        if self.critical and self.batch:
            raise ValueError("batch is for background work, since it delays each job: remove it")
        return self

    @model_validator(mode="after")
    def _keeps_steps_and_shapes_apart(self) -> Self:
        sizes = self.signature.sizes.values()
        for name in {name for size in sizes for name, _ in size.axes} & self.state.keys():
            raise ValueError(f"inputs.{name}: a state keeps its shape: give it numbers only")
        self._check_state()
        return self

    def _check_steps(self) -> None:
        if not self.steps:
            raise ValueError("steps are missing: add a [[workloads.NAME.steps]] table for each")
        for key in _OF_A_STEP:
            if (value := getattr(self, key)) and value != PIPELINE:
                raise ValueError(f"{key} cannot stand beside steps: move it into one of them")
        if not self.inputs:
            raise ValueError(
                "inputs are missing: declare each that a job gives, for example "
                'inputs.frame = { dtype = "uint8", shape = [1080, 1920, 3] }'
            )
        in_order(self.steps, self.inputs)
        wanted_outputs(self.steps, self.inputs, self.outputs, self.state.values())

    def _check_state(self) -> None:
        if self.state and (self.late == "drop" or self.queue == "latest"):
            key = "late" if self.late == "drop" else "queue"
            raise ValueError(f"{key} would skip steps of its state: remove it")
        if self.state and self.state_limit < self.sources:
            raise ValueError(f"max_states must be at least sources = {self.sources}: raise it")
        if self.batch and self.image and self.image.is_in_worker:
            raise ValueError("batch cannot go with image.frames or image.placement: remove it")
        if self.batch and (self.state or self.sizes):
            raise ValueError("batch joins jobs of one shape that keep no state: remove it")
