"""Modules in the styles of other projects, which use nothing of this package."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def trained(module):
    """Moves the constants that start at zero or one, which would hide a fault, and returns the module in eval mode."""
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
                tensor.add_(0.5 * torch.rand_like(tensor))
    return module.eval()


def lively(module):
    """Also gives the layers enough gain that the output is not mostly the last bias."""
    for layer in trained(module).modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            nn.init.kaiming_normal_(layer.weight)
    return module


class Corners(nn.Module):
    """The FNO paper's spectral layer: `weights1` and so on, one for each corner of the spectrum."""

    transform = staticmethod(torch.fft.rfftn)

    def __init__(self, inputs, outputs, modes):
        super().__init__()
        self.outputs, self.modes = outputs, modes
        for number in range(1, 2 ** (len(modes) - 1) + 1):
            weights = torch.randn(inputs, outputs, *modes, dtype=torch.cfloat) / inputs**0.5
            setattr(self, f"weights{number}", nn.Parameter(weights))

    def forward(self, x):
        spectrum = self.transform(x, dim=list(range(-len(self.modes), 0)))
        mixed = torch.zeros(len(x), self.outputs, *spectrum.shape[2:], dtype=spectrum.dtype, device=x.device)
        return self.inverse(self.mix(spectrum, mixed), x.shape[2:])

    def mix(self, spectrum, mixed):
        ends = [(slice(count), slice(-count, None)) for count in self.modes[:-1]]
        for number, corner in enumerate(itertools.product(*reversed(ends)), 1):
            at = (..., *reversed(corner), slice(self.modes[-1]))
            mixed[at] = torch.einsum("bi...,io...->bo...", spectrum[at], getattr(self, f"weights{number}"))
        return mixed

    def inverse(self, mixed, sides):
        return torch.fft.irfftn(mixed, s=sides)


class SplitInverse(Corners):
    """Comes back in two steps, and between them clears the imaginary parts that a real field cannot have."""

    def inverse(self, mixed, sides):
        mixed = torch.fft.ifftn(mixed, s=sides[:-1], dim=list(range(-len(sides), -1)))
        mixed[..., 0].imag.zero_()
        if sides[-1] % 2 == 0:
            mixed[..., -1].imag.zero_()
        return torch.fft.irfft(mixed, n=sides[-1])


class FullSpectrum(Corners):
    """Takes the complex transform of a real field, and keeps the real part of the inverse."""

    transform = staticmethod(torch.fft.fftn)

    def inverse(self, mixed, sides):
        return torch.fft.ifftn(mixed, s=sides).real


class Resizing(Corners):
    """The U-NO paper's layer, whose result lies on another grid."""

    def __init__(self, inputs, outputs, modes, sides):
        super().__init__(inputs, outputs, modes)
        self.sides = sides

    def forward(self, x):
        spectrum = torch.fft.rfft2(x, norm="forward")
        mixed = spectrum.new_zeros(len(x), self.outputs, self.sides[0], self.sides[1] // 2 + 1)
        return torch.fft.irfft2(self.mix(spectrum, mixed), s=self.sides, norm="forward")


class Factorised(nn.Module):
    """In F-FNO's style: channels last, and a sum of spectral layers that each transform one axis."""

    def __init__(self, width, modes):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(width, width, count, 2) / width**0.5 for count in modes)
        self.feed = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x):
        fields, total, space = x.movedim(-1, 1), 0, "xyz"[: len(self.weights)]
        for axis, weight in enumerate(self.weights):
            spectrum = torch.fft.rfft(fields, dim=2 + axis, norm="ortho")
            mixed, low = spectrum.new_zeros(spectrum.shape), (*[slice(None)] * (2 + axis), slice(weight.shape[2]))
            mixed[low] = torch.einsum(
                f"bi{space},io{space[axis]}->bo{space}", spectrum[low], torch.view_as_complex(weight)
            )
            total = total + torch.fft.irfft(mixed, n=fields.shape[2 + axis], dim=2 + axis, norm="ortho")
        return x + self.feed(total.movedim(1, -1))


class ChannelsLastFno(nn.Module):
    """In PDEBench's style: it is handed the coordinates, pads the ends of some axes, and returns one frame."""

    def __init__(self, channels, width, modes, padded_axes):
        super().__init__()
        self.lift, self.padded_axes = nn.Linear(2 * channels + len(modes), width), padded_axes
        self.spectral = nn.ModuleList(Corners(width, width, modes) for _ in range(2))
        self.skips = nn.ModuleList(getattr(nn, f"Conv{len(modes)}d")(width, width, 1) for _ in range(2))
        self.hidden, self.project = nn.Linear(width, 12), nn.Linear(12, channels)

    def forward(self, x, grid):
        x = F.pad(self.lift(torch.cat([x, grid], -1)).movedim(-1, 1), [0, 2] * self.padded_axes)
        x = F.gelu(self.spectral[0](x) + self.skips[0](x))
        x = self.spectral[1](x) + self.skips[1](x)
        x = x[(..., *[slice(-2)] * self.padded_axes)].permute(0, *range(2, x.dim()), 1)
        return self.project(F.gelu(self.hidden(x))).unsqueeze(-2)


class ConditionedBlock(nn.Module):
    def __init__(self, inputs, outputs, embedding, modulates):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(1, channels) for channels in (inputs, outputs))
        self.convs = nn.ModuleList(nn.Conv2d(channels, outputs, 3, padding=1) for channels in (inputs, outputs))
        self.condition, self.modulates = nn.Linear(embedding, outputs * (1 + modulates)), modulates
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, embedding):
        h, condition = self.convs[0](F.gelu(self.norms[0](x))), self.condition(embedding)[..., None, None]
        if self.modulates:
            scale, shift = condition.chunk(2, 1)
            h = self.norms[1](h) * (1 + scale) + shift
        else:
            h = self.norms[1](h + condition)
        return self.convs[1](F.gelu(h)) + self.shortcut(x)


class ModernUNet(nn.Module):
    """In pdearena's style: frames are `[sample, time, channel, *space]`, and scalars are embedded by sinusoids."""

    def __init__(self, history, channels, width=8):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
        self.first, self.last = nn.Conv2d(history * channels, width, 3, padding=1), nn.Conv2d(width, channels, 3, 1, 1)
        self.down, self.up = nn.Conv2d(width, width, 3, 2, 1), nn.ConvTranspose2d(2 * width, 2 * width, 4, 2, 1)
        sizes = [(width, width, False), (width, 2 * width, True), (3 * width, width, False)]
        self.blocks = nn.ModuleList(ConditionedBlock(i, o, 16, modulates) for i, o, modulates in sizes)
        self.norm = nn.GroupNorm(8, width)

    def forward(self, frames, time, z):
        rates = torch.exp(-math.log(1e4) * torch.arange(4) / 4)
        angles = [scalar[:, None].float() * rates[None] for scalar in (time, z[:, 0] - z[:, 1])]
        embedding = self.embed(torch.cat([wave(angle) for angle in angles for wave in (torch.cos, torch.sin)], -1))
        skip = self.blocks[0](self.first(frames.reshape(len(frames), -1, *frames.shape[3:])), embedding)
        x = self.up(self.blocks[1](self.down(skip), embedding))
        x = self.last(F.gelu(self.norm(self.blocks[2](torch.cat([x, skip], 1), embedding))))
        return x.reshape(len(frames), -1, *frames.shape[2:])
