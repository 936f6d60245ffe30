"""Synthetic models for the benchmarks. Those that are heavy need a GPU."""

import torch
from torch import nn


def decode():
    """Like a language model's step: 6.4 GB of weights, each read once."""
    torch.manual_seed(0)
    on_gpu = {"device": "cuda", "dtype": torch.float16}
    layers = ((nn.Linear(8192, 8192, **on_gpu), nn.LayerNorm(8192, **on_gpu)) for _ in range(48))
    return nn.Sequential(*(layer for pair in layers for layer in pair))


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1024, 1024, device="cuda")
        self.rounds = 10

    def forward(self, x):
        y = x.expand(1024, -1).contiguous()
        for _ in range(self.rounds):
            y = torch.tanh(self.layer(y))
        return y[0]


@torch.inference_mode()
def timed(ms):
    """As many rounds of a 1024 x 1024 layer as take that long."""
    model, x = Repeated(), torch.rand(1024, device="cuda")

    def sample_ms():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        model(x)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    model.rounds = round(ms / min(sample_ms() for _ in range(300)) * model.rounds)
    return model


class Glance(nn.Module):
    def forward(self, x):
        return x.flatten()[:64].float()


glance = Glance
