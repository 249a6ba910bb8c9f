"""Keeps a local network from amplifying a faint disturbance of a uniform field.

A loss on a few frames cannot see a growth of a third in each frame, since the disturbance is still faint at their end.
Yet a rollout of fifty frames then fills a fluid at rest with waves. So a disturbance is carried from each training step
to the next, as in the power method, and soon consists of the waves that grow fastest. Their growth is penalised.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from atca.nn.ops import per_channel
from atca.nn.pipeline import Problem
from atca.train.crop_bank import Crops
from atca.train.optimiser import Loss

Predict = Callable[[Tensor, Tensor], Tensor]
"""Gives the next frame of whole inputs, which come with their parameters."""

# The side of a disturbed field at the network's level, by the number of axes. Longer waves may still grow, but slowly.
_SIDES = {1: 256, 2: 32, 3: 8}
# A disturbance is followed over so many frames in each step.
_FRAMES = 16
# It has this share of each channel's size, which is small enough to evolve linearly.
_FAINT = 1e-3
# Each step mixes in so much new noise. It starts afresh so often, which includes every checkpoint.
_NOISE = 0.03
_RESTART_EVERY = 250
# Growth is the logarithm of the factor for one frame. A network with less than this needs no more training.
_HARMLESS_GROWTH = 0.02
_TRIAL_STEPS = 12
# The penalty is so much for each unit of growth, and ends at a slight decay.
_WEIGHT = 30
_ENOUGH_DECAY = 0.005
# A crop is still if its squared change is under this share of the mean, and does not grow.
_STILL = 0.01


@dataclass(frozen=True)
class States:
    """What a uniform field may hold."""

    cells: Tensor
    """`[state, channel]`, with the channels of one frame and then the static ones."""
    params: Tensor
    chances: Tensor

    @classmethod
    def of_still_crops(cls, bank: Crops, changes: Tensor) -> "States":
        """Their middle cells. `changes` are squares, as `[crop, pair]`.

        Only there does the data show that a disturbance should not grow. At a flame, for example, it should.
        """
        typical = (bank.areas * changes.mean(1)).sum() / bank.areas.sum()
        is_still = (changes.mean(1) <= _STILL * typical) & (changes[:, -1] <= changes[:, 0])
        cells = bank.frames[:, 0]
        while cells.dim() > 2:
            cells = cells[..., cells.shape[-1] // 2]
        return cls(cells[is_still], bank.params[is_still], bank.areas[is_still])

    def at_rest(self, vector: Sequence[int]) -> "States":
        cells = self.cells.clone()
        cells[:, list(vector)] = 0
        return replace(self, cells=cells)


class Disturbance:
    """It lies on a small field, which in each step is filled with one of the `states`."""

    def __init__(self, predict: Predict, level: int, problem: Problem, states: States, sizes: Tensor) -> None:
        self._predict = predict
        self._problem = problem
        self._states = states
        sides = [level * _SIDES[len(problem.grid)]] * len(problem.grid)
        self._values = sizes.new_zeros(1, problem.history, problem.frame_channels, *sides)
        self._units = _FAINT * per_channel(sizes, self._values[:, 0])

    @torch.no_grad()
    def grows(self) -> bool:
        if not len(self._states.cells):
            return False
        found = torch.stack([self.growth() for _ in range(_TRIAL_STEPS)])
        return bool(found[_TRIAL_STEPS // 2 :].mean() > _HARMLESS_GROWTH)

    def restart(self) -> None:
        self._values.zero_()

    def growth(self) -> Tensor:
        """Takes the disturbance through a few more frames."""
        row = torch.multinomial(self._states.chances, 1)
        # A GPU's default precision for convolutions would drown so faint a disturbance.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self._growth(self._states.cells[row], self._states.params[row])

    def _growth(self, cell: Tensor, params: Tensor) -> Tensor:
        uniform = per_channel(cell, self._values[:, 0]).expand(-1, -1, *self._values.shape[3:])
        frame, static = uniform.split([self._problem.frame_channels, self._problem.static], 1)

        def next_frame(values: Tensor) -> Tensor:
            frames = frame.unsqueeze(1) + self._units * values
            return self._predict(torch.cat([frames.flatten(1, 2), static], 1), params)

        undisturbed = next_frame(torch.zeros_like(self._values))
        values = self._values + _NOISE * torch.randn_like(self._values)
        # A mean may be conserved, and a channel of the size 0 never changes, so neither is disturbed.
        is_moving = self._units > 0
        values = (values - values.mean(list(range(3, values.dim())), keepdim=True)) * is_moving
        values = values / _size(values)
        for _ in range(_FRAMES):
            newest = (next_frame(values) - undisturbed) / self._units.where(is_moving, 1)
            values = torch.cat([values[:, 1:], newest.unsqueeze(1)], 1)
        self._values.copy_((values / _size(values)).detach())
        return _size(values).log() / _FRAMES


def penalty(disturbances: Sequence[Disturbance]) -> Loss:
    """The disturbances take turns."""

    def loss(step: Tensor) -> Tensor:
        if step % _RESTART_EVERY == 0:
            for disturbance in disturbances:
                disturbance.restart()
        return _WEIGHT * (disturbances[int(step) % len(disturbances)].growth() + _ENOUGH_DECAY).relu()

    return loss


def _size(values: Tensor) -> Tensor:
    """It is never zero, though a network may damp a disturbance to nothing."""
    return (values.square().mean() + 1e-12).sqrt()
