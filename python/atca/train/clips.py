"""Short runs of frames, read from a file one at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from atca._datafile import DataFile
from atca.nn.pipeline import Problem
from atca.train import examples
from atca.train.pairs import Pairs

# The pairs that a clip may have. Each divides the iterations between checkpoints, so that none cuts a rollout.
PAIRS = (20, 10, 5, 4, 2, 1)
USUAL_PAIRS = 4
# A sample of whole fields has at most so many values, from at most so many clips.
_SAMPLED_VALUES = 1 << 25
_MAX_SAMPLED_CLIPS = 32


@dataclass(frozen=True)
class Clip:
    """Consecutive frames of one trajectory."""

    frames: Tensor
    """`[time, channel, *space]`, with any static channels last in each frame."""
    params: Tensor


@dataclass(frozen=True)
class Clips:
    """Those that cover some `steps` of some trajectories of a file. None is read until it is asked for."""

    file: DataFile
    problem: Problem
    samples: range
    steps: range
    most_pairs: int = field(default=USUAL_PAIRS, kw_only=True)

    @property
    def pairs(self) -> int:
        return next(pairs for pairs in PAIRS if pairs <= min(len(self.steps), self.most_pairs))

    @property
    def values_a_cell(self) -> int:
        return (self.problem.history + self.pairs) * (self.problem.frame_channels + self.problem.static)

    def __len__(self) -> int:
        return len(self.samples) * len(self._starts)

    def __getitem__(self, index: int) -> Clip:
        trajectory, place = divmod(index, len(self._starts))
        sample = self.samples[trajectory]
        params = examples.table(self.file.parameters, self.problem.parameters, self.file.samples)[sample]
        return Clip(self._frames(sample, self._starts[place], params), params)

    def spread(self, most: int) -> Iterator[Clip]:
        """At most this many. They are drawn at random, since a stride might meet only early frames."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        return (self[index] for index in sorted(order[:most].tolist()))

    def some_pairs(self) -> list[Pairs]:
        """The last pair of each of as many clips as are worth holding whole."""
        values = math.prod(self.file.grid) * self.values_a_cell // self.pairs
        pieces = []
        for clip in self.spread(min(max(_SAMPLED_VALUES // values, 1), _MAX_SAMPLED_CLIPS)):
            before, after = self.problem.pair_of(clip.frames[None, -self.problem.history - 1 :])
            pieces.append(Pairs(before, after.clone(), clip.params[None]))
        return pieces

    @property
    def _starts(self) -> range:
        return self.steps[:: self.pairs]

    def _frames(self, sample: int, start: int, params: Tensor) -> Tensor:
        first = min(start, self.steps.stop - self.pairs)
        times = range(first, first + self.problem.history + self.pairs)
        return torch.from_numpy(self.file.frames(range(sample, sample + 1), times)[0])
