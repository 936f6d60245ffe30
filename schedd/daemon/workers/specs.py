"""Decides which worker process runs each model. Pure."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from schedd.config import Config, WorkloadConfig
from schedd.config.steps import StepConfig, in_order, wanted_outputs
from schedd.devices.partitions.layout import Partition, cuda_environment, process_of
from schedd.devices.partitions.shares import SmRequest
from schedd.errors import ScheddError
from schedd.runtimes.base import Source, Step
from schedd.worker.messages import Load

# Streams that share a hardware queue would wait behind each other's shut gates.
_HARDWARE_QUEUES = 32
_MOST_IN_A_PROCESS = 24
# transformers imports pyarrow where that is installed, whose thread would spoil the fork server.
_NO_ARROW_THREAD = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
# PyTorch keeps a plan for each convolution at each size: by default, up to 2 GiB of them.
_FEW_PLANS = dict.fromkeys(
    ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY", "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT"),
    "128",
)


class WorkerSpec(NamedTuple):
    """One worker process. It says nothing of rates or ranks, so those change without it."""

    loads: dict[str, Load]
    cores: tuple[int, ...]
    green: dict[str, SmRequest]
    environment: dict[str, str]

    def is_like(self, other: "WorkerSpec") -> bool:
        """Unlike `==`, this minds the order of a model's inputs and arguments, as the model may."""
        encode = msgspec.msgpack.encode
        return self == other and all(
            encode(x) == encode(other.loads[n]) for n, x in self.loads.items()
        )


def source_of(config: Config, workload: WorkloadConfig) -> Source:
    signature = workload.signature
    outputs = [*workload.outputs, *workload.state.values()] if workload.outputs else []
    if steps := in_order(workload.steps, workload.inputs):
        outputs = wanted_outputs(steps, workload.inputs, workload.outputs, workload.state.values())
    example = workload.example
    # Only if it is needed there, since a change to it then restarts the worker.
    image = workload.image if workload.image and (example or workload.image.is_in_worker) else None
    return msgspec.structs.replace(
        _model_source(config, workload),
        inputs=signature.inputs,
        steps=tuple(Step(step.name, _model_source(config, step), step.feed) for step in steps),
        sizes=signature.sizes,
        batched=max(workload.batch or [1]) > 1,
        example={} if isinstance(example, str) else example,
        outputs=tuple(dict.fromkeys(outputs)),
        context_tokens=workload.context_tokens,
        example_file=example if isinstance(example, str) else "",
        image=image.model_dump(mode="json", by_alias=True, exclude_unset=True) if image else None,
    )


def _model_source(config: Config, table: WorkloadConfig | StepConfig) -> Source:
    assert table.model is not None
    return Source(
        table.model,
        str(config.model_dir),
        args=table.args,
        kernel=table.kernel.model_dump(mode="json") if table.kernel else None,
        half=table.half,
        compile=table.compile,
        plugins=tuple(table.plugins),
    )


def assign(
    config: Config,
    partitions: Mapping[str, Partition],
    models: Mapping[str, tuple[WorkloadConfig, str]],
) -> list[WorkerSpec]:
    """`models` gives each one's config and partition."""
    green = {
        name: partition.sm_request for name, partition in partitions.items() if partition.sm_request
    }
    processes = defaultdict(list)
    for name, (workload, partition) in models.items():
        processes[process_of(name, workload, partitions[partition])].append(name)

    specs = []
    for names in processes.values():
        home, loads = partitions[models[names[0]][1]], {}
        beside_critical = any(models[name][0].critical for name in names)
        for name in names:
            workload, partition = models[name]
            if partition != home.name and not green:
                raise ScheddError(
                    f"workloads.{name}.group: it shares a process with {names[0]}, so it must be "
                    f'on the same partition: set partition = "{home.name}"'
                )
            loads[name] = Load(
                source=source_of(config, workload),
                partition=partition,
                # Stream priority means nothing between processes.
                low_priority=not workload.critical and bool(home.cores or len(names) > 1),
                without_gates=None if config.device.gates else "device.gates is false",
                may_limit_sms=beside_critical and not (workload.critical or green or home.cores),
                batches=tuple(sorted({1, *(workload.batch or ())})),
                state=workload.state,
                max_states=workload.state_limit,
            )
        environment = cuda_environment(config, home) | _NO_ARROW_THREAD
        if not any(load.source.is_warmed for load in loads.values()):
            environment |= _FEW_PLANS
        if home.cores:
            environment["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the daemon
            threads = str(len(home.cores))
            environment |= {"OPENBLAS_NUM_THREADS": threads, "OMP_NUM_THREADS": threads}
        elif len(names) > _MOST_IN_A_PROCESS:
            raise ScheddError(
                f"workloads: {len(names)} would share a GPU process, which has room for "
                f"{_MOST_IN_A_PROCESS}: use smaller groups, or another split than green"
            )
        elif len(names) > 1:
            environment["CUDA_DEVICE_MAX_CONNECTIONS"] = str(_HARDWARE_QUEUES)
        specs.append(WorkerSpec(loads, home.cores, green, environment))
    return specs
