"""What the networks train on."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from atca.distributed import ranks


@dataclass(frozen=True)
class Pairs:
    """Inputs and their true results, each as `[sample, channel, *space]`, with `[sample, parameter]`."""

    before: Tensor
    after: Tensor
    params: Tensor
    initial: Tensor | None = None
    """The predictions of a base that is not trained here."""

    def __len__(self) -> int:
        return len(self.before)

    def __getitem__(self, rows: Tensor | slice) -> "Pairs":
        return Pairs(*(part[rows] for part in self._parts()))

    def __add__(self, other: "Pairs") -> "Pairs":
        return Pairs(*map(torch.cat, zip(self._parts(), other._parts(), strict=True)))

    def draw(self, count: int) -> "Pairs":
        """This rank's share of a random batch."""
        return self[ranks.share(torch.randint(len(self), (count,)))]

    def at_random_points(self, count: int) -> "Pairs":
        """Keeps `count` random points of each cloud."""
        points = torch.randperm(self.before.shape[2])[:count]
        return Pairs(self.before[..., points], self.after[..., points], self.params)

    def to(self, device: torch.device) -> "Pairs":
        return Pairs(*(part.to(device) for part in self._parts()))

    def _parts(self) -> list[Tensor]:
        return [part for part in vars(self).values() if part is not None]


def ranges(fields: Tensor) -> list[list[float]]:
    """The least and the greatest value of each channel of `[sample, channel, *space]`, to four digits."""
    others = [0, *range(2, fields.dim())]
    extremes = torch.stack([fields.amin(others), fields.amax(others)], 1)
    return [[float(f"{value:.4g}") for value in pair] for pair in extremes.tolist()]


class Split(Protocol):
    """No trajectory is in both `training` and `held_out`."""

    @property
    def training(self) -> Pairs: ...

    @property
    def held_out(self) -> Pairs: ...

    @property
    def closed(self) -> Pairs | None:
        """More pairs, for the networks after the base."""
