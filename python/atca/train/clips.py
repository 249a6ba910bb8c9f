"""Short runs of frames, read from a file one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atca.datafile import DataFile
from atca.pipeline import Parameter
from atca.train import examples

# The most pairs in a clip. The number divides the iterations between checkpoints, so that none cuts a rollout.
_PAIRS = (4, 2, 1)


@dataclass(frozen=True)
class Clip:
    """Consecutive frames of one trajectory."""

    frames: Tensor
    """`[time, channel, *space]`, with any static channels last in each frame."""
    params: Tensor


@dataclass(frozen=True)
class Clips:
    """Those that cover some trajectories of a file. None is read until it is asked for."""

    file: DataFile
    samples: range
    parameters: Sequence[Parameter]

    @property
    def pairs(self) -> int:
        return next(pairs for pairs in _PAIRS if pairs <= self.file.steps)

    def __len__(self) -> int:
        return len(self.samples) * len(self._starts)

    def __getitem__(self, index: int) -> Clip:
        trajectory, place = divmod(index, len(self._starts))
        sample = self.samples[trajectory]
        first = min(self._starts[place], self.file.steps - self.pairs)
        frames = self.file.frames(range(sample, sample + 1), range(first, first + self.file.history + self.pairs))
        params = examples.table(self.file.parameters, self.parameters, self.file.samples)[sample]
        return Clip(torch.from_numpy(frames[0]), params)

    def spread(self, most: int) -> list[int]:
        """The indices of at most this many. They are drawn at random, since a stride might meet only early frames."""
        return sorted(torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:most].tolist())

    @property
    def _starts(self) -> range:
        return range(0, self.file.steps, self.pairs)
