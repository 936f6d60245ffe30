"""Models that answer x times a factor, each of which reads that factor in a way of its own.

The tests copy this file into a daemon's model_dir.
"""

import time
from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).parent
SIZE = 4096  # several pages


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * float(self.factor(x))


def last_of(weights):
    return Scale(lambda _: weights[-1])


def imported():
    from helpers import constants

    return last_of([constants.FACTOR])


def torch_mapped():
    return last_of(torch.load(HERE / "torch_mapped.pt", mmap=True))


def natively_mapped():
    return last_of(torch.from_file(str(HERE / "natively_mapped.bin"), size=SIZE))


def safetensors_copied():
    from safetensors import safe_open

    with safe_open(f"{HERE}/safetensors_copied.safetensors", "pt") as file:
        return last_of(file.get_tensor("w").clone())


def scripted():
    return last_of(torch.jit.load(HERE / "scripted.pt").w)


def numpy_mapped():
    return last_of(np.load(HERE / "numpy_mapped.npy", mmap_mode="r"))


def kept_open():
    archive = np.load(HERE / "kept_open.npz")
    return Scale(lambda _: archive["w"][-1])


def at_first_run():
    import functools

    weights = functools.cache(lambda: np.load(HERE / "at_first_run.npy", mmap_mode="r"))
    return Scale(lambda _: weights()[-1])


def resolved():
    return last_of(np.load((HERE / "current").resolve() / "w.npy"))


def newest():
    return last_of(np.load(max(HERE.glob("newest-*.npy"))))


def on_demand():
    """A job of 77 reads a file, which no trial does."""
    return Scale(lambda x: np.load(HERE / "on_demand.npy")[-1] if x.flatten()[0] == 77 else 1)


def logging():
    log = HERE / "logging.log"
    if log.exists():
        log.read_text()

    def note(_):
        with log.open("a") as file:
            return file.write("x")

    return Scale(note)


def slow_to_load():
    weights = np.load(HERE / "slow_to_load.npy")
    (HERE / "loading").touch()
    while (HERE / "loading").stat().st_size == 0:
        time.sleep(0.01)
    return last_of(weights)
