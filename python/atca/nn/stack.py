"""An operator as a lift, a row of blocks and a projection."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Parts:
    lift: nn.Module
    """Takes `a` and `params`."""
    blocks: Sequence[nn.Module]
    projection: nn.Module
    """Takes the last block's output and `a`."""
    width: int


class Stack(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.lift = parts.lift
        self.blocks = nn.Sequential(*parts.blocks)
        self.projection = parts.projection

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        return self.projection(self.blocks(self.lift(a, params)), a)
