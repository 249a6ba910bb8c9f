"""Local networks: a base on a coarse grid, a corrector of an earlier prediction, and an estimator beside the base.

Nothing here normalises over space or knows the grid, so these networks train on crops and run on any field.
"""

import math
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, Features, Increment, Rescale, Scaling, Upsample, average_pool, check_level
from atca.nn.ops import per_channel

# A filter's response counts as smooth below this share of the field's size.
_SMOOTH = 0.01


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int, periodic: Sequence[bool]) -> None:
        super().__init__(nn.GELU(), Conv(width, width, 3, periodic), nn.GELU(), Conv(width, width, 3, periodic))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class InnerLevel(nn.Module):
    """A residual block on a grid twice as coarse, which makes a network a U-Net of two levels."""

    def __init__(self, width: int, inner_width: int, periodic: Sequence[bool]) -> None:
        super().__init__()
        self.down = Conv(width, inner_width, 2, periodic, stride=2)
        self.block = ResidualBlock(inner_width, periodic)
        self.up = Upsample(inner_width, periodic, width, disjoint=True)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(self.block(self.down(x)))


class ConservingConv(Conv):
    """A last layer whose taps sum to zero for the `conserved` outputs.

    Those outputs then sum to zero over a periodic field, and vanish wherever the input is uniform.
    """

    conserved: Tensor

    def __init__(self, inputs: int, outputs: int, periodic: Sequence[bool], conserved: Sequence[int]) -> None:
        super().__init__(inputs, outputs, 3, periodic)
        self.register_buffer("conserved", _indicator(conserved, outputs))

    def means(self, weight: Tensor) -> Tensor:
        """The mean of the taps that reach one output cell, or zero for an output that is not conserved."""
        means = weight.mean(list(range(2, weight.dim())), keepdim=True)
        return means * per_channel(self.conserved, weight).unsqueeze(1)

    def first_taps(self) -> tuple[slice, ...]:
        """One of the taps that reach each output cell."""
        return (slice(None),) * 2 + (slice(1),) * len(self.periodic)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolved(x, self.weight - self.means(self.weight), self.bias * (1 - self.conserved))


class ConservingUpsample(Upsample):
    """The same for a transposed layer, in which each output cell takes two taps along each axis.

    For the other outputs, every cell's taps have the same sum, so a uniform input gives them no pattern.
    """

    conserved: Tensor

    def __init__(
        self, inputs: int, outputs: int, periodic: Sequence[bool], factor: int, conserved: Sequence[int]
    ) -> None:
        super().__init__(inputs, periodic, outputs, factor)
        self.register_buffer("conserved", _indicator(conserved, outputs))

    def means(self, weight: Tensor) -> Tensor:
        """How far the mean of the taps that reach one output cell lies from what it should be."""
        for axis in range(2, weight.dim()):
            weight = (weight + weight.roll(self.factor, axis)) / 2
        common = weight.mean(list(range(2, weight.dim())), keepdim=True)
        return weight - common * per_channel(1 - self.conserved, weight)

    def first_taps(self) -> tuple[slice, ...]:
        return (slice(None),) * 2 + (slice(self.factor),) * len(self.periodic)

    def forward(self, x: Tensor, gain: Tensor | None = None) -> Tensor:
        return self.convolved(x, self.weight - self.means(self.weight), self.bias * (1 - self.conserved))


def _indicator(channels: Sequence[int], count: int) -> Tensor:
    if not set(channels) <= set(range(count)):
        raise ValueError(f"`conserved` is {list(channels)}, but the predicted channels go from 0 to {count - 1}")
    return torch.tensor([float(channel in channels) for channel in range(count)])


def _first_layer(inputs: int, width: int, periodic: Sequence[bool], level: int, kernel: int | None) -> Conv:
    check_level(level)
    kernel = kernel or max(level + 1, 3)
    if kernel < level:
        raise ValueError(f"a `kernel` of {kernel} would skip cells at the level {level}")
    return Conv(inputs, width, kernel, periodic, stride=level)


def _last_layer(
    width: int,
    outputs: int,
    periodic: Sequence[bool],
    level: int,
    conserved: Sequence[int],
    balanced: bool,
    disjoint: bool = False,
) -> Conv | Upsample:
    if (conserved or balanced) and disjoint:
        raise ValueError("a `disjoint` last layer moves nothing between cells, so nothing is `conserved` or `balanced`")
    if (conserved or balanced) and level > 1:
        return ConservingUpsample(width, outputs, periodic, level, conserved)
    if conserved:
        return ConservingConv(width, outputs, periodic, conserved)
    if level > 1:
        return Upsample(width, periodic, outputs, level, disjoint)
    return Conv(width, outputs, 1 if disjoint else 3, periodic)


