"""Small steps for pipelines."""

import time

import torch
from torch import nn


class Scale(nn.Module):
    def __init__(self, by=2.0):
        super().__init__()
        self.by = by

    def forward(self, x):
        return {"y": x * self.by, "first": x[:, 0]}


class InPlace(nn.Module):
    def forward(self, x):
        x -= 1
        return {"y": x * 3}


class Add(nn.Module):
    def forward(self, a, b):
        return {"y": a + b}


class Doubled(nn.Module):
    def forward(self, x):
        return {"y": torch.cat([x, x], 1)}


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 4))

    def forward(self, x):
        self.total += x
        return {"y": self.total.clone()}


class Noisy(nn.Module):
    def forward(self, x):
        return {"y": x + torch.randn_like(x)}


class Positive(nn.Module):
    """Trial values are all positive, so only a job shows that its shape varies."""

    def forward(self, x):
        return {"y": x[x > -1e-9][None]}


class Describe(nn.Module):
    def forward(self, x):
        return {"text": "high" * int(x.max())}


class Length(nn.Module):
    def forward(self, text):
        return {"y": torch.tensor([len(text)])}


class Detector(nn.Module):
    """A box for each cell of a grid, in YOLO's layout."""

    def __init__(self, width=8, stride=8):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, stride, stride), nn.ReLU(), nn.Conv2d(width, 7, 3, padding=1)
        )

    def forward(self, images):
        cells = (self.layers(images).flatten(2) * 8).sigmoid()
        boxes = cells[:, :4] * images.shape[-1]
        return {"predictions": torch.cat([boxes, cells[:, 4:]], 1)}


class Classifier(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
            nn.Linear(width, 10),
        )  # fmt: skip

    def forward(self, crops):
        return {"logits": self.layers(crops)}


def talker():
    def talk(x):
        yield {"text": "hello"}

    return talk


class Slow(nn.Module):
    """It takes x / 10 seconds for an x above 1, which no trial gives it."""

    def forward(self, x):
        nap_s = float(x.max()) / 200 if x.max() > 1 else 0
        for _ in range(20):
            time.sleep(nap_s)
            x = x + 0
        return {"y": x}


def built_on_gpu():
    assert torch.cuda.is_available()
    return Doubled()


class RunsOnGpu(nn.Module):
    def forward(self, x):
        return {"y": x.to("cuda")}


class NamesCuda(nn.Module):
    def forward(self, x):
        raise ValueError("too wide for its CUDA kernel")
