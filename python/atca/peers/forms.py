"""A preset's refinement as one would write it for speed in PyTorch. Each form maps u0 and a to u - u0.

The adaptive forms are told the depths beforehand, and their index tables are built outside the timing. That spares
them the scheduling and the read-back that a real PyTorch program would pay for. The estimator still runs.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.measuring.runtimes import channels_last
from atca.nn import RecurrentRefiner
from atca.nn.layers import Conv, Upsample
from atca.nn.patches import PatchGrid
from atca.nn.pipeline import Refinement
from atca.nn.refiners import StepBlock


def wrap_by_joining(x: Tensor, cells: int, periodic: Sequence[bool]) -> Tensor:
    """Circular padding that, unlike `F.pad`, keeps a tensor channels-last."""
    for axis, wraps in enumerate(periodic, start=2):
        if wraps and cells:
            x = torch.cat([x.narrow(axis, -cells, cells), x, x.narrow(axis, 0, cells)], axis)
    return x


def for_speed(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, Conv | Upsample):
            layer.wrap = wrap_by_joining
    return module.eval().requires_grad_(False)._apply(channels_last)


class _Form(nn.Module):
    def __init__(self, refinement: Refinement) -> None:
        super().__init__()
        (refiner,) = refinement.stages
        assert isinstance(refiner, RecurrentRefiner)
        self.refiner: RecurrentRefiner = refiner
        self.blocks = [block for block in self.refiner.modules() if isinstance(block, StepBlock)]

    def decoder(self, depth: Tensor | int) -> tuple[Tensor, Tensor]:
        decode = self.refiner.decode
        return decode.weight[depth - 1] * decode.size.unsqueeze(1), decode.bias[depth - 1] * decode.size


class Uniform(_Form):
    """Uniform refinement with no masks, one decoder, and each step's embedding folded into a bias."""

    def __init__(self, refinement: Refinement, depth: int) -> None:
        super().__init__(refinement)
        self.depth = depth

    def forward(self, u0: Tensor, a: Tensor) -> Tensor:
        c = self.refiner.encode(u0, a).contiguous(memory_format=torch.channels_last)
        z: Tensor | None = None
        for step in range(self.depth):
            for block in self.blocks:
                first = block.conv1
                state = F.gelu(c if z is None else z + c)
                padding = [int(not wraps) for wraps in first.periodic]
                bias = first.bias + block.embedding[step]
                hidden = F.conv2d(first.wrap(state, 1, first.periodic), first.weight, bias, padding=padding)
                change = block.conv2(F.gelu(hidden))
                z = change if z is None else z + change
        assert z is not None
        weight, bias = self.decoder(self.depth)
        return F.conv2d(z, weight[:, :, None, None], bias)


class _Packed(_Form):
    """The active patches of the batch, deepest first, so that those of each step are a prefix."""

    depths: Tensor

    def __init__(self, refinement: Refinement, depths: Tensor) -> None:
        super().__init__(refinement)
        self.estimator = refinement.estimator
        self.samples = len(depths)
        self.patches = PatchGrid(refinement.problem.grid, refinement.patching.patch, refinement.problem.periodic)
        self.order = depths.flatten().argsort(descending=True, stable=True)[: int((depths > 0).sum())]
        self.counts = [int((depths > step).sum()) for step in range(int(depths.max()))]
        self.register_buffer("depths", depths.flatten()[self.order])
        self.cells = self.samples * self.patches.grid[0] * self.patches.grid[1]

    def windows(self, halo: int) -> Tensor:
        """For each active window's cells, the cell of the batch. Past a wall it is one after the last."""
        numbers = torch.arange(1, self.cells + 1, dtype=torch.float64).reshape(self.samples, 1, *self.patches.grid)
        return (self.patches.gather(numbers, halo).flatten(0, 3)[self.order].long() - 1) % (self.cells + 1)

    def decode(self, z: Tensor) -> Tensor:
        """One value for each cell of each window, since a preset has one channel."""
        weight, bias = self.decoder(self.depths)
        return torch.baddbmm(bias.unsqueeze(1), z.permute(0, 2, 3, 1).flatten(1, 2), weight.mT).flatten()


