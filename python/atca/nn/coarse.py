"""A base that works on a coarse grid and hands on its features, and an estimator that reads only those."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, Features, Increment, Scaling, Upsample, average_pool, check_level


class CoarseFeatures(nn.Module):
    """A strided convolution to the coarse grid, and residual blocks there."""

    def __init__(self, scaling: Scaling, width: int, blocks: int, periodic: Sequence[bool], level: int) -> None:
        super().__init__()
        self.inputs = Features(scaling, ["a"])
        self.lift = Conv(self.inputs.channels, width, level + 1, periodic, stride=level)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GELU(), Conv(width, width, 3, periodic), nn.GELU(), Conv(width, width, 3, periodic))
            for _ in range(blocks)
        )

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        x = self.lift(self.inputs(a, a, None, params))
        for block in self.blocks:
            x = x + block(x)
        return F.gelu(x)


class CoarseBase(nn.Module):
    """One time step. Only its first and last layers touch the field; the others are `level` times coarser."""

    def __init__(self, scaling: Scaling, width: int, blocks: int, periodic: Sequence[bool], level: int = 4) -> None:
        super().__init__()
        check_level(level)
        if level == 1:
            raise ValueError("a coarse base needs a `level` above 1")
        self.features = CoarseFeatures(scaling, width, blocks, periodic, level)
        self.head = Upsample(width, periodic, len(scaling.increment), level)
        self.increment = Increment(scaling)

    def forward(self, a: Tensor, params: Tensor | None = None, features: Tensor | None = None) -> Tensor:
        return self.increment(self.head(self.features(a, params) if features is None else features), a)


class FeatureEstimator(nn.Module):
    """Predicts each patch's L2 error from a coarse base's `features` channels at `level`."""

    def __init__(self, scaling: Scaling, patch: Sequence[int], features: int, level: int, width: int = 16) -> None:
        super().__init__()
        if any(length % level for length in patch):
            raise ValueError(f"the level {level} does not divide the patch {list(patch)}")
        self.coarse_patch = [length // level for length in patch]
        self.hidden = Conv(features, width, 1, [False] * len(patch))
        self.head = Conv(width, 1, 1, [False] * len(patch))
        self.typical_error = max(scaling.correction)

    def forward(
        self, u0: Tensor, a: Tensor, features: Tensor, r0: Tensor | None = None, params: Tensor | None = None
    ) -> Tensor:
        return self.head(average_pool(F.gelu(self.hidden(features)), self.coarse_patch)).exp() * self.typical_error
