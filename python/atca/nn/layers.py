"""Layers that the architectures share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.ops import per_channel


def wrap(x: Tensor, cells: int, periodic: Sequence[bool]) -> Tensor:
    """Extends the periodic axes by `cells` on each side."""
    if cells == 0 or not any(periodic):
        return x
    return F.pad(x, [cells * wraps for wraps in reversed(periodic) for _ in range(2)], mode="circular")


def uniform_parameter(shape: Sequence[int], fan_in: int) -> nn.Parameter:
    """PyTorch's default initialisation for a convolution."""
    return nn.Parameter(torch.empty(*shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class Conv(nn.Module):
    """A convolution with an odd kernel that wraps on periodic axes and pads the others with zeros."""

    def __init__(self, inputs: int, outputs: int, kernel: int, periodic: Sequence[bool], stride: int = 1) -> None:
        super().__init__()
        self.periodic, self.stride, self.radius = tuple(periodic), stride, kernel // 2
        self.wrap = wrap
        fan_in = inputs * kernel ** len(periodic)
        self.weight = uniform_parameter([outputs, inputs, *[kernel] * len(periodic)], fan_in)
        self.bias = uniform_parameter([outputs], fan_in)

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv1d if len(self.periodic) == 1 else F.conv2d
        padding = [0 if wraps else self.radius for wraps in self.periodic]
        return convolve(self.wrap(x, self.radius, self.periodic), self.weight, self.bias, self.stride, padding)


class Upsample(nn.Module):
    """Doubles each axis by a transposed convolution with kernel 4."""

    def __init__(self, channels: int, periodic: Sequence[bool]) -> None:
        super().__init__()
        self.periodic = tuple(periodic)
        self.wrap = wrap
        fan_in = channels * 2 ** len(periodic)
        self.weight = uniform_parameter([channels, channels, *[4] * len(periodic)], fan_in)
        self.bias = uniform_parameter([channels], fan_in)

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv_transpose1d if len(self.periodic) == 1 else F.conv_transpose2d
        # Each wrapped input cell adds two output cells, which the padding crops again.
        padding = [3 if wraps else 1 for wraps in self.periodic]
        return convolve(self.wrap(x, 1, self.periodic), self.weight, self.bias, 2, padding)


@contextmanager
def on_windows(module: nn.Module) -> Iterator[None]:
    """Makes every convolution pad with zeros, as it does on an isolated window."""
    saved = [(layer, layer.periodic) for layer in module.modules() if isinstance(layer, Conv | Upsample)]
    for layer, periodic in saved:
        layer.periodic = (False,) * len(periodic)
    try:
        yield
    finally:
        for layer, periodic in saved:
            layer.periodic = periodic


def average_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    """Means over blocks of `size`. A ragged last block averages the cells that it has."""
    if all(length == 1 for length in size):
        return x
    return (F.avg_pool1d if len(size) == 1 else F.avg_pool2d)(x, list(size), ceil_mode=True)


@dataclass(frozen=True)
class Scaling:
    """Typical sizes, by which the networks bring their inputs and outputs to unit size."""

    field: Sequence[float]
    """Of each input channel."""
    increment: Sequence[float]
    """Of the change over one time step, for each output channel."""
    correction: Sequence[float]
    """Of the base's error where it matters, for each output channel."""
    residual: Sequence[float] = ()
    """Of each residual channel; empty where the equation is unknown."""
    parameters: Sequence[tuple[float, float]] = ()
    """The positive range of each equation parameter."""


class Rescale(nn.Module):
    """Multiplies each channel by a constant."""

    factors: Tensor

    def __init__(self, factors: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("factors", torch.tensor(factors))

    def forward(self, x: Tensor) -> Tensor:
        return x * per_channel(self.factors, x)


class ParameterCode(nn.Module):
    """Maps each parameter's range onto [-1, 1], logarithmically."""

    gain: Tensor
    offset: Tensor

    def __init__(self, ranges: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        low, high = torch.tensor(ranges).reshape(-1, 2).log().unbind(1)
        self.register_buffer("gain", 2 / (high - low))
        self.register_buffer("offset", (low + high) / (low - high))

    def forward(self, params: Tensor) -> Tensor:
        return params.log() * per_channel(self.gain, params) + per_channel(self.offset, params)


class Features(nn.Module):
    """Stacks a prediction, the input, the residual and the parameters at unit size."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        sizes = [*scaling.field, *scaling.field, *scaling.residual, *[1.0] * len(scaling.parameters)]
        self.channels = len(sizes)
        self.rescale = Rescale([1 / size for size in sizes])
        self.code = ParameterCode(scaling.parameters)

    def forward(self, u: Tensor, a: Tensor, r0: Tensor | None, params: Tensor | None) -> Tensor:
        parts = [u, a] if r0 is None else [u, a, r0]
        if params is not None:
            parts.append(self.code(params).expand(-1, -1, *a.shape[2:]))
        return self.rescale(torch.cat(parts, 1))
