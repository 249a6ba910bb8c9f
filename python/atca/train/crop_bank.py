"""Short runs of frames on small crops, cut once from large trajectories. A local network trains on these alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from atca.distributed import ranks
from atca.train.clips import Clip
from atca.train.ghosts import Ghosts
from atca.train.recipe import CropBankRecipe

# A crop is drawn in proportion to this power of the squared change on it, so most hold a front.
_FRONT_BIAS = 0.5
# This share of the crops is drawn evenly, so that no crop stands for a great part of the field.
_EVEN_SHARE = 0.2


@dataclass(frozen=True)
class Crops:
    frames: Tensor
    """`[crop, time, channel, *space]`."""
    inside: Tensor
    """`[crop, 1, *space]`: the cells that no wave reaches from beyond a cut."""
    areas: Tensor
    """The cells of a field that each scored cell stands for. They undo the bias towards the fronts."""
    params: Tensor

    def __len__(self) -> int:
        return len(self.frames)

    def to(self, device: torch.device) -> "Crops":
        return Crops(*(part.to(device) for part in vars(self).values()))

    def pairs(self, rows: Tensor, first: Tensor, history: int) -> "Crops":
        """One pair of each of these crops: the frames of an input from `first` on, and the next."""
        times = first.unsqueeze(1) + torch.arange(history + 1, device=first.device)
        return Crops(self.frames[rows.unsqueeze(1), times], self.inside[rows], self.areas[rows], self.params[rows])


def joined(parts: Iterable[Crops]) -> Crops:
    return Crops(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Cutter:
    recipe: CropBankRecipe
    periodic: Sequence[bool]
    sizes: Sequence[float]
    """The size of each channel that is predicted."""
    history: int = 1
    ghosts: Ghosts | None = None
    """Without them, the layers' own padding lies past a side that does not wrap."""

    def bank(self, clips: Iterable[Clip], seed: int = 0) -> Crops:
        generator = torch.Generator().manual_seed(seed)
        return joined(self.cut(clip, generator) for clip in clips)

    def cut(self, clip: Clip, generator: torch.Generator) -> Crops:
        if self.ghosts is not None:
            clip = Clip(self.ghosts.around_frames(clip.frames, self.recipe.margin), clip.params)
        grid = clip.frames.shape[2:]
        scale = torch.tensor(self.sizes).reshape(-1, *[1] * len(grid))
        change = (clip.frames[self.history - 1 :, : len(scale)].diff(dim=0) / scale).square().sum(1)
        chances = self._interior_sums(change.sum(0).double()).clamp(min=0).flatten() ** _FRONT_BIAS
        # A clip at rest has the even share alone.
        chances = (1 - _EVEN_SHARE) * (chances / chances.sum()).nan_to_num() + _EVEN_SHARE / len(chances)
        chances /= chances.sum()
        draws = torch.rand(self.recipe.per_clip, generator=generator, dtype=torch.float64)
        cells = torch.searchsorted(chances.cumsum(0), draws).clamp(max=len(chances) - 1)
        frames, inside = self._crops(clip.frames, torch.unravel_index(cells, grid))
        areas = 1 / (chances[cells].float() * inside.flatten(1).sum(1))
        return Crops(frames, inside.unsqueeze(1), areas, clip.params.expand(len(cells), -1))

    def _interior_sums(self, field: Tensor) -> Tensor:
        """For each cell, the sum over the interior of the crop that starts there."""
        side = self.recipe.side
        margin = self.recipe.margin
        for axis, cells in enumerate(field.shape):
            sums = field.index_select(axis, torch.arange(margin - 1, cells + side - margin - 1) % cells).cumsum(axis)
            field = sums.narrow(axis, side - 2 * margin, cells) - sums.narrow(axis, 0, cells)
        return field

    def _crops(self, frames: Tensor, starts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """A crop that would cross a wall is moved to lie against it, and only ghost cells are a margin there."""
        side = self.recipe.side
        margin = self.recipe.margin
        grid = frames.shape[2:]
        inside = torch.tensor(True)
        cells = torch.tensor(0)
        for axis, (start, length, wraps) in enumerate(zip(starts, grid, self.periodic, strict=True)):
            first = start.reshape(-1, *[1] * len(grid))
            place = torch.arange(side).reshape(side, *[1] * (len(grid) - 1 - axis))
            if not wraps:
                first = torch.where(first < length - side // 2, first.clamp(max=length - side), 0)
            has_margins = wraps or self.ghosts is not None
            low = margin * ((first > 0) | has_margins)
            high = side - margin * ((first < length - side) | has_margins)
            inside = inside & (place >= low) & (place < high)
            cells = cells * length + (first + place) % length
        cut = frames.flatten(2).index_select(2, cells.flatten()).unflatten(2, cells.shape)
        return cut.movedim(2, 0).contiguous(), inside


def bank(path: Path, cut: Callable[[], Crops]) -> Crops:
    """The crops that `path` holds. They are cut first if it does not exist, and stay on disk."""

    def write() -> None:
        if path.exists():
            return
        torch.save(vars(cut()), path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)

    ranks.on_first(write)
    return Crops(**torch.load(path, mmap=True))
