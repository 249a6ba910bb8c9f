"""The residual-guided refiner's step, by automatic differentiation (docs/equations.md)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_TRIALS = 32


def with_ring(active: Tensor, periodic: bool, reach: int) -> Tensor:
    """A `[sample, 1, *space]` mask, widened by `reach` cells along each axis."""
    dimensions = active.dim() - 2
    padded = F.pad(active, [reach, reach] * dimensions, mode="circular" if periodic else "constant")
    if dimensions == 1:
        return F.max_pool1d(padded, 2 * reach + 1, 1)
    down = F.max_pool2d(padded[..., reach:-reach], (2 * reach + 1, 1), 1)
    across = F.max_pool2d(padded[..., reach:-reach, :], (1, 2 * reach + 1), 1)
    return torch.maximum(down, across)


def descend(residual: Callable[[Tensor], Tensor], u: Tensor, active: Tensor, affected: Tensor) -> Tensor:
    """Moves the `active` cells against the gradient. `affected` masks the cells whose residual that can change."""

    def summed(field: Tensor) -> Tensor:
        return field.square().sum(list(range(1, field.dim())), keepdim=True)

    gradient = torch.func.grad(lambda field: residual(field).square().sum() / 2)(u) * active
    start = summed(residual(u) * affected)
    slope = summed(gradient)
    moved = u
    searching = slope > 0
    for trial in range(1, _MAX_TRIALS + 1):
        length = start / slope / 2**trial
        candidate = u - length * gradient
        accepted = searching & (summed(residual(candidate) * affected) <= start - length * slope)
        moved = torch.where(accepted, candidate, moved)
        searching = searching & ~accepted
        if not searching.any():
            break
    return moved
