"""Real models, small and seeded, that daemons under test load and tests also run directly."""

import os
import time
from typing import NamedTuple

import torch
from torch import nn


def seeded(factory):
    def build(**args):
        torch.manual_seed(0)
        return factory(**args).eval()

    return build


class Forward(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


@seeded
def mlp(width=8, depth=2):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


@seeded
def heavy(width=256, rounds=100, branch=False):
    """Long, in many short steps. With `branch` it reads a value on the host, which bars capture."""

    def run(self, x):
        if branch and x.sum() < 0:
            x = x.abs() + 1
        y = x
        for _ in range(rounds):
            y = torch.tanh(self.layer(y)) + x
        return y

    return Forward(run, layer=nn.Linear(width, width))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2))
        self.head = nn.Linear(8, 5)

    def forward(self, image):
        features = self.features(image.permute(0, 3, 1, 2).float() / 255)
        scores = self.head(features.mean((2, 3)))
        return {"scores": scores, "features": features, "best": scores.argmax(1)}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, left, right):
        return self.layer(left) * right, left.sum() > 0


vision = seeded(Vision)
pair = seeded(Pair)


class Parts(NamedTuple):
    quotient: torch.Tensor
    rounded: torch.Tensor


def divide():
    return Forward(lambda _, x: Parts(x / x.flip(0), x.bfloat16()))


def unsendable():
    return Forward(lambda _, x: object())


@seeded
def plodding():
    """Takes as many steps as its first value says. Each waits 10 ms, and so needs no idle core."""

    def run(self, x):
        y = x
        for _ in range(int(x[0, 0])):
            time.sleep(0.01)
            y = torch.tanh(self.layer(y)) + x / 1000
        return y

    return Forward(run, layer=nn.Linear(8, 8))


def moody(least_ms=0):
    """Does what the first input value says, and otherwise doubles its input."""

    def run(_, x):
        order = int(x[0])
        if order == -1:
            raise ValueError("asked to fail")
        if order == -2:
            os._exit(7)
        if order == -3:
            return x[:1]
        if (ms := max(order, least_ms)) >= 10:
            time.sleep(ms / 1000)
        return x * 2

    return Forward(run)


def telling():
    """Sleeps for as many ms as its first value says, and then prints its second."""
    return Forward(
        lambda _, x: time.sleep(float(x[0]) / 1e3) or print(f"ran {x[1]}", flush=True) or x * 2
    )


def napping(ms):
    return Forward(lambda _, x: time.sleep(ms / 1000) or x * 2)


class Scaling(nn.Module):
    """What `schedd.trials.soak.models.write_model` saves."""

    def forward(self, x):
        return {"y": 3 * x.int()}


def noisy():
    return Forward(lambda _, x: x + torch.randn_like(x))


def counting():
    """Its count lives on the host, where a graph would freeze it."""
    calls = iter(range(10**9))
    return Forward(lambda _, x: x + next(calls))


@seeded
def lookup():
    return Forward(lambda self, x: self.table(x), table=nn.Embedding(4, 2))


class Policy(nn.Module):
    """An observation that starts with -1 fails, and one that starts with -2 kills the process."""

    def __init__(self, moody=False):
        super().__init__()
        self.cell, self.head, self.moody = nn.GRUCell(6, 16), nn.Linear(16, 3), moody

    def forward(self, obs, h_in):
        if self.moody and obs[0, 0] == -1:
            raise ValueError("asked to fail")
        if self.moody and obs[0, 0] == -2:
            os._exit(7)
        h_out = self.cell(obs, h_in)
        return {"action": self.head(h_out), "h_out": h_out}


policy = seeded(Policy)


def run_steps(observations, device="cpu"):
    model, h, actions = policy().to(device), torch.zeros(1, 16, device=device), []
    with torch.inference_mode():
        for obs in observations:
            action, h = model(torch.from_numpy(obs).to(device), h).values()
            actions.append(action.cpu().numpy())
    return actions


def centred():
    return Forward(lambda _, x: x - x.mean(0))


def picky():
    """Doubles its rows, tells how many came together, and fails on a negative one."""

    def run(_, x):
        if (x < 0).any():
            raise ValueError("a negative value")
        return x * 2, torch.full_like(x[:, 0], len(x), dtype=torch.int64)

    return Forward(run)


@seeded
def products(size=8192, rounds=6):
    """Kernels of over 1 ms on a GPU."""
    with torch.device("cuda"):
        layer = nn.Linear(size, size, dtype=torch.float16)

    def run(self, x):
        y = x.expand(size, -1).contiguous()
        for _ in range(rounds):
            y = self.layer(y)
        return y[0].float()

    return Forward(run, layer=layer)


def run_directly(model, device="cpu", **inputs):
    with torch.inference_mode():
        result = model.to(device)(*(torch.from_numpy(a).to(device) for a in inputs.values()))
    if isinstance(result, torch.Tensor):
        result = {"output": result}
    elif not isinstance(result, dict):
        result = {f"output_{i}": tensor for i, tensor in enumerate(result)}
    return {name: tensor.cpu().numpy() for name, tensor in result.items()}
