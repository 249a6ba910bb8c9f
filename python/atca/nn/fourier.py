"""The parts of a Fourier neural operator (Li et al., 2021), in one, two or three dimensions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, Features, Increment, Scaling, uniform_parameter
from atca.nn.ops import per_channel, spectral
from atca.nn.stack import Parts


class FourierLayer(nn.Module):
    """Keeps `modes` frequencies of each sign on each axis."""

    def __init__(self, width: int, modes: int, dimensions: int) -> None:
        super().__init__()
        self.weight = uniform_parameter([width, width, *[2 * modes] * (dimensions - 1), modes, 2], 4 * width)
        self.bypass = uniform_parameter([width, width], width)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(spectral(x, self.weight, self.bypass) + per_channel(self.bias, x))


class Lift(nn.Module):
    def __init__(self, scaling: Scaling, width: int, dimensions: int) -> None:
        super().__init__()
        self.features = Features(scaling, ["a"])
        self.conv = Conv(self.features.channels, width, 1, [False] * dimensions)

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        return self.conv(self.features(a, a, None, params))


class Projection(nn.Module):
    def __init__(self, scaling: Scaling, width: int, hidden: int, dimensions: int) -> None:
        super().__init__()
        self.hidden = Conv(width, hidden, 1, [False] * dimensions)
        self.output = Conv(hidden, len(scaling.increment), 1, [False] * dimensions)
        self.increment = Increment(scaling)

    def forward(self, x: Tensor, a: Tensor) -> Tensor:
        return self.increment(self.output(F.gelu(self.hidden(x))), a)


def fno(scaling: Scaling, dimensions: int, width: int, modes: int, blocks: int, projection: int) -> Parts:
    layers: list[nn.Module] = [FourierLayer(width, modes, dimensions) for _ in range(blocks)]
    return Parts(Lift(scaling, width, dimensions), layers, Projection(scaling, width, projection, dimensions), width)
