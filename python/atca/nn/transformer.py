"""The parts of a vision transformer (Dosovitskiy et al., 2021). A token is a cell of a coarser grid."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, Features, Increment, Scaling
from atca.nn.ops import attention, channel_norm, per_channel
from atca.nn.stack import Parts


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return channel_norm(x) * per_channel(self.weight, x) + per_channel(self.bias, x)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, dimensions: int) -> None:
        super().__init__()
        sizes = [(width, 3 * width), (width, width), (width, hidden), (hidden, width)]
        self.spread, self.join, self.hidden, self.output = (Conv(*pair, 1, [False] * dimensions) for pair in sizes)
        self.norm1 = LayerNorm(width)
        self.norm2 = LayerNorm(width)
        self.heads = heads

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.join(attention(self.spread(self.norm1(x)), self.heads))
        return x + self.output(F.gelu(self.hidden(self.norm2(x))))


class Embedding(nn.Module):
    """The learned positions tie the model to its grid."""

    def __init__(self, scaling: Scaling, grid: Sequence[int], width: int, patch: int) -> None:
        super().__init__()
        self.features = Features(scaling, ["a"])
        self.conv = (nn.Conv1d if len(grid) == 1 else nn.Conv2d)(self.features.channels, width, patch, patch)
        self.positions = nn.Parameter(0.1 * torch.randn(1, width, *(side // patch for side in grid)))

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        return self.conv(self.features(a, a, None, params)) + self.positions


class Unembedding(nn.Module):
    def __init__(self, scaling: Scaling, dimensions: int, width: int, patch: int) -> None:
        super().__init__()
        self.norm = LayerNorm(width)
        self.increment = Increment(scaling)
        transposed = nn.ConvTranspose1d if dimensions == 1 else nn.ConvTranspose2d
        self.conv = transposed(width, len(scaling.increment), patch, patch)

    def forward(self, x: Tensor, a: Tensor) -> Tensor:
        return self.increment(self.conv(self.norm(x)), a)


def vit(scaling: Scaling, grid: Sequence[int], width: int, heads: int, hidden: int, patch: int, blocks: int) -> Parts:
    if len(grid) > 2 or any(side % patch for side in grid):
        raise ValueError(f"a transformer needs one or two axes that its patch of {patch} divides, not {list(grid)}")
    layers: list[nn.Module] = [TransformerBlock(width, heads, hidden, len(grid)) for _ in range(blocks)]
    return Parts(Embedding(scaling, grid, width, patch), layers, Unembedding(scaling, len(grid), width, patch), width)
