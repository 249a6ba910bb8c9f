"""FNO-DEQ (Marwah et al., 2023): weight-tied Fourier layers, solved to a fixed point."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from atca.nn.stack import Parts
from atca.train.losses import relative_error

_ITERATIONS = 8
_MEMORY = 4
# The gradient flows through this many plain iterations from the fixed point.
_TRACKED = 2


def anderson(function: Callable[[Tensor], Tensor], start: Tensor, iterations: int) -> Tensor:
    """Each iterate is the mix of the last few values whose residual is least, for each sample on its own."""
    z = start
    values = list[Tensor]()
    residuals = list[Tensor]()
    for _ in range(iterations):
        value = function(z)
        values = [*values, value.flatten(1)][-_MEMORY:]
        residuals = [*residuals, (value - z).flatten(1)][-_MEMORY:]
        stacked = torch.stack(residuals, 1)
        gram = (stacked @ stacked.mT).double()
        ridge = torch.diag_embed(1e-4 * gram.diagonal(dim1=1, dim2=2) + 1e-20)
        weights = torch.linalg.solve(gram + ridge, torch.ones_like(gram[:, 0]))
        z = ((weights / weights.sum(1, keepdim=True)).to(z).unsqueeze(1) @ torch.stack(values, 1)).reshape_as(z)
    return z


class Equilibrium(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.lift = parts.lift
        self.layers = nn.ModuleList(parts.blocks)
        self.projection = parts.projection

    def forward(self, a: Tensor, params: Tensor) -> Tensor:
        injected = self.lift(a, params)

        def block(z: Tensor) -> Tensor:
            for layer in self.layers:
                z = injected + layer(z)
            return z

        with torch.no_grad():
            z = anderson(block, torch.zeros_like(injected), _ITERATIONS)
        for _ in range(_TRACKED):
            z = block(z)
        return self.projection(z, a)

    def loss(self, a: Tensor, params: Tensor, truth: Tensor) -> Tensor:
        return relative_error(self(a, params) - truth, truth)
