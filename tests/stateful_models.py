"""Modules that a run changes. Each takes `x`, of shape [1, 4]."""

import collections
import types

import numpy as np
import torch
from torch import nn

from tests.models import seeded


class Changing(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


class Walker(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 8), nn.Linear(8, 2)
        self.register_buffer("memory", torch.full((1, 8), 0.5))

    def forward(self, x):
        self.memory.copy_(self.cell(x, self.memory))
        return self.head(self.memory)


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


class Smoother:
    level = 0.0

    def add(self, x):
        self.level = 0.5 * self.level + x
        return self.level


class Talker(nn.Module):
    def __init__(self):
        super().__init__()
        self.heard = []

    def forward(self, word: str = "trial"):
        yield {"before": list(self.heard)}
        self.heard.append(word)


walker = seeded(Walker)


def two_frames():
    def step(self, x):
        change = x - 2 * self.last + self.before
        self.before, self.last = self.last, x
        return change

    return Changing(step, last=torch.zeros(1, 4), before=torch.ones(1, 4))


@seeded
def lstm():
    def step(self, x):
        y, self.hidden = self.net(x, self.hidden)
        return y

    return Changing(step, net=nn.LSTM(4, 3), hidden=None)


def chunks():
    def step(self, x):
        if not self.actions:
            self.actions.extend(x + n for n in range(3))
        return self.actions.popleft()

    return Changing(step, actions=collections.deque())


def first_frame():
    def step(self, x):
        if not hasattr(self, "reference"):
            self.reference = x
        return (x - self.reference).abs().max() > 2

    return Changing(step)


def rare_events():
    """No trial input is over 1."""
    return Changing(lambda self, x: self.seen.add_((x > 1).sum()) + 0, seen=torch.zeros(1))


def through_data():
    def step(self, x):
        self.total.data += x
        return self.total * 1

    return Changing(step, total=nn.Parameter(torch.zeros(1, 4), requires_grad=False))


def in_numpy():
    def step(self, x):
        self.notes.total += x.cpu().numpy()
        return x.new_tensor(self.notes.total)

    return Changing(step, notes=types.SimpleNamespace(total=np.zeros((1, 4), np.float32)))


def smoothed():
    return Changing(lambda self, x: self.filter.add(x), filter=Smoother())


def scripted():
    return nn.Sequential(torch.jit.script(Steps()))


def cached_grid():
    """As detectors do."""

    def step(self, x):
        if self.size != x.shape:
            self.size, self.grid = x.shape, torch.arange(x.numel(), device=x.device).view(x.shape)
        return x + self.grid

    return Changing(step, size=None, grid=None)


def only_written():
    def step(self, x):
        self.scratch.copy_(x)
        self.shown = self.scratch * 2
        self.policy = torch.distributions.Normal(self.shown, x.abs(), validate_args=False)
        return self.policy.mean

    return Changing(step, scratch=torch.zeros(1, 4))


@seeded
def walker_with_a_cache():
    return nn.Sequential(cached_grid(), Walker())


def learner():
    def step(self, x):
        return self.weight.mul_(2)[:1, :4] + x

    return Changing(step, weight=nn.Parameter(torch.ones(512, 512), requires_grad=False))


# With the attributes that hold their state, and whether a graph can.
STATEFUL = {
    "walker": (["memory"], True),
    "two_frames": (["last", "before"], True),
    "rare_events": (["seen"], True),
    "through_data": (["total"], True),
    "walker_with_a_cache": (["1.memory"], True),
    "lstm": (["hidden"], False),
    "chunks": (["actions"], False),
    "first_frame": (["reference"], False),
    "in_numpy": (["notes"], False),
    "smoothed": (["filter"], False),
    "Steps": (["count"], False),
    "scripted": (["0.count"], False),
}
STATELESS = ["cached_grid", "only_written"]
