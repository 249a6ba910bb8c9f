"""Layers that the architectures share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
    """A convolution that wraps on periodic axes and pads the others with zeros.

    An odd kernel is centred on a cell, and an even one on a block of `stride` cells.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int, periodic: Sequence[bool], stride: int = 1) -> None:
        super().__init__()
        if kernel % 2 == 0 and stride % 2:
            raise ValueError(f"a kernel of {kernel} cells needs an even stride")
        self.periodic = tuple(periodic)
        self.stride = stride
        self.radius = kernel // 2 if kernel % 2 else (kernel - stride) // 2
        self.wrap = wrap
        fan_in = inputs * kernel ** len(periodic)
        self.weight = uniform_parameter([outputs, inputs, *[kernel] * len(periodic)], fan_in)
        self.bias = uniform_parameter([outputs], fan_in)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolved(x, self.weight, self.bias)

    def convolved(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(self.periodic) - 1]
        padding = [0 if wraps else self.radius for wraps in self.periodic]
        return convolve(self.wrap(x, self.radius, self.periodic), weight, bias, self.stride, padding)


class Upsample(nn.Module):
    """Multiplies each axis by an even `factor`, with a transposed convolution.

    Its kernel is twice the factor, or if `disjoint` the factor itself.
    """

    def __init__(
        self,
        channels: int,
        periodic: Sequence[bool],
        outputs: int | None = None,
        factor: int = 2,
        disjoint: bool = False,
    ) -> None:
        super().__init__()
        self.periodic = tuple(periodic)
        self.factor = factor
        self.wrap = wrap
        self.disjoint = disjoint
        taps = 1 if disjoint else 2
        fan_in = channels * taps ** len(periodic)
        self.weight = uniform_parameter([channels, outputs or channels, *[taps * factor] * len(periodic)], fan_in)
        self.bias = uniform_parameter([outputs or channels], fan_in)

    def forward(self, x: Tensor, gain: Tensor | None = None) -> Tensor:
        """`gain` multiplies each output channel."""
        weight = self.weight if gain is None else self.weight * per_channel(gain, x)
        bias = self.bias if gain is None else self.bias * gain
        return self.convolved(x, weight, bias)

    def convolved(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(self.periodic) - 1]
        if self.disjoint:
            return convolve(x, weight, bias, self.factor)
        # Each wrapped input cell adds `factor` output cells, which the padding crops again.
        padding = [self.factor // 2 + self.factor * wraps for wraps in self.periodic]
        return convolve(self.wrap(x, 1, self.periodic), weight, bias, self.factor, padding)


def check_level(level: int) -> None:
    if level not in (1, 2, 4, 8):
        raise ValueError(f"the `level` is {level}; choose from 1, 2, 4 and 8")


@contextmanager
def wrapping(module: nn.Module, wraps: bool) -> Iterator[None]:
    """Makes every convolution wrap on all axes, or pad them all with zeros."""
    saved = [(layer, layer.periodic) for layer in module.modules() if isinstance(layer, Conv | Upsample)]
    for layer, periodic in saved:
        layer.periodic = (wraps,) * len(periodic)
    try:
        yield
    finally:
        for layer, periodic in saved:
            layer.periodic = periodic


def on_windows(module: nn.Module) -> AbstractContextManager[None]:
    """Makes every convolution pad with zeros, as it does on an isolated window."""
    return wrapping(module, False)


def average_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    """Means over blocks of `size`. A ragged last block averages the cells that it has."""
    if all(length == 1 for length in size):
        return x
    return (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(size) - 1](x, list(size), ceil_mode=True)


@dataclass(frozen=True)
class Scaling:
    """Typical sizes, by which the networks bring their inputs and outputs to unit size."""

    field: Sequence[float]
    """The size of each input channel."""
    increment: Sequence[float]
    """The size of each output channel's change over one frame. A channel of size 0 is left as it is."""
    correction: Sequence[float] = ()
    """Of the base's error where it matters, for each output channel; empty where nothing refines it."""
    residual: Sequence[float] = ()
    """The size of each residual channel; empty where the equation is unknown."""
    parameters: Sequence[tuple[float, float]] = ()
    """The range of each equation parameter; empty if none varies, and the networks ignore them."""
    centre: Sequence[float] = ()
    """The mean of each input channel, if that is far from zero."""
    steady: bool = False
    """The output is another quantity than the input, and `increment` is its size."""
    error: Sequence[float] = ()
    """What each output channel's error is divided by in training; by default the channel's own size."""
    history: int = 1
    """The frames that the input holds, oldest first."""

    @property
    def newest(self) -> slice:
        """The input's channels that the output follows in time."""
        return slice((self.history - 1) * len(self.increment), self.history * len(self.increment))

    @property
    def error_sizes(self) -> Sequence[float]:
        return self.error or (self.increment if self.steady else self.field[self.newest])

    @property
    def error_weights(self) -> list[float]:
        """They bring every channel's error to the units of the largest channel."""
        return [max(self.error_sizes) / size if size else 0.0 for size in self.error_sizes]

    def newest_frame(self, a: Tensor) -> Tensor:
        return a if a.shape[1] == len(self.increment) else a[:, self.newest]

    def advanced(self, a: Tensor, increment: Tensor) -> Tensor:
        """The prediction. In a steady problem that is the network's own output."""
        return increment if self.steady else self.newest_frame(a) + increment


class Rescale(nn.Module):
    """Multiplies each channel by a constant, after taking its `centre` away."""

    factors: Tensor
    offsets: Tensor | None

    def __init__(self, factors: Sequence[float], centre: Sequence[float] = ()) -> None:
        super().__init__()
        self.register_buffer("factors", torch.tensor(factors))
        self.register_buffer("offsets", -torch.tensor(centre) if any(centre) else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.offsets is not None:
            x = x + per_channel(self.offsets, x)
        return x * per_channel(self.factors, x)


class ParameterCode(nn.Module):
    """Maps each parameter's range onto [-1, 1], logarithmically if all are positive. A fixed parameter gives 0."""

    gain: Tensor
    offset: Tensor

    def __init__(self, ranges: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        self.logarithmic = all(least > 0 for least, _ in ranges)
        low, high = self._on_scale(torch.tensor(ranges).reshape(-1, 2)).unbind(1)
        self.register_buffer("gain", torch.where(high > low, 2 / (high - low), 0))
        self.register_buffer("offset", torch.where(high > low, (low + high) / (low - high), 0))

    def _on_scale(self, values: Tensor) -> Tensor:
        return values.log() if self.logarithmic else values

    def forward(self, params: Tensor) -> Tensor:
        return self._on_scale(params) * per_channel(self.gain, params) + per_channel(self.offset, params)


FIELDS = ("u0", "a", "r0")


class Features(nn.Module):
    """Stacks the fields that it `reads`, of a prediction, the input and the residual, and the parameters.

    With `reads_increment`, the prediction enters less the input, which shows a small error better.
    """

    def __init__(self, scaling: Scaling, reads: Sequence[str] = FIELDS, reads_increment: bool = False) -> None:
        super().__init__()
        if not reads or not set(reads) <= set(FIELDS):
            raise ValueError(f"`reads` is {list(reads)}; choose from {', '.join(FIELDS)}")
        given = (scaling.field, scaling.centre or [0.0] * len(scaling.field))
        increment = (scaling.increment, [0.0] * len(scaling.increment))
        newest = (given[0][scaling.newest], given[1][scaling.newest])
        predicted = increment if scaling.steady or reads_increment else newest
        self.scaling = scaling
        self.subtracts_input = reads_increment and not scaling.steady
        typical = {"u0": predicted, "a": given, "r0": (scaling.residual, [0.0] * len(scaling.residual))}
        self.reads = [name for name in FIELDS if name in reads and typical[name][0]]
        self.code = ParameterCode(scaling.parameters) if scaling.parameters else None
        sizes = [size for name in self.reads for size in typical[name][0]] + [1.0] * len(scaling.parameters)
        centre = [mean for name in self.reads for mean in typical[name][1]] + [0.0] * len(scaling.parameters)
        self.channels = len(sizes)
        self.rescale = Rescale([1 / size if size else 0.0 for size in sizes], centre)

    def forward(self, u: Tensor, a: Tensor, r0: Tensor | None, params: Tensor | None) -> Tensor:
        fields = zip(FIELDS, (u - self.scaling.newest_frame(a) if self.subtracts_input else u, a, r0), strict=True)
        parts = [field for name, field in fields if name in self.reads and field is not None]
        if self.code is not None:
            parts.append(self.code(params).expand(-1, -1, *a.shape[2:]))
        return self.rescale(torch.cat(parts, 1) if len(parts) > 1 else parts[0])


class Increment(nn.Module):
    """Turns a network's output into the next field. The field itself so never leaves f32."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self.scaling = scaling
        self.restore = Rescale(scaling.increment)

    def forward(self, output: Tensor, a: Tensor) -> Tensor:
        return self.scaling.advanced(a, self.restore(output))
