"""The frozen base's predictions, on which the estimator and the refiner train."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from atca.nn.patches import PatchGrid
from atca.nn.pipeline import Pipeline
from atca.train.pairs import Pairs

_CHUNK_VALUES = 1 << 16


@dataclass(frozen=True)
class Predicted:
    inputs: dict[str, Tensor]
    truth: Tensor

    @staticmethod
    @torch.no_grad()
    def of(pipeline: Pipeline, pairs: Pairs) -> "Predicted":
        parts = (pairs[rows] for rows in _chunks(pairs.after))
        outputs = [pipeline(part.before, part.params, part.initial) for part in parts]
        return Predicted({name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}, pairs.after)

    def __getitem__(self, rows: Tensor | slice) -> "Predicted":
        return Predicted({name: value[rows] for name, value in self.inputs.items()}, self.truth[rows])

    def some_rows(self, count: int) -> Tensor:
        return torch.randint(len(self.truth), (count,))

    @torch.no_grad()
    def map(self, function: Callable[["Predicted"], Tensor]) -> Tensor:
        """Applies a function a few samples at a time, and joins its results."""
        return torch.cat([function(self[rows]) for rows in _chunks(self.truth)])


def _chunks(fields: Tensor) -> Iterator[slice]:
    size = max(1, _CHUNK_VALUES // fields[0, 0].numel())
    return (slice(start, start + size) for start in range(0, len(fields), size))


class Crop:
    """A run, a square or a cube of whole patches from each sample, round a patch that is drawn by `weights`.

    The zeros past a cut spoil the `margin` cells next to it.
    """

    def __init__(self, patches: PatchGrid, side: int, weights: Tensor, margin: int) -> None:
        chosen = torch.unravel_index(torch.multinomial(weights.flatten(1).cpu(), 1), weights.shape[1:])
        self.patches = []
        self.cells = []
        inside = []
        for centre, count, size, wraps in zip(chosen, patches.counts, patches.patch, patches.periodic, strict=True):
            first = centre - torch.randint((side - 1) // 2, side // 2 + 1, centre.shape)
            first = first if wraps else first.clamp(0, count - side)
            cell = torch.arange(side * size)
            self.patches.append((first + torch.arange(side)) % count)
            self.cells.append((first * size + cell) % (count * size))
            at_start = (first == 0) & (not wraps)
            at_end = (first == count - side) & (not wraps)
            inside.append((at_start | (cell >= margin)) & (at_end | (cell < side * size - margin)))
        self.inside = reduce(torch.logical_and, _crossed(inside)).unsqueeze(1).to(weights.device)
        """The cells that are not next to a cut."""

    def field(self, values: Tensor) -> Tensor:
        return _block(values.movedim(1, -1), self.cells).movedim(-1, 1)

    def depths(self, values: Tensor) -> Tensor:
        return _block(values, self.patches)


def _crossed(axes: list[Tensor]) -> list[Tensor]:
    """Makes a `[sample, position]` tensor for each axis broadcast to `[sample, *space]`."""
    return [
        values.reshape(len(values), *[1] * axis, -1, *[1] * (len(axes) - 1 - axis)) for axis, values in enumerate(axes)
    ]


def _block(values: Tensor, places: list[Tensor]) -> Tensor:
    return values[torch.arange(len(values)).reshape(-1, *[1] * len(places)), *_crossed(places)]
