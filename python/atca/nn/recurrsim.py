"""RecurrSim (Majid, Sittoni and Tudisco, 2026): one block, repeated as often as the user can afford.

The three parts are exported as graphs, and their argument names are those graphs' inputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from atca.nn.layers import Conv
from atca.nn.ops import per_channel
from atca.nn.stack import Parts


@dataclass(frozen=True)
class Recurrence:
    depth: int
    """The mean of the Poisson rate in training, and the engine's default."""
    max_depth: int
    """Deeper draws are cut to this."""
    merge: str = "weighted"
    """`weighted` is alpha * c + beta * z, with learned weights for each channel. `concatenated` is a linear layer."""
    spread: float = 0.5
    """The standard deviation of the rate's logarithm."""
    tracked: int = 4
    """The last steps, through which the gradient flows."""
    per_sample: bool = False
    """Each sample of a training batch draws its own depth."""
    noisy_start: bool = False
    """Training draws the first latent from a standard normal distribution. A prediction still starts from zero."""

    def __post_init__(self) -> None:
        if self.merge not in ("weighted", "concatenated"):
            raise ValueError(f"the merge is {self.merge!r}; choose `weighted` or `concatenated`")
        if not 1 <= self.depth <= self.max_depth or self.tracked < 1:
            raise ValueError("a recurrence needs a `depth` from 1 to `max_depth`, and at least one `tracked` step")

    def draw(self) -> int:
        rate = (math.log(self.depth) - self.spread**2 / 2 + self.spread * torch.randn(())).exp()
        return min(int(torch.poisson(rate)) + 1, self.max_depth)


class _Encode(nn.Module):
    """A weighted merge's alpha is applied here, once for all steps."""

    def __init__(self, encoder: nn.Module, width: int, weighted: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.alpha = nn.Parameter(torch.ones(width)) if weighted else None

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        c = self.encoder(a, params)
        return c if self.alpha is None else c * per_channel(self.alpha, c)


class _Step(nn.Module):
    def __init__(self, block: nn.Module, width: int, dimensions: int, weighted: bool) -> None:
        super().__init__()
        self.block = block
        self.beta = nn.Parameter(torch.full([width], 0.5)) if weighted else None
        self.merge = None if weighted else Conv(2 * width, width, 1, [False] * dimensions)

    def forward(self, z: Tensor, c: Tensor) -> Tensor:
        if self.merge is not None:
            return self.block(self.merge(torch.cat([c, z], 1)))
        assert self.beta is not None
        return self.block(z * per_channel(self.beta, z) + c)


class _Decode(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, z: Tensor, a: Tensor) -> Tensor:
        return self.decoder(z, a)


class RecurrSim(nn.Module):
    """Wraps `encoder(a, params)`, a `block` that keeps its input's shape of `width` channels, and `decoder(z, a)`."""

    def __init__(
        self,
        encoder: nn.Module,
        block: nn.Module,
        decoder: nn.Module,
        width: int,
        dimensions: int,
        recurrence: Recurrence,
    ) -> None:
        super().__init__()
        self.recurrence = recurrence
        weighted = recurrence.merge == "weighted"
        self.encode = _Encode(encoder, width, weighted)
        self.decode = _Decode(decoder)
        self.step = _Step(block, width, dimensions, weighted)

    def forward(self, a: Tensor, params: Tensor | None = None, depth: int | None = None) -> Tensor:
        """Training draws the depth. Outside it the first latent is zero, so a prediction needs no seed."""
        c = self.encode(a, params)
        z = torch.randn_like(c) if self.training and self.recurrence.noisy_start else torch.zeros_like(c)
        if self.training and self.recurrence.per_sample and not depth:
            return self.decode(self._at_depths(z, c, [self.recurrence.draw() for _ in range(len(c))]), a)
        depth = depth or (self.recurrence.draw() if self.training else self.recurrence.depth)
        with torch.no_grad():
            for _ in range(depth - self.recurrence.tracked):
                z = self.step(z, c)
        for _ in range(min(depth, self.recurrence.tracked)):
            z = self.step(z, c)
        return self.decode(z, a)

    def _at_depths(self, z: Tensor, c: Tensor, depths: Sequence[int]) -> Tensor:
        """The samples start at different steps and end together, so that they share their tracked steps."""
        for remaining in range(max(depths), 0, -1):
            rows = torch.tensor([row for row, depth in enumerate(depths) if depth >= remaining], device=z.device)
            with torch.set_grad_enabled(torch.is_grad_enabled() and remaining <= self.recurrence.tracked):
                z = z.index_copy(0, rows, self.step(z[rows], c[rows]).to(z))
        return z


class _Front(nn.Module):
    def __init__(self, lift: nn.Module, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.lift = lift
        self.blocks = nn.Sequential(*blocks)

    def forward(self, a: Tensor, params: Tensor | None) -> Tensor:
        return self.blocks(self.lift(a, params))


class _Back(nn.Module):
    def __init__(self, blocks: Sequence[nn.Module], projection: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        self.projection = projection

    def forward(self, z: Tensor, a: Tensor) -> Tensor:
        return self.projection(self.blocks(z), a)


def repeating_the_middle(parts: Parts, dimensions: int, recurrence: Recurrence) -> RecurrSim:
    middle = len(parts.blocks) // 2
    front = _Front(parts.lift, parts.blocks[:middle])
    back = _Back(parts.blocks[middle + 1 :], parts.projection)
    return RecurrSim(front, parts.blocks[middle], back, parts.width, dimensions, recurrence)
