"""One model of each kind that exports, with random weights. Each takes `[sample, channel, *space]`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.peers import published

CHANNELS = 4


@dataclass(frozen=True)
class Kind:
    build: Callable[[list[int]], nn.Module]
    small: list[int]
    large: list[int]


class _ChannelsLast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, field: Tensor) -> Tensor:
        return self.module(field.movedim(1, -1)).movedim(-1, 1)


class _NarrowUNet(nn.Module):
    """It has 12, 24 and 32 channels, and replicates its edges."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            layers = [nn.Conv2d(width, outputs, 3, padding=1, padding_mode="replicate") for width in (inputs, outputs)]
            return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU())

        self.down = nn.ModuleList([block(CHANNELS, 12), block(12, 24), block(24, 32)])
        self.up = nn.ModuleList([block(32 + 24, 24), block(24 + 12, 12)])
        self.head = nn.Conv2d(12, CHANNELS, 1)

    def forward(self, field: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.avg_pool2d(skips[-1], 2) if skips else field))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return field + self.head(x)


def _grouped(_: list[int]) -> nn.Module:
    hidden = [layer for _ in range(3) for layer in (nn.Conv2d(128, 128, 3, padding=1, groups=32), nn.GELU())]
    return nn.Sequential(nn.Conv2d(CHANNELS, 128, 1), *hidden, nn.Conv2d(128, CHANNELS, 1))


def _fno(_: list[int]) -> nn.Module:
    from neuralop.models import FNO

    return FNO((16, 16), in_channels=CHANNELS, out_channels=CHANNELS, hidden_channels=32)


def _of_the_well(name: str, **sizes: Any) -> Callable[[list[int]], nn.Module]:
    def build(grid: list[int]) -> nn.Module:
        from the_well.benchmark import models

        return getattr(models, name)(CHANNELS, CHANNELS, len(grid), tuple(grid), **sizes)

    return build


def _last(build: Callable[[list[int]], nn.Module]) -> Callable[[list[int]], nn.Module]:
    return lambda grid: _ChannelsLast(build(grid))


KINDS = {
    "narrow-unet": Kind(lambda _: _NarrowUNet(), [64, 64], [256, 256]),
    "unet": Kind(_of_the_well("UNetClassic", init_features=32), [32, 32], [128, 128]),
    "unet-3d": Kind(_of_the_well("UNetClassic", init_features=16), [16, 16, 16], [32, 32, 32]),
    "convnext": Kind(_of_the_well("UNetConvNext", init_features=32), [32, 32], [128, 128]),
    "dilated": Kind(_of_the_well("DilatedResNet"), [32, 32], [128, 128]),
    "grouped": Kind(_grouped, [32, 32], [128, 128]),
    "neuralop-fno": Kind(_fno, [32, 32], [256, 256]),
    "afno": Kind(_last(_of_the_well("AFNO", hidden_dim=128, n_blocks=4, patch_size=2)), [32, 32], [256, 256]),
    # These have their published widths: Poseidon-T, the smallest AViT of its paper, and Transolver for Navier-Stokes.
    "scot": Kind(lambda grid: published.Poseidon(grid[0], CHANNELS, lead_time=0.5), [128, 128], [256, 256]),
    "avit": Kind(_last(_of_the_well("AViT", hidden_dim=192, num_heads=3, processor_blocks=12)), [128, 128], [256, 256]),
    "transolver": Kind(_last(lambda grid: published.transolver(grid, CHANNELS)), [64, 64], [128, 128]),
}
