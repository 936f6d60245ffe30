"""The interface between a worker and a model runtime.

A runtime is a module with one function, `load(source, target) -> Model | Generative`. It knows
nothing of graphs, gates or jobs: the worker captures whatever `Model.enqueue` puts on the stream.
"""

import functools
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import msgspec

from schedd.errors import ScheddError
from schedd.example import Example
from schedd.protocol.messages import BadInput
from schedd.samples import Samples
from schedd.signature import Picture, Signature, Size
from schedd.tensors import Arrays, Specs, TensorSpec


class Source(msgspec.Struct, frozen=True, dict=True):
    """A model, as the config gives it."""

    model: str
    folder: str  # relative paths start here
    inputs: dict[str, TensorSpec] = {}
    args: dict[str, Any] = {}
    kernel: dict[str, Any] | None = None  # the config's `kernel` table
    sizes: dict[str, Size] = {}  # `inputs` holds the largest, and `shaped` is asked for the rest
    batched: bool = False  # `shaped` is asked for multiples of each input's first dimension
    half: bool = False
    compile: bool = False
    example: dict[str, Any] = {}  # runtimes read this and the last two through `samples`
    outputs: tuple[str, ...] = ()  # the only ones wanted, states among them; or none for all
    context_tokens: int | None = None
    plugins: tuple[str, ...] = ()
    example_file: str = ""
    image: dict[str, Any] | None = None  # the config's `image` table, if the worker needs it
    steps: tuple["Step", ...] = ()  # a pipeline's, each after those that feed it
    warmed: bool | None = None  # for a step, whose `sizes` do not vary apart from one another

    @functools.cached_property
    def samples(self) -> Samples:
        example = Example(self.example_file or self.example, self.folder, self.image)
        return Samples(example, self.sizes)

    @property
    def is_warmed(self) -> bool:
        """If not, each job is a `Model.call` at its own size."""
        return Signature(self.inputs, self.sizes).is_warmed if self.warmed is None else self.warmed

    @property
    def parts(self) -> list["Source"]:
        """What runtimes load: its steps, or else itself."""
        return [step.source for step in self.steps] or [self]

    @property
    def varying_axes(self) -> dict[tuple[str, int], str]:
        """Each input and axis that has more than one size, and the config's key for it."""
        varied = {label: size for label, size in self.sizes.items() if len(size.values) > 1}
        return {axis: f"sizes.{label}" for label, size in varied.items() for axis in size.axes}

    def refuse(self, what: str, *keys: str) -> None:
        """For config keys that a runtime cannot honour."""
        for key in keys:
            if getattr(self, "batched" if key == "batch" else key):
                raise ScheddError(f"{key} is not for {what}: remove it")


class Step(msgspec.Struct, frozen=True):
    name: str
    source: Source  # without inputs, which are known once the steps before it are loaded
    feed: dict[str, str]  # for each of its inputs, a job's input or STEP.OUTPUT


class Target(NamedTuple):
    """Where the model runs. A worker sees one GPU, so that is always CUDA device 0."""

    stream: int | None  # a CUstream, or None for the CPU
    threads: int
    new_stream: Callable[[], int] | None = None  # another, with that one's priority and SMs


class Footprint(NamedTuple):
    """What one run asks of the device."""

    accesses: Sequence[tuple[int, int]]  # each buffer read or written, in order: an id, and bytes
    flops: int | None


class Intake(NamedTuple):
    """What bringing a job's inputs to the device takes, before any launch."""

    ms: float = 0  # only as far as it differs between variants
    blocking_ms: float = 0  # of that, what cannot be preempted


class InnerState:
    """What a run changes in the model itself. This one is for a model that it leaves as it was."""

    names: tuple[str, ...] = ()

    def restore(self, index: int | None) -> None:
        """Makes the model as it was at that `keep`, or with None as it was saved."""

    def save(self, index: int) -> None:
        """Called after a run. On a GPU both only enqueue."""


class Randomness:
    """Where a model's random numbers come from. This one is for a model that draws none."""

    @property
    def why_unseeded(self) -> str | None:
        """Why a job's seed would not fix its answer."""
        return None

    def seeded(self, seed: int, *, trial: bool = False) -> AbstractContextManager[object]:
        """Runs in it draw from this seed, and later ones go on as if they had not been.

        During a `trial` nothing else runs in the process.
        """
        return nullcontext()

    def for_job(self, seed: int) -> AbstractContextManager[object]:
        if why := self.why_unseeded:
            raise BadInput(f"expected no seed, as {why}")
        return self.seeded(seed)


