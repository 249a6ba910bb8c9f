"""Draws the batches of one network from a crop bank.

A batch follows from the step's number by tensor operations on the bank's device, with no value read by the host. So a
GPU can replay a whole step as one CUDA graph, and every rank draws the same batch.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from atca.distributed import ranks
from atca.train.crop_bank import Crops
from atca.train.recipe import Schedule


class Symmetries:
    """Those of the square or the cube. The channels `vector` turn with the axes; without any, nothing moves."""

    def __init__(self, like: Crops, vector: Sequence[int]) -> None:
        channel_count, *sides = like.frames.shape[2:]
        axes = range(len(vector))
        numbers = torch.arange(like.inside[0].numel()).reshape(sides)
        cells = []
        channels = []
        signs = []
        for order, directions in itertools.product(
            itertools.permutations(axes), itertools.product([1.0, -1.0], repeat=len(axes))
        ):
            mirrored = [axis for axis in axes if directions[axis] < 0]
            cells.append((numbers.permute(order).flip(mirrored) if vector else numbers).flatten())
            channels.append(torch.arange(channel_count))
            signs.append(torch.ones(channel_count))
            for axis in axes:
                channels[-1][vector[axis]] = vector[order[axis]]
                signs[-1][vector[axis]] = directions[axis]
        # For each symmetry, the cell and the channel that each value comes from, and each channel's sign.
        self._cells = torch.stack(cells).to(like.frames.device)
        self._channels = torch.stack(channels).to(like.frames.device)
        self._signs = torch.stack(signs).to(like.frames.device)

    def __len__(self) -> int:
        return len(self._cells)

    def applied(self, crops: Crops, chosen: Tensor) -> Crops:
        """Applies to each crop the symmetry of its `chosen` number."""
        if len(self) == 1:
            return crops
        cells = self._cells[chosen].unsqueeze(1)
        sources = self._channels[chosen].unsqueeze(2) * cells.shape[2] + cells
        values = crops.frames.flatten(2)
        moved = values.gather(2, sources.flatten(1).unsqueeze(1).expand_as(values)).unflatten(2, sources.shape[1:])
        frames = moved * self._signs[chosen][:, None, :, None]
        inside = crops.inside.flatten(2).gather(2, cells)
        return Crops(frames.reshape_as(crops.frames), inside.reshape_as(crops.inside), crops.areas, crops.params)


class Batches:
    """The first `rollouts` crops of a batch walk through their clips, one pair in each step. The others are new."""

    def __init__(self, bank: Crops, chances: Tensor, schedule: Schedule, history: int, rollouts: int = 0) -> None:
        self._bank = bank
        self._history = history
        self.pairs = bank.frames.shape[1] - history
        device = bank.frames.device
        totals = chances.double().cumsum(0)
        self._totals = totals / totals[-1]
        # Each crop has three random numbers, which choose its row of the bank, its pair and its symmetry.
        self._draws = torch.rand(schedule.steps, schedule.batch, 3).to(device)
        rolled = ranks.share(torch.arange(rollouts))
        fresh = ranks.share(torch.arange(rollouts, schedule.batch))
        self._places = torch.cat([rolled, fresh]).to(device)
        self.is_rolled = self._places < rollouts

    def ages(self, step: Tensor) -> Tensor:
        """The pairs that each crop of this rank's share has already been through."""
        return step % self.pairs * self.is_rolled

    def at(self, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives each crop of this rank's share its row, the first frame of its pair, and a number from 0 up to 1."""
        ages = self.ages(step)
        place, time, turn = self._draws[step - ages, self._places].double().unbind(1)
        rows = torch.searchsorted(self._totals, place.contiguous(), right=True)
        return rows, torch.where(self.is_rolled, ages, (time * self.pairs).long()), turn

    def crops(self, rows: Tensor, times: Tensor) -> Crops:
        return self._bank.pairs(rows, times, self._history)
