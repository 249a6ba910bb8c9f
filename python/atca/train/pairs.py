"""What the stages train on."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from atca import ranks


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

    def to(self, device: torch.device) -> "Pairs":
        return Pairs(*(part.to(device) for part in self._parts()))

    def _parts(self) -> list[Tensor]:
        return [part for part in vars(self).values() if part is not None]


class Split(Protocol):
    """No trajectory is in both `training` and `held_out`."""

    @property
    def training(self) -> Pairs: ...

    @property
    def held_out(self) -> Pairs: ...

    @property
    def closed(self) -> Pairs | None:
        """More pairs, for the stages after the base."""