class Unseedable(Randomness):
    def __init__(self, why: str) -> None:
        self._why = why

    @property
    def why_unseeded(self) -> str:
        return self._why


class Recording(NamedTuple):
    """A capture that the runtime has made itself."""

    graph: Any  # a CUgraph, which is now the worker's
    before_launch: Callable[[], object]  # enqueues what gives the next launch new random numbers


Record: TypeAlias = Callable[[Callable[[], None]], Recording]  # captures what its argument enqueues


class Model(Protocol):
    """Loaded, bound and run by one thread."""

    inputs: Specs
    outputs: Specs
    yields: bool  # whether `enqueue` calls `between_ops`
    inner: InnerState = InnerState()
    randomness: Randomness = Randomness()
    sizes: Mapping[str, Size] = {}  # of inputs that the config does not declare
    readings: Collection[str] = ()  # outputs that may tell of the run itself, so are not compared
    pictures: Mapping[str, Picture] = {}
    intake: Intake = Intake()  # known once it is bound

    def call(self, inputs: Arrays, between_ops: Callable[[], None] | None = None) -> Arrays | None:
        """The framework's own plain call, from host to host. None if that is just `enqueue`.

        A model with too many shapes to warm is bound at its largest, is never `shaped` or captured,
        and runs every job so. It must take any size, and keep no memory for each without limit.
        """
        return None

    def shaped(self, inputs: Specs) -> "Model":
        """The same weights for other shapes. Such models never run at once, so share scratch.

        Every shape is asked for before any is bound.
        """

    def bind(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> None:
        """Takes each tensor's address, in the target's memory. Called once."""

    def decode(self, inputs: Arrays) -> None:
        """Comes before each launch, with the inputs on the host, and is never captured."""
        return

    def enqueue(self, between_ops: Callable[[], None] | None = None) -> Arrays | None:
        """Computes the outputs from the inputs. On a GPU: only on the stream, without waiting.

        `between_ops` may block, which is how a group's thread on the CPU is paused. Results
        whose shapes depend on the values, and differ from `outputs`, are returned on the host.
        A model that is never captured may return them so even when they do not differ.
        """

    def capturing(self) -> AbstractContextManager[Record | None]:
        """Surrounds a capture. Memory that `enqueue` uses in it must stay reserved afterwards.

        It gives a function if the runtime has to begin and end the capture itself.
        """
        return nullcontext()

    def steps_ns(self) -> dict[str, int]:
        """How long each step of a pipeline took in the latest run, once that has finished."""
        return {}

    def footprint(self) -> Footprint:
        """Called once, after `bind` and before any capture. It may run the model."""

    def gpu_bytes(self) -> int:
        """The GPU memory that the runtime holds for this model, once it is warm."""


class Tools(NamedTuple):
    """What a generator runs its device work through, so that it can be paused."""

    between_ops: Callable[[], None] | None
    run_step: Callable[[Arrays], Arrays]  # its `step`, captured and gated; valid until the next
    seed: int | None = None  # the job's, if its options have one
    # Sends a part from within a call that cannot yield. It may raise, to end the job.
    send: Callable[[Mapping[str, Any]], None] = lambda _: None


@runtime_checkable
class Generative(Protocol):
    """Answers a job with many parts. Times and bytes are counted for one part.

    It may have `sizes` and `pictures`, as a `Model` does.
    """

    inputs: Specs  # the tensors that a job gives beside its parameters
    example: Mapping[str, Any]  # parameters for trial runs
    worst_case: Mapping[str, Any] | None  # others, if their first part is known to be the heaviest
    step: Model | None  # the work of one part, if that can be written as a model
    inner: InnerState

    def generate(
        self, inputs: Arrays, params: Mapping[str, Any], tools: Tools
    ) -> Generator[Mapping[str, Any], None, None]:
        """Each part can be written as JSON. Wrong parameters raise `BadInput`.

        It may hold a framework's per-thread modes, so end or close it before running another.
        """

    def footprint(self) -> Footprint:
        """Asked only if there is no `step`."""

    def gpu_bytes(self) -> int: ...