class CoarseFeatures(nn.Module):
    """A strided convolution to the coarse grid, and residual blocks there."""

    def __init__(
        self,
        scaling: Scaling,
        width: int,
        blocks: int,
        periodic: Sequence[bool],
        level: int,
        kernel: int | None,
        inner_width: int,
    ) -> None:
        super().__init__()
        self.inputs = Features(scaling, ["a"])
        self.lift = _first_layer(self.inputs.channels, width, periodic, level, kernel)
        self.blocks = nn.Sequential(*(ResidualBlock(width, periodic) for _ in range(blocks)))
        if inner_width:
            self.blocks.insert(blocks // 2, InnerLevel(width, inner_width, periodic))

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        return F.gelu(self.blocks(self.lift(self.inputs(a, a, None, params))))


class CoarseBase(nn.Module):
    """One time step. Only its first and last layers touch the field; the others are `level` times coarser.

    The first layer has a `kernel` of so many cells a side, by default just over the level. The last gives each cell
    the features of the coarse cells round it, or if `disjoint` only those of its own. It keeps the sum of each
    `conserved` channel. If there is any, or if it is `balanced`, a uniform field stays uniform.
    """

    def __init__(
        self,
        scaling: Scaling,
        width: int,
        blocks: int,
        periodic: Sequence[bool],
        level: int = 4,
        kernel: int | None = None,
        disjoint: bool = False,
        inner_width: int = 0,
        conserved: Sequence[int] = (),
        balanced: bool = False,
    ) -> None:
        super().__init__()
        self.level = level
        self.width = width
        self.features = CoarseFeatures(scaling, width, blocks, periodic, level, kernel, inner_width)
        self.head = _last_layer(width, len(scaling.increment), periodic, level, conserved, balanced, disjoint)
        self.increment = Increment(scaling)

    def forward(self, a: Tensor, params: Tensor | None = None, features: Tensor | None = None) -> Tensor:
        return self.increment(self.head(self.features(a, params) if features is None else features), a)


class Corrector(nn.Module):
    """The layers of a `CoarseBase`, which here read an earlier prediction `u0` too, and correct it."""

    def __init__(
        self,
        scaling: Scaling,
        width: int,
        blocks: int,
        periodic: Sequence[bool],
        level: int = 1,
        kernel: int | None = None,
        conserved: Sequence[int] = (),
        balanced: bool = False,
    ) -> None:
        super().__init__()
        self.level = level
        self.inputs = Features(scaling, ["u0", "a"], reads_increment=True)
        self.lift = _first_layer(self.inputs.channels, width, periodic, level, kernel)
        self.blocks = nn.Sequential(*(ResidualBlock(width, periodic) for _ in range(blocks)))
        self.head = _last_layer(width, len(scaling.correction), periodic, level, conserved, balanced)
        self.restore = Rescale(scaling.correction)

    def forward(self, u0: Tensor, a: Tensor, params: Tensor | None = None) -> Tensor:
        features = F.gelu(self.blocks(self.lift(self.inputs(u0, a, None, params))))
        return u0 + self.restore(self.head(features))


def kiloflops(network: CoarseBase | Corrector) -> float:
    """For each cell of the field, of a network whose convolutions all run at its level."""
    kernels = [parameter for parameter in network.parameters() if parameter.dim() > 2]
    axes = kernels[0].dim() - 2
    return 2 * sum(kernel.numel() for kernel in kernels) / network.level**axes / 1000


class Roughness(nn.Module):
    """Measures how far a field is from uniform round each coarse cell, by filters whose taps sum to zero.

    A base's error follows that over several decades, so it enters as a logarithm. The last layer shows a cell the
    fronts that are about to reach it.
    """

    def __init__(self, scaling: Scaling, filters: int, outputs: int, periodic: Sequence[bool], level: int) -> None:
        super().__init__()
        self.inputs = Features(scaling, ["a"])
        self.filters = Conv(self.inputs.channels, filters, level + 2, periodic, stride=level)
        self.spread = Conv(filters, outputs, 3, periodic)

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        taps = self.filters.weight
        weight = taps - taps.mean(list(range(2, a.dim())), keepdim=True)
        responses = self.filters.convolved(self.inputs(a, a, None, params), weight, None)
        return self.spread((1 + responses.abs() / _SMOOTH).log())


class FeatureEstimator(nn.Module):
    """Predicts each patch's L2 error from a coarse base's `features` at `level`.

    A base that has learned to ignore the fronts may not show them in its features. With `filters`, the estimator
    also reads the input's `Roughness`, which needs to know the `periodic` axes. A forecast has a further channel for
    the error after each of `forecast_depth` steps.
    """

    def __init__(
        self,
        scaling: Scaling,
        patch: Sequence[int],
        features: int,
        level: int,
        width: int = 16,
        filters: int = 0,
        periodic: Sequence[bool] = (),
        forecast_depth: int = 0,
    ) -> None:
        super().__init__()
        if any(length % level for length in patch):
            raise ValueError(f"the level {level} does not divide the patch {list(patch)}")
        self.coarse_cell = [level] * len(patch)
        self.coarse_patch = [length // level for length in patch]
        unpadded = [False] * len(patch)
        self.hidden = Conv(features, width, 1, unpadded)
        self.head = Conv(width, 1 + forecast_depth, 1, unpadded)
        self.roughness = Roughness(scaling, filters, width, periodic, level) if filters else None
        # An error of typical size on every cell gives squares near one.
        typical = max(map(operator.mul, scaling.correction, scaling.error_weights))
        self.typical_error = typical * math.prod(self.coarse_cell) ** 0.5

    def cell_logarithms(self, a: Tensor, features: Tensor, params: Tensor | None = None) -> Tensor:
        """Gives the logarithm of the squared error on each coarse cell, over the square of `typical_error`."""
        hidden = self.hidden(features)
        if self.roughness is not None:
            hidden = hidden + self.roughness(a, params)
        return self.head(F.gelu(hidden))

    def forward(
        self, u0: Tensor, a: Tensor, features: Tensor, r0: Tensor | None = None, params: Tensor | None = None
    ) -> Tensor:
        mean_squares = average_pool(self.cell_logarithms(a, features, params).exp(), self.coarse_patch)
        return mean_squares.sqrt() * (self.typical_error * math.prod(self.coarse_patch) ** 0.5)
