"""Shows a job's outputs, and saves them."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from schedd.cli.common import files
from schedd.client import JobError, Result
from schedd.errors import ScheddError
from schedd.protocol import json_encoding
from schedd.protocol.messages import Success, Timing
from schedd.protocol.status import WorkloadStatus
from schedd.tensors import Array, TensorSpec

Part = Mapping[str, Any]
_SHOWN_WHOLE = 32  # elements
_LARGEST = 5


def as_json(outcome: Result | Timing | JobError) -> Any:
    """A reply in the `json` encoding. A stream ends in its timing."""
    if isinstance(outcome, JobError):
        return {"status": outcome.status, "reason": outcome.reason, "detail": outcome.detail}
    ok = Success({}, outcome) if isinstance(outcome, Timing) else Success(outcome, outcome.timing)
    return json.loads(json_encoding.encode_reply(ok))


def summary(result: Result) -> str:
    lines = [line for name, array in result.items() for line in _described(name, array)]
    return "\n".join([*lines, timing_text(result.timing)])


def timing_text(timing: Timing) -> str:
    text = (
        f"{'late' if timing.late else 'ok'} in {timing.total_ms:.2f} ms: {timing.queue_ms:.2f} "
        f"waiting, {timing.run_ms:.2f} running, {timing.paused_ms:.2f} paused"
    )
    if timing.step is not None:
        text += f"; step {timing.step}"
    if timing.first_part_ms is not None:
        text += f"; {timing.parts} parts, the first in {timing.first_part_ms:.2f} ms"
    return text


def part_text(part: Part) -> str:
    """Pieces of text join up. Any other part gets a line."""
    text = part.get("text")
    return text if isinstance(text, str) else json.dumps(part, ensure_ascii=False) + "\n"


def check_savable(path: Path, workload: WorkloadStatus) -> None:
    files.check_writable(path)
    single = (".npy",) if len(workload.outputs) == 1 else ()
    suffixes = (".txt", ".json") if workload.streams else (*single, ".npz", ".json")
    if path.suffix not in suffixes:
        raise ScheddError(f"{path}: this workload's answer is saved as {' or '.join(suffixes)}")


def save_result(result: Result, path: Path) -> None:
    content = io.BytesIO()
    if path.suffix == ".json":
        content.write(json.dumps(as_json(result)).encode())
    elif path.suffix == ".npy":
        np.save(content, next(iter(result.values())))
    else:
        with zipfile.ZipFile(content, "w") as archive:  # numpy.savez reserves some names
            for name, array in result.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    files.write(path, content.getvalue())


def save_parts(parts: Sequence[Part], path: Path) -> None:
    text = json.dumps(parts) if path.suffix == ".json" else "".join(map(part_text, parts))
    files.write(path, text.encode())


def _described(name: str, array: Array) -> Iterator[str]:
    yield f"{name}: {TensorSpec.of(array)}"
    if array.size <= _SHOWN_WHOLE:
        yield "  " + np.array2string(array, 76, precision=4, separator=", ", prefix="  ")
        return
    finite = array[np.isfinite(array)].astype(np.float64)
    facts = [f"{array.size - finite.size} NaN or infinite"] if finite.size < array.size else []
    if finite.size:
        facts.insert(0, f"from {finite.min():.6g} to {finite.max():.6g}, mean {finite.mean():.4g}")
    yield "  " + "; ".join(facts)
    if array.size == max(array.shape) == finite.size:  # one row, such as a classifier's scores
        order = np.argsort(-finite, kind="stable")[:_LARGEST]
        yield "  largest: " + ", ".join(f"[{index}] {finite[index]:.4g}" for index in order)
