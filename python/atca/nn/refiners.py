"""The refiners. Each part is exported as a graph, and its argument names are that graph's inputs."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, Features, Rescale, Scaling, Upsample, check_level, uniform_parameter
from atca.nn.ops import depth_conv, step_bias


class Encoder(nn.Module):
    """One convolution from the fields to the latent's level, plus a projection of a base's `coarse` features."""

    def __init__(
        self,
        scaling: Scaling,
        width: int,
        kernel: int,
        periodic: Sequence[bool],
        level: int = 1,
        coarse: int = 0,
        reads_increment: bool = False,
    ) -> None:
        super().__init__()
        self.features = Features(scaling, reads_increment=reads_increment)
        # A shorter kernel would skip cells.
        self.conv = Conv(
            self.features.channels,
            width,
            max(kernel, level) if kernel % 2 == 0 else max(kernel, level | 1),
            periodic,
            stride=level,
        )
        self.project = Conv(coarse, width, 1, periodic) if coarse else None

    def forward(
        self,
        u0: Tensor,
        a: Tensor,
        r0: Tensor | None = None,
        params: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        encoding = self.conv(self.features(u0, a, r0, params))
        return encoding if self.project is None else encoding + self.project(features)


class StepBlock(nn.Module):
    """Two convolutions with a learned bias for each step between them."""

    def __init__(self, width: int, max_depth: int, periodic: Sequence[bool]) -> None:
        super().__init__()
        self.conv1 = Conv(width, width, 3, periodic)
        self.conv2 = Conv(width, width, 3, periodic)
        self.embedding = uniform_parameter([max_depth, width], width)

    def forward(self, x: Tensor, step: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = F.gelu(step_bias(self.conv1(F.gelu(x)), self.embedding, step))
        return self.conv2(hidden) if mask is None else mask * self.conv2(mask * hidden)


class RecurrentStep(nn.Module):
    def __init__(self, width: int, blocks: int, max_depth: int, periodic: Sequence[bool]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(StepBlock(width, max_depth, periodic) for _ in range(blocks))

    def forward(self, z: Tensor, c: Tensor, mask: Tensor | None, step: Tensor) -> Tensor:
        for block in self.blocks:
            z = z + block(z + c, step, mask)
        return z


class RinglessStep(RecurrentStep):
    """Every convolution reads zeros on a resting patch, so the engine encodes no ring round an active one.

    The step ends in an activation, which makes its first pass the same function as a `CoarseBase`'s features.
    """

    def forward(self, z: Tensor, c: Tensor, mask: Tensor | None, step: Tensor) -> Tensor:
        def shown(x: Tensor) -> Tensor:
            return F.gelu(x) if mask is None else mask * F.gelu(x)

        x = z + c
        for block in self.blocks:
            assert isinstance(block, StepBlock)
            x = x + block.conv2(shown(step_bias(block.conv1(shown(x)), block.embedding, step)))
        return z + shown(x)


class Decoder(nn.Module):
    """The correction to the base's prediction, from one 1x1 convolution for each depth."""

    size: Tensor

    def __init__(self, scaling: Scaling, width: int, max_depth: int) -> None:
        super().__init__()
        self.weight = uniform_parameter([max_depth, len(scaling.correction), width], width)
        self.bias = uniform_parameter([max_depth, len(scaling.correction)], width)
        self.register_buffer("size", torch.tensor(scaling.correction))

    def forward(self, z: Tensor, depth: Tensor) -> Tensor:
        return depth_conv(z, self.weight * self.size.unsqueeze(1), self.bias * self.size, depth)


class UpsamplingDecoder(nn.Module):
    """A 1x1 convolution for each depth, and then a transposed convolution from the latent's level to the field."""

    size: Tensor

    def __init__(
        self, scaling: Scaling, width: int, max_depth: int, periodic: Sequence[bool], level: int, disjoint: bool = False
    ) -> None:
        super().__init__()
        outputs = len(scaling.correction)
        # A disjoint latent cell gives only so many values.
        hidden = min(width, outputs * level ** len(periodic)) if disjoint else width
        self.weight = uniform_parameter([max_depth, hidden, width], width)
        self.bias = uniform_parameter([max_depth, hidden], width)
        self.upsample = Upsample(hidden, periodic, outputs, level, disjoint)
        self.register_buffer("size", torch.tensor(scaling.correction))

    def forward(self, z: Tensor, depth: Tensor) -> Tensor:
        return self.upsample(depth_conv(z, self.weight, self.bias, depth), self.size)


class RecurrentRefiner(nn.Module):
    """A latent that starts at zero and takes as many steps as its patch is given.

    One cell of the latent covers `level` cells a side of the field. A base's `features` channels must be at that level.
    With `zero_at_rest`, a resting patch shows zeros to its neighbours.
    """

    def __init__(
        self,
        scaling: Scaling,
        width: int,
        blocks: int,
        max_depth: int,
        periodic: Sequence[bool],
        encoder_kernel: int = 3,
        level: int = 1,
        features: int = 0,
        reads_increment: bool = False,
        zero_at_rest: bool = False,
        disjoint: bool = False,
    ) -> None:
        super().__init__()
        check_level(level)
        self.max_depth = max_depth
        self.level = level
        self.encode = Encoder(scaling, width, encoder_kernel, periodic, level, features, reads_increment)
        self.step = (RinglessStep if zero_at_rest else RecurrentStep)(width, blocks, max_depth, periodic)
        self.decode = (
            Decoder(scaling, width, max_depth)
            if level == 1
            else UpsamplingDecoder(scaling, width, max_depth, periodic, level, disjoint)
        )


class Denoiser(nn.Module):
    """One step of u <- u + R(u + noise, a, j). Noise enters the network, never the state."""

    def __init__(
        self, scaling: Scaling, width: int, blocks: int, max_depth: int, periodic: Sequence[bool], sigma: float
    ) -> None:
        super().__init__()
        self.max_depth = max_depth
        self.sigmas = [sigma * math.cos(math.pi / 2 * step / max_depth) for step in range(max_depth)]
        self.lift = Encoder(scaling, width, 3, periodic)
        self.blocks = nn.ModuleList(StepBlock(width, max_depth, periodic) for _ in range(blocks))
        self.head = Conv(width, len(scaling.correction), 1, periodic)
        self.restore = Rescale(scaling.correction)

    def forward(
        self, u: Tensor, noise: Tensor, a: Tensor, step: Tensor, r0: Tensor | None = None, params: Tensor | None = None
    ) -> Tensor:
        x = self.lift(u + noise, a, r0, params)
        for block in self.blocks:
            x = x + block(x, step)
        return u + self.restore(self.head(x))


class ResidualGuided(nn.Module):
    """Descends the equation's residual. It has no weights and no graph; see `atca.nn.descent`."""

    def __init__(self, max_depth: int) -> None:
        super().__init__()
        self.max_depth = max_depth


class Network(nn.Module):
    """A stage of one step: any local network that gives the whole refined field.

    Its `body` takes those that it `reads` of `a`, `params`, `features`, `u0` and `mask`. Without a mask it is exact: a
    patch gets what the network would give on the whole field. `cost` is the price of the step, in any one unit.
    """

    max_depth = 1

    def __init__(self, body: Callable[..., Tensor], reads: Sequence[str], cost: float = 1.0) -> None:
        super().__init__()
        self.body = body
        self.reads = list(reads)
        self.cost = cost

    def arguments(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self.reads if name in inputs}

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.body(**self.arguments(inputs))


Refiner = RecurrentRefiner | Denoiser | ResidualGuided | Network
