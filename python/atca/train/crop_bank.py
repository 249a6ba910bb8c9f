"""Short runs of frames on small crops, cut once from large trajectories. A local network trains on these alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from atca import ranks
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

    def __getitem__(self, rows: Tensor) -> "Crops":
        return Crops(*(part[rows] for part in vars(self).values()))

    def __add__(self, other: "Crops") -> "Crops":
        return joined([self, other])

    def to(self, device: torch.device) -> "Crops":
        return Crops(*(part.to(device) for part in vars(self).values()))

    def pair(self, first: Tensor, history: int) -> "Crops":
        """Keeps one pair of each crop: the frames of an input from `first` on, and the next."""
        rows = torch.arange(len(first)).unsqueeze(1)
        times = first.unsqueeze(1) + torch.arange(history + 1)
        return Crops(self.frames[rows, times], self.inside, self.areas, self.params)

    def turned(self, vector: Sequence[int]) -> "Crops":
        """Applies a random one of the square's or the cube's symmetries. The channels `vector` turn with the axes."""
        order = torch.randperm(len(vector)).tolist()
        mirrored = [axis for axis in range(len(vector)) if torch.rand(()) < 0.5]

        def moved(field: Tensor) -> Tensor:
            leading = field.dim() - len(vector)
            return field.permute(*range(leading), *(leading + axis for axis in order)).flip(
                [leading + axis for axis in mirrored]
            )

        frames = moved(self.frames)
        frames[:, :, list(vector)] = frames[:, :, [vector[axis] for axis in order]]
        frames[:, :, [vector[axis] for axis in mirrored]] *= -1
        return Crops(frames, moved(self.inside), self.areas, self.params)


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

    def bank(self, clips: Iterable[Clip]) -> Crops:
        generator = torch.Generator().manual_seed(0)
        return joined(joined(self.cut(clip, generator)) for clip in clips)

    def cut(self, clip: Clip, generator: torch.Generator) -> Iterator[Crops]:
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
        for cell in torch.searchsorted(chances.cumsum(0), draws).clamp(max=len(chances) - 1):
            frames, inside = self._crop(clip.frames, [int(index) for index in torch.unravel_index(cell, grid)])
            area = 1 / (chances[cell].float() * inside.sum())
            yield Crops(frames[None], inside[None, None], area[None], clip.params[None])

    def _interior_sums(self, field: Tensor) -> Tensor:
        """For each cell, the sum over the interior of the crop that starts there."""
        side, margin = self.recipe.side, self.recipe.margin
        for axis, cells in enumerate(field.shape):
            sums = field.index_select(axis, torch.arange(margin - 1, cells + side - margin - 1) % cells).cumsum(axis)
            field = sums.narrow(axis, side - 2 * margin, cells) - sums.narrow(axis, 0, cells)
        return field

    def _crop(self, frames: Tensor, start: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A crop that would cross a wall is moved to lie against it, and only ghost cells are a margin there."""
        side, margin = self.recipe.side, self.recipe.margin
        inside, cells = torch.tensor(True), list[Tensor]()
        for first, length, wraps in zip(start, frames.shape[2:], self.periodic, strict=True):
            if not wraps and first > length - side:
                first = length - side if first < length - side // 2 else 0
            has_margins = wraps or self.ghosts is not None
            low = margin if has_margins or first > 0 else 0
            high = side - margin if has_margins or first < length - side else side
            place = torch.arange(side)
            inside = inside.unsqueeze(-1) & (place >= low) & (place < high)
            cells.append((first + place) % length)
        crop: tuple[slice | Tensor, ...] = (slice(None), slice(None), *torch.meshgrid(cells, indexing="ij"))
        return frames[crop], inside


def bank(path: Path, clips: Iterable[Clip], cutter: Cutter) -> Crops:
    """The crops of `clips`, which are read only if `path` does not yet hold them. They stay on disk."""

    def write() -> None:
        if path.exists():
            return
        torch.save(vars(cutter.bank(clips)), path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)

    ranks.on_first(write)
    return Crops(**torch.load(path, mmap=True))
