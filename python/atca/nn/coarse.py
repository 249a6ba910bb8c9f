"""A base that works on a coarse grid and hands on its features, and an estimator that reads only those.

Nothing here normalises over space or knows the grid, so these networks train on crops and run on any field.
"""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, Features, Increment, Scaling, Upsample, average_pool, check_level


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


class CoarseFeatures(nn.Module):
    """A strided convolution to the coarse grid, and residual blocks there."""

    def __init__(
        self,
        scaling: Scaling,
        width: int,
        blocks: int,
        periodic: Sequence[bool],
        level: int,
        kernel: int,
        inner_width: int,
    ) -> None:
        super().__init__()
        self.inputs = Features(scaling, ["a"])
        self.lift = Conv(self.inputs.channels, width, kernel, periodic, stride=level)
        self.blocks = nn.Sequential(*(ResidualBlock(width, periodic) for _ in range(blocks)))
        if inner_width:
            self.blocks.insert(blocks // 2, InnerLevel(width, inner_width, periodic))

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        return F.gelu(self.blocks(self.lift(self.inputs(a, a, None, params))))


class CoarseBase(nn.Module):
    """One time step. Only its first and last layers touch the field; the others are `level` times coarser.

    The first layer has a `kernel` of so many cells a side, by default just over the level. The last gives each cell
    the features of the coarse cells round it, or if `disjoint` only those of its own.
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
    ) -> None:
        super().__init__()
        check_level(level)
        kernel = kernel or max(level + 1, 3)
        if kernel < level:
            raise ValueError(f"a `kernel` of {kernel} would skip cells at the level {level}")
        outputs = len(scaling.increment)
        self.level = level
        self.width = width
        self.features = CoarseFeatures(scaling, width, blocks, periodic, level, kernel, inner_width)
        self.head = (
            Upsample(width, periodic, outputs, level, disjoint)
            if level > 1
            else Conv(width, outputs, 1 if disjoint else 3, periodic)
        )
        self.increment = Increment(scaling)

    def forward(self, a: Tensor, params: Tensor | None = None, features: Tensor | None = None) -> Tensor:
        return self.increment(self.head(self.features(a, params) if features is None else features), a)


class FeatureEstimator(nn.Module):
    """Predicts each patch's L2 error, with each channel over its size, from a coarse base's `features` at `level`."""

    def __init__(self, scaling: Scaling, patch: Sequence[int], features: int, level: int, width: int = 16) -> None:
        super().__init__()
        if any(length % level for length in patch):
            raise ValueError(f"the level {level} does not divide the patch {list(patch)}")
        self.coarse_cell = [level] * len(patch)
        self.coarse_patch = [length // level for length in patch]
        self.hidden = Conv(features, width, 1, [False] * len(patch))
        self.head = Conv(width, 1, 1, [False] * len(patch))
        # An error of typical size on every cell gives squares near one, far from the ends of f16's range.
        relative = max(error / size for error, size in zip(scaling.correction, scaling.error_sizes, strict=False))
        self.typical_error = relative * math.prod(self.coarse_cell) ** 0.5

    def _squares(self, features: Tensor) -> Tensor:
        return self.head(F.gelu(self.hidden(features))).exp()

    def cell_errors(self, features: Tensor) -> Tensor:
        """The same error on each coarse cell. A crop has many more of those to learn from than it has patches."""
        return self._squares(features)[:, 0].sqrt() * self.typical_error

    def forward(
        self, u0: Tensor, a: Tensor, features: Tensor, r0: Tensor | None = None, params: Tensor | None = None
    ) -> Tensor:
        mean_squares = average_pool(self._squares(features), self.coarse_patch)
        return mean_squares.sqrt() * (self.typical_error * math.prod(self.coarse_patch) ** 0.5)
