"""The modern U-Net of Gupta and Brandstetter (PDEArena), and the base operator built on it."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import Conv, ParameterCode, Rescale, Scaling, Upsample

_FREQUENCIES = (0.5, 1.0, 2.0, 4.0)


class ParameterEmbedding(nn.Module):
    """Sinusoids of `[sample, parameter, 1, ...]` scalars, then a two-layer perceptron."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, parameters: int, width: int, dimensions: int) -> None:
        super().__init__()
        waves = torch.kron(torch.eye(parameters), torch.tensor(_FREQUENCIES * 2).unsqueeze(1))
        self.register_buffer("frequencies", waves.reshape(*waves.shape, *[1] * dimensions))
        self.register_buffer("phases", torch.tensor([0, math.pi / 2] * parameters).repeat_interleave(len(_FREQUENCIES)))
        self.hidden = Conv(len(waves), width, 1, [False] * dimensions)
        self.output = Conv(width, width, 1, [False] * dimensions)

    def forward(self, scalars: Tensor) -> Tensor:
        angles = (F.conv1d, F.conv2d, F.conv3d)[scalars.dim() - 3](scalars, self.frequencies, self.phases)
        return F.gelu(self.output(F.gelu(self.hidden(angles.sin()))))


def _norm(groups: int, channels: int, plain: bool) -> nn.Module:
    return nn.Identity() if plain else nn.GroupNorm(groups, channels)


class Block(nn.Module):
    """Twice GroupNorm, GELU and a convolution, with the embedding between them, plus a shortcut."""

    def __init__(self, inputs: int, outputs: int, embedding: int, periodic: Sequence[bool], plain: bool) -> None:
        super().__init__()
        self.norm1 = _norm(1, inputs, plain)
        self.conv1 = Conv(inputs, outputs, 3, periodic)
        self.norm2 = _norm(1, outputs, plain)
        self.conv2 = Conv(outputs, outputs, 3, periodic)
        self.project = Conv(embedding, outputs, 1, periodic) if embedding else None
        self.shortcut = Conv(inputs, outputs, 1, periodic) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor | None) -> Tensor:
        # What is added to a convolution is computed before it, so that the sum fuses into its epilogue.
        offset = None if self.project is None else self.project(embedding)
        hidden = self.conv1(F.gelu(self.norm1(x)))
        if offset is not None:
            hidden = hidden + offset
        return self.shortcut(x) + self.conv2(F.gelu(self.norm2(hidden)))


class UNet(nn.Module):
    """`blocks` blocks a level on the way down, two in the middle, and one more a level on the way up.

    A `halved` network has its first level on a grid of half the field's resolution. A `plain` one has no
    GroupNorm, whose statistics carry the error of a shock to every cell.
    """

    def __init__(
        self,
        channels: int,
        widths: Sequence[int],
        blocks: int,
        periodic: Sequence[bool],
        parameters: int = 0,
        halved: bool = False,
        plain: bool = False,
        outputs: int | None = None,
    ) -> None:
        super().__init__()
        last = outputs or channels
        embedding = 2 * widths[0] if parameters else 0
        self.embed = ParameterEmbedding(parameters, embedding, len(periodic)) if parameters else None
        self.lift = Conv(channels, widths[0], 5 if halved else 3, periodic, stride=1 + halved)

        self.down = nn.ModuleList()
        skips = [widths[0]]
        for level, width in enumerate(widths):
            if level > 0:
                self.down.append(Conv(skips[-1], skips[-1], 3, periodic, stride=2))
                skips.append(skips[-1])
            for _ in range(blocks):
                self.down.append(Block(skips[-1], width, embedding, periodic, plain))
                skips.append(width)

        self.middle = nn.ModuleList(Block(widths[-1], widths[-1], embedding, periodic, plain) for _ in range(2))

        self.up = nn.ModuleList()
        for level, width in reversed(list(enumerate(widths))):
            above = widths[max(level - 1, 0)]
            block_widths = [width] * blocks + [above]
            self.up.extend(Block(width + skips.pop(), out, embedding, periodic, plain) for out in block_widths)
            if level > 0:
                self.up.append(Upsample(above, periodic))

        self.norm = _norm(math.gcd(8, widths[0]), widths[0], plain)
        self.head = Upsample(widths[0], periodic, last) if halved else Conv(widths[0], last, 3, periodic)

    def forward(self, x: Tensor, scalars: Tensor | None = None) -> Tensor:
        embedding = None if self.embed is None else self.embed(scalars)
        x = self.lift(x)
        skips = [x]
        for layer in self.down:
            x = layer(x, embedding) if isinstance(layer, Block) else layer(x)
            skips.append(x)
        for layer in self.middle:
            x = layer(x, embedding)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1), embedding) if isinstance(layer, Block) else layer(x)
        return self.head(F.gelu(self.norm(x)))


class UNetBase(nn.Module):
    """One time step. The network predicts the increment, so the field itself never leaves f32."""

    def __init__(
        self,
        scaling: Scaling,
        widths: Sequence[int],
        blocks: int,
        periodic: Sequence[bool],
        halved: bool = False,
        plain: bool = False,
    ) -> None:
        super().__init__()
        self.scaling = scaling
        self.normalise = Rescale([1 / size for size in scaling.field], scaling.centre)
        self.code = ParameterCode(scaling.parameters) if scaling.parameters else None
        inputs = len(scaling.field)
        outputs = len(scaling.increment)
        self.unet = UNet(inputs, widths, blocks, periodic, len(scaling.parameters), halved, plain, outputs)
        self.restore = Rescale(scaling.increment)

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        scalars = None if self.code is None else self.code(params)
        return self.scaling.advanced(a, self.restore(self.unet(self.normalise(a), scalars)))
