"""A process that runs models itself, with no daemon and no broker, as the alternatives do."""

import asyncio
import contextlib
import gc
import statistics
import threading
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from schedd.config import WorkloadConfig
from schedd.devices.partitions.shares import SmRequest
from schedd.errors import ScheddError
from schedd.trials.bench.replay import CpuReplay, CudaStream, Replay, build, plain_call
from schedd.trials.bench.sender import Sender, varied_inputs
from schedd.trials.bench.setups import Seat
from schedd.trials.catalog import Table
from schedd.worker.cuda.context import open_context

_SM_GROUP = 8
_TIMED_RUNS = 30


class Bare(Sender, contextlib.AsyncExitStack):
    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        if on_gpu and not torch.cuda.is_available():
            raise ScheddError(
                f"PyTorch {torch.__version__} cannot use the GPU: run `schedd doctor`"
            )
        self._on_gpu, self._device = on_gpu, "cuda" if on_gpu else "cpu"
        self._models: dict[str, tuple[torch.nn.Module, WorkloadConfig]] = {}
        self._language: Any = None
        self._streams: dict[Seat, CudaStream] = {}
        self._replays: dict[str, Replay] = {}
        self._stop = threading.Event()
        self._loop: asyncio.Future[list[float]] | None = None
        self.push_async_callback(self.stop)  # an MPS client must not end with work on the GPU
        torch.set_num_threads(1)

    async def load(self, tables: Mapping[str, Table]) -> None:
        """Only the weights: running the models now would spoil a daemon's profiling."""
        for name, table in tables.items():
            self._models[name] = build(table, self._device), WorkloadConfig.model_validate(table)
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    async def load_language(self, folder: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        self._language = transformers.AutoTokenizer.from_pretrained(folder), model.to(self._device)

    async def prepare_first_token(self, name: str, prompt: str) -> None:
        tokenizer, model = self._language
        if len(tokenizer.encode(prompt)) != len(prompt):
            raise ScheddError("the tokenizer does not make one token of each byte")

        def first_token() -> int:
            given = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
            options = {"max_new_tokens": 1, "do_sample": False, "pad_token_id": 0}
            return int(model.generate(**given.to(self._device), **options)[0, -1])

        self._add(name, first_token)

    async def prepare_plain(self, name: str, model: str, graphed: bool) -> None:
        module, config = self._models[model]
        (inputs,) = varied_inputs(config.signature, 1)
        self._add(name, plain_call(module, inputs, self._device, graphed))

    async def prepare(self, name: str, model: str, seat: Seat) -> int:
        """Gives how many SMs it has. Its input lies in pinned memory already."""
        module, config = self._models[model]
        (first,) = varied_inputs(config.signature, 1)
        replay: Replay
        if self._on_gpu:
            replay, sms = self._stream(seat).capture(module, first), self._stream(seat).context.sms
        elif seat.eighths:
            raise ScheddError("green contexts need a GPU")
        else:
            replay, sms = CpuReplay(module, first), 0

        self._replays[name] = replay
        self._add(name, replay.run)
        gc.freeze()
        return sms

    async def replay_ms(self, name: str) -> float:
        runs = timeit.repeat(self._replays[name].run, number=1, repeat=_TIMED_RUNS)
        return statistics.median(runs) * 1e3

    async def start(self, names: Sequence[str], in_flight: int) -> None:
        """Keeps one model busy until `stop`."""
        assert in_flight == 2
        (replay,) = (self._replays[name] for name in names)

        def repeat() -> list[float]:
            finished = []
            while not self._stop.is_set():
                replay.keep_busy()
                finished.append(time.monotonic())
            replay.drain()
            return finished[1:]  # the first call waited for nothing

        self._stop.clear()
        self._loop = asyncio.get_running_loop().run_in_executor(None, repeat)

    async def stop(self) -> list[float]:
        """When each job ended."""
        self._stop.set()
        loop, self._loop = self._loop, None
        return await loop if loop else []

    def _add(self, name: str, run: Callable[[], object]) -> None:
        async def job(_: int) -> None:
            run()

        self.jobs[name] = job

    def _stream(self, seat: Seat) -> CudaStream:
        if seat not in self._streams:
            green = {}
            if seat.eighths:
                groups = max(1, open_context({}, "").sms * seat.eighths // 8 // _SM_GROUP)
                green = {"critical": SmRequest(groups * _SM_GROUP), "rest": SmRequest(None)}
            self._streams[seat] = CudaStream(
                green, "critical" if seat.urgent else "rest", seat.urgent
            )
        return self._streams[seat]
