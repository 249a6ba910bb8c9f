"""Patches: spending a budget on them, cutting them out with a halo, and blending them back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor


def allocate(difficulty: Tensor, steps: Tensor | int, max_depth: int, gamma: float) -> Tensor:
    """Depths for `[sample, *patches]` difficulties that sum to `steps` in each sample, by highest averages."""
    divisors = ((torch.arange(max_depth, dtype=torch.float64) + 0.5) ** (1 / gamma)).to(difficulty)
    return _highest(difficulty.unsqueeze(1) / divisors.reshape(-1, *[1] * (difficulty.dim() - 1)), steps)


def allocate_by_gain(forecast: Tensor, steps: Tensor | int) -> Tensor:
    """Depths that remove the most squared error, by a `[sample, depth, *patches]` forecast of steps of equal cost."""
    return _highest(priorities(forecast, [1.0] * (forecast.shape[1] - 1)), steps)


def priorities(forecast: Tensor, costs: Sequence[float]) -> Tensor:
    """The `[sample, step, *patches]` slopes of each patch's concave hull of removed squared error against cost."""
    gains: list[Tensor] = []
    for depth, now in enumerate(forecast.unbind(1)[:-1]):
        later = zip(accumulate(costs[depth:]), forecast.unbind(1)[depth + 1 :], strict=True)
        best = torch.stack([(now - then) * (now + then) / cost for cost, then in later]).amax(0).clamp(min=0)
        gains.append(torch.minimum(best, gains[-1]) if gains else best)
    return torch.stack(gains, 1)


def _highest(priority: Tensor, steps: Tensor | int) -> Tensor:
    # Steps are listed by level and then by patch, so a stable sort settles ties as the engine does.
    place = priority.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    won = place < torch.as_tensor(steps, device=place.device).reshape(-1, 1)
    return won.reshape(priority.shape).sum(1)


@dataclass(frozen=True)
class PatchGrid:
    """A field cut into patches. The last patch of an axis is short where the size does not divide it."""

    grid: Sequence[int]
    patch: Sequence[int]
    periodic: Sequence[bool]

    @property
    def counts(self) -> list[int]:
        return [math.ceil(cells / size) for cells, size in zip(self.grid, self.patch, strict=True)]

    def spread(self, values: Tensor) -> Tensor:
        """Expands `[sample, *patches]` to `[sample, 1, *space]`."""
        for axis, (cells, size) in enumerate(zip(self.grid, self.patch, strict=True), start=1):
            values = values.repeat_interleave(size, axis).narrow(axis, 0, cells)
        return values.unsqueeze(1)

    def norms(self, field: Tensor) -> Tensor:
        """The L2 norm of a field on each patch, as `[sample, *patches]`."""
        return self.sums(field.square().sum(1, keepdim=True))[:, 0].sqrt()

    def sums(self, field: Tensor) -> Tensor:
        """The sum of each channel on each patch, as `[sample, channel, *patches]`."""
        for axis, (cells, size) in enumerate(zip(self.grid, self.patch, strict=True), start=2):
            field = F.pad(field.movedim(axis, -1), [0, -cells % size])
            field = field.unflatten(-1, (-1, size)).sum(-1).movedim(-1, axis)
        return field

    def gather(self, field: Tensor, halo: int) -> Tensor:
        """Every patch's window, as `[sample, *patches, channel, *window]`. Past a wall it holds zeros."""
        cell, inside, _ = self._windows(halo, field)
        windows = field.flatten(2)[:, :, cell] * inside
        return windows.movedim(1, 1 + len(self.grid))

    def blend(self, windows: Tensor, halo: int) -> Tensor:
        """The inverse of `gather`: a weighted sum of the windows over each cell."""
        cell, _, weight = self._windows(halo, windows)
        weighted = (windows.movedim(1 + len(self.grid), 1) * weight).flatten(2)
        field = weighted.new_zeros(*weighted.shape[:2], math.prod(self.grid))
        return field.index_add(2, cell.flatten(), weighted).unflatten(2, list(self.grid))

    def blend_weights(self, halo: int) -> Tensor:
        """`[*patches, *window]`."""
        return self._windows(halo, torch.zeros(0, dtype=torch.float64))[2]

    def _windows(self, halo: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives each window cell's field cell, whether that exists, and its weight, as `[*patches, *window]`."""
        dimensions = len(self.grid)
        cell = torch.tensor(0)
        inside = torch.tensor(True)
        weight = torch.tensor(1.0, dtype=torch.float64)
        for axis, (cells, size, wraps) in enumerate(zip(self.grid, self.patch, self.periodic, strict=True)):
            starts = torch.arange(0, cells, size).unsqueeze(1)
            ends = (starts + size).clamp(max=cells)
            position = starts + torch.arange(-halo, size + halo)
            # A ramp reaches at most half way into either patch, so two ramps never meet.
            reach = ((ends - starts) // 2).clamp(max=halo)
            before = torch.minimum(reach, reach.roll(1)) * (wraps | (starts > 0))
            after = torch.minimum(reach, reach.roll(-1)) * (wraps | (ends < cells))
            share = _ramp(position - starts, before) * (1 - _ramp(position - ends, after))

            shape = [1] * (2 * dimensions)
            shape[axis], shape[dimensions + axis] = position.shape
            cell = cell * cells + (position % cells).reshape(shape)
            inside = inside & (wraps | ((position >= 0) & (position < cells))).reshape(shape)
            weight = weight * share.reshape(shape)
        return cell.to(like.device), inside.to(like.device), weight.to(like)


def _ramp(offset: Tensor, half_width: Tensor) -> Tensor:
    """Rises smoothly from 0 to 1 across the border that lies just before offset 0."""
    t = (0.5 + (offset.double() + 0.5) / (2 * half_width)).clamp(0, 1)
    return t * t * (3 - 2 * t)
