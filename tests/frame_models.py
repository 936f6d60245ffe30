"""Models that show what they were given."""

from torch import nn


class Echo(nn.Module):
    def forward(self, x):
        return {"y": x * 1}


class Cameras(nn.Module):
    """It keeps a sum, and spoils its inputs."""

    def forward(self, colour, depth, total):
        results = {"seen": colour.clone(), "metres": depth * 1, "next": total + depth.sum()}
        colour.zero_()
        return results | {"before": total * 1}


class Bright(nn.Module):
    """How many values it gives depends on them."""

    def forward(self, x, ids):
        return {"bright": x[x > 128], "ids": ids * 1}


def describer():
    def describe(x):
        yield {"sum": int(x.sum())}

    return describe