def _rows(field: Tensor) -> Tensor:
    """`[cell, channel]`."""
    return field.permute(0, 2, 3, 1).flatten(0, 2)


def _take(rows: Tensor, cells: Tensor) -> Tensor:
    """A channels-last batch of windows."""
    return rows.index_select(0, cells.flatten()).unflatten(0, cells.shape).permute(0, 3, 1, 2)


class Isolated(_Packed):
    sources: Tensor
    weights: Tensor

    def __init__(self, refinement: Refinement, depths: Tensor, halo: int) -> None:
        super().__init__(refinement, depths)
        self.register_buffer("sources", self.windows(halo))
        weights = self.patches.blend_weights(halo).flatten(0, 1).float()
        self.register_buffer("weights", weights[self.order % len(weights)].flatten())

    def forward(self, u0: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        encode = self.refiner.encode
        features = _take(F.pad(_rows(encode.features(u0, a, None, None)), [0, 0, 0, 1]), self.sources)
        c = F.conv2d(features, encode.conv.weight, encode.conv.bias, padding=1)
        z = torch.zeros_like(c)
        for step, count in enumerate(self.counts):
            for block in self.blocks:
                bias = block.conv1.bias + block.embedding[step]
                hidden = F.conv2d(F.gelu(z[:count] + c[:count]), block.conv1.weight, bias, padding=1)
                z[:count] += F.conv2d(F.gelu(hidden), block.conv2.weight, block.conv2.bias, padding=1)
        field = z.new_zeros(self.cells + 1).index_add_(0, self.sources.flatten(), self.decode(z) * self.weights)
        return field[:-1].reshape(u0.shape), self.estimator(u0, a)


class Coupled(_Packed):
    """Each convolution gathers its patches with a ring of one cell, and computes no halo."""

    inner: Tensor
    ringed: Tensor
    packed_rows: Tensor

    def __init__(self, refinement: Refinement, depths: Tensor) -> None:
        super().__init__(refinement, depths)
        self.register_buffer("inner", self.windows(0))
        self.register_buffer("ringed", self.windows(1))
        rows = torch.full([self.cells + 1], self.inner.numel())
        rows[self.inner.flatten()] = torch.arange(self.inner.numel())
        # A resting neighbour reads the row of zeros that follows the active patches' rows.
        steps = [rows[self.ringed[:count]].clamp(max=self.inner[:count].numel()) for count in self.counts]
        self.register_buffer("packed_rows", torch.cat(steps))

    def forward(self, u0: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        encoding = _rows(self.refiner.encode(u0, a))
        state = F.pad(F.gelu(encoding), [0, 0, 0, 1])
        c = _take(encoding, self.inner)
        z = torch.zeros_like(c)
        for step, (count, rows) in enumerate(zip(self.counts, self.packed_rows.split(self.counts), strict=True)):
            for block in self.blocks:
                bias = block.conv1.bias + block.embedding[step]
                hidden = F.gelu(F.conv2d(_take(state, self.ringed[:count]), block.conv1.weight, bias))
                hidden = _take(F.pad(_rows(hidden), [0, 0, 0, 1]), rows)
                z[:count] += F.conv2d(hidden, block.conv2.weight, block.conv2.bias)
                state.index_copy_(0, self.inner[:count].flatten(), _rows(F.gelu(z[:count] + c[:count])))
        field = z.new_zeros(self.cells).index_copy_(0, self.inner.flatten(), self.decode(z))
        return field.reshape(u0.shape), self.estimator(u0, a)


class Whole(nn.Module):
    """The base and a uniform refinement as one model."""

    def __init__(self, base: nn.Module, uniform: Uniform) -> None:
        super().__init__()
        self.base = base
        self.uniform = uniform

    def forward(self, a: Tensor) -> Tensor:
        u0 = self.base(a)
        return u0 + self.uniform(u0, a)
