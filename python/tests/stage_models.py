"""Random local networks, and model files that have them as exact stages."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from atca.exporting import modelfile
from atca.exporting.lowering import lower

CHANNELS = 2


def conv(axes, inputs, outputs, kernel, **options):
    layer = getattr(nn, f"Conv{axes}d")(inputs, outputs, kernel, **options)
    # PyTorch's own weights would shrink a deep graph's signal, and a false zero with it.
    layer.weight.data *= 1.7
    return layer


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def random_block(draw, axes, width, levels):
    """A module that keeps the grid and the width, and goes at most so many `levels` coarser inside."""
    mode = draw.choice(["zeros", "circular", "circular", "replicate", "reflect"])

    def same(inputs=width, kernel=3, dilation=1, **options):
        padding = kernel // 2 * dilation
        return conv(axes, inputs, width, kernel, padding=padding, dilation=dilation, padding_mode=mode, **options)

    kind = draw.randrange(10 if levels else 6)
    if kind < 6:
        return [
            lambda: nn.Sequential(nn.GELU(), same()),
            lambda: Lambda(lambda x, first, second: x + second(F.gelu(first(x))), same(), same(kernel=1)),
            lambda: nn.Sequential(same(dilation=2), nn.Tanh()),
            lambda: same(groups=width),
            lambda: Lambda(lambda x, mix: mix(torch.cat([x, x.roll(1, -1)], 1)), same(2 * width, 1)),
            lambda: Lambda(lambda x, layer: layer(F.pad(x, [1, 0] * axes)), conv(axes, width, width, 2)),
        ][kind]()
    linear = ["linear", "bilinear", "trilinear"][axes - 1]
    transposed = getattr(nn, f"ConvTranspose{axes}d")
    down = [
        conv(axes, width, width, 4, stride=2, padding=1, padding_mode=mode),
        conv(axes, width, width, 3, stride=2, padding=1),
        getattr(nn, f"AvgPool{axes}d")(2),
        getattr(nn, f"MaxPool{axes}d")(2),
    ]
    up = [
        transposed(width, width, 4, stride=2, padding=1),
        transposed(width, width, 2, stride=2),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=2, mode=linear),
    ]
    inner = nn.Sequential(draw.choice(down), random_block(draw, axes, width, levels - 1), draw.choice(up))
    return Lambda(lambda x, inner, mix: mix(torch.cat([x, inner(x)], 1)), inner, same(2 * width, draw.choice([1, 3])))


class RandomNetwork(nn.Module):
    def __init__(self, draw, axes, levels):
        super().__init__()
        width = draw.choice([3, 8, 18] if axes < 3 else [3, 8])
        self.reads_u0 = draw.random() < 0.5
        self.adds = draw.random() < 0.7
        self.layers = nn.Sequential(
            conv(axes, CHANNELS * (1 + self.reads_u0), width, 3, padding=1, padding_mode="circular"),
            *(random_block(draw, axes, width, levels) for _ in range(draw.randint(1, 2))),
            conv(axes, width, CHANNELS, 3, padding=1),
        )

    def forward(self, a, u0):
        change = self.layers(torch.cat([u0, a], 1) if self.reads_u0 else a)
        return (u0 if self.reads_u0 else a) + change if self.adds else change


class Base(nn.Module):
    def forward(self, a):
        return 0.5 * (a + a.roll(1, -1))


class Roughness(nn.Module):
    """Forecasts that each stage halves an error as large as the input's slope, which is zero at rest."""

    def __init__(self, patch, stages):
        super().__init__()
        self.pool = getattr(nn, f"AvgPool{len(patch)}d")(patch, ceil_mode=True)
        self.stages = stages

    def forward(self, a):
        slope = (a - a.roll(1, -1))[:, :1]
        size = self.pool(slope * slope).sqrt()
        return torch.cat([size * 0.5**depth for depth in range(self.stages + 1)], 1)


def write_model(path, networks, grid, patch, **keys):
    weights = {}
    a = torch.ones(2, CHANNELS, *grid)

    def stage(index, network):
        graph = lower(network, {"a": a, "u0": a}, f"stage{index}", weights)
        return {"steps": 1, "cost": 1 + index, "refiner": {"network": {"graph": graph}}}

    refinement = {
        "patch": patch,
        "gamma": None,
        "estimator": lower(Roughness(patch, len(networks)), {"a": a}, "estimator", weights),
        "forecast": {"margin": 1},
        "stages": [stage(index, network) for index, network in enumerate(networks)],
    }
    manifest = {
        "format": 3,
        "name": "staged",
        "description": "",
        "grid": grid,
        "periodic": [True] * len(grid),
        "channels": CHANNELS,
        "dt": 1,
        "parameters": [],
        "synthetic": False,
        "recipe": None,
        "local": True,
        "base": lower(Base(), {"a": a}, "base", weights),
        "refinement": refinement,
    }
    modelfile.write(manifest | keys, weights, path)
    return path


def random_model(path, seed, grid, patch, stages=3, **keys):
    """Writes the file, and returns its networks."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    networks = [RandomNetwork(draw, len(grid), levels=1) for _ in range(stages)]
    write_model(path, networks, grid, patch, **keys)
    return networks


@torch.no_grad()
def dense_results(networks, a):
    """The base's result and each stage's, on the whole field and in f64."""
    results = [Base()(a.double())]
    for network in networks:
        results.append(network.double()(a.double(), results[-1]))
    return results


def on_patches(results, depths, patch):
    """Each patch's result at its own depth."""
    for axis, side in enumerate(patch, 1):
        depths = depths.repeat_interleave(side, axis).narrow(axis, 0, results[0].shape[axis + 1])
    return sum(result * (depths == depth)[:, None] for depth, result in enumerate(results))


class Leaky(nn.Module):
    """A stable step that conserves nothing, and that overshoots."""

    def __init__(self):
        super().__init__()
        self.first, self.last = conv(2, CHANNELS, 4, 3, padding=1), conv(2, 4, CHANNELS, 3, padding=1)

    def forward(self, a, u0):
        return Base()(a) + 0.02 * self.last(self.first(a).tanh()).tanh()


def conserving_model(atca, sums, bounds=(0, 1)):
    channels = [{"bounds": bounds}, {"axis": 0}]
    named = [{"name": f"sum {index}", "weights": weights} for index, weights in enumerate(sums)]
    field = {"channels": channels, "boundaries": [["wall", "wall"], ["periodic", "periodic"]], "sums": named}
    path = atca.folder / "m.safetensors"
    return write_model(path, [Leaky()], [32, 32], [8, 8], periodic=[False, True], field=field)


def step_profile():
    x = np.zeros([2, CHANNELS, 32, 40], np.float32)
    x[0, 0, 4:20, 8:16] = x[1, 0, :, 30:] = 1
    x[:, 1] = 0.5
    return x


def drift(frames, start, weights):
    totals = [np.tensordot(field.sum((-2, -1), np.float64), weights, (-1, 0)) for field in (frames, start[:, None])]
    return np.abs(totals[0] / totals[1] - 1).max()


def disc(side, radius):
    y, x = np.indices([side, side]) - side / 2
    return np.broadcast_to(np.tanh(radius - np.hypot(x, y)), [1, CHANNELS, side, side]).astype(np.float32)


def rough(*grid):
    """Noise whose size changes from place to place, so that patches differ in depth."""
    sizes = F.interpolate(torch.rand(2, 1, *[3] * len(grid)) ** 3, grid)
    return (sizes * torch.randn(2, CHANNELS, *grid)).numpy()
