"""Chooses the threshold and the margin of a model of exact stages, on held-out fields.

A patch's error depends on its own depth alone, so one dense pass of each stage gives the error at every threshold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atca.distributed import ranks
from atca.exporting.modelfile import StoredNetwork
from atca.nn import Network
from atca.nn.ops import per_channel
from atca.nn.patches import priorities
from atca.nn.pipeline import Pipeline
from atca.train import losses
from atca.train.ghosts import Ghosts
from atca.train.pairs import Pairs
from atca.train.recipe import Source

# The default is the highest threshold whose pooled error is within this factor of the lowest, or of a kept network's.
_NEAR_BEST = 1.05
# Where a kept network has given the truths, the lowest error is none, and this share of the change is allowed.
_DEPARTURE = 0.01
_THRESHOLDS_AN_OCTAVE = 2
_OCTAVES = 40
# A benchmark tries these multiples of the default.
_SWEEP = (64, 16, 4, 1, 1 / 4)
# A benchmark's batch has about so many cells.
_BATCH_CELLS = 1 << 16
_MAX_BATCH = 16
# The ghost cells of a held-out field are so many patches deep.
_GHOST_PATCHES = 2


@dataclass(frozen=True)
class Measured:
    """The tensors are `[sample, depth, *patches]` and hold squared errors, in double precision."""

    forecast: Tensor
    errors: Tensor
    """These have each channel over its size, as the forecast has."""
    plain_errors: Tensor
    """These are in the field's own units, as a tolerance is, and are measured from a kept network if there is one."""
    change: float
    costs: Sequence[float]
    cells: int
    is_kept: bool = False
    """The last stage is a user's own network."""

    def depths(self, threshold: float) -> Tensor:
        return (priorities(self.forecast.sqrt(), self.costs) >= threshold).sum(1, keepdim=True)

    def pooled_error(self, threshold: float) -> float:
        return math.sqrt(float(self.errors.gather(1, self.depths(threshold)).sum()) / self.change)

    def threshold(self) -> float:
        highest = float(self.forecast.max()) / min(self.costs)
        count = _OCTAVES * _THRESHOLDS_AN_OCTAVE
        tried = [_rounded(highest / 2 ** (index / _THRESHOLDS_AN_OCTAVE)) for index in range(count)]
        errors = [self.pooled_error(threshold) for threshold in tried]
        has_truths = float(self.errors[:, -1].sum()) > self.change * (_DEPARTURE / 100) ** 2
        best = max(self.pooled_error(0), min(errors)) if self.is_kept else min(errors)
        allowed = max(_NEAR_BEST * best, 0 if has_truths else _DEPARTURE)
        return next(threshold for threshold, error in zip(tried, errors, strict=True) if error <= allowed)

    def suggested(self) -> Source:
        """The manifest's default and swept efforts. The budgets are the mean depths at the thresholds."""
        thresholds = self._sweep()
        budgets = {_rounded(float(self.depths(threshold).double().mean())) for threshold in thresholds}
        return {
            "threshold": self.threshold(),
            "thresholds": thresholds,
            "budgets": sorted(budgets - {0}) or [1.0],
            "batches": [max(1, min(_MAX_BATCH, _BATCH_CELLS // self.cells))],
        }

    def margin(self) -> float:
        def excess(threshold: float) -> Tensor:
            depths = self.depths(threshold)
            found = self.plain_errors.gather(1, depths).flatten(1).sum(1)
            return (found / self.forecast.gather(1, depths).flatten(1).sum(1)).sqrt()

        return losses.margin(torch.cat([excess(threshold) for threshold in [math.inf, *self._sweep()]]))

    def _sweep(self) -> list[float]:
        default = self.threshold()
        return [_rounded(default * factor) for factor in _SWEEP]


@torch.no_grad()
def measure(pipeline: Pipeline, pieces: Sequence[Pairs], channel_weights: Tensor, ghosts: Ghosts | None) -> Measured:
    refinement = pipeline.refinement
    assert refinement is not None
    last = refinement.stages[-1]
    is_kept = isinstance(last, Network) and isinstance(last.body, StoredNetwork)
    forecast = []
    errors = []
    plain_errors = []
    change = 0.0
    side = refinement.patching.patch[0]
    depths = [0 if ghosts is None or wraps else _GHOST_PATCHES for wraps in pipeline.problem.periodic]

    def real_part(values: Tensor, cells: int) -> Tensor:
        for axis, depth in enumerate(depths, start=2):
            values = values.narrow(axis, depth * cells, values.shape[axis] - 2 * depth * cells)
        return values

    for piece in pieces:
        pairs = piece.to(ranks.device())
        before = pairs.before if ghosts is None else ghosts.around_input(pairs.before, _GHOST_PATCHES * side)
        inputs = pipeline(before, pairs.params if pipeline.problem.parameters else None)
        fields = [inputs["u0"]]
        for stage in refinement.stages:
            fields.append(stage(inputs | {"u0": fields[-1]}))
        fields = [real_part(field, side) for field in fields]
        patches = refinement.patches(pairs.after)
        weights = per_channel(channel_weights, pairs.after)
        target = fields[-1] if is_kept else pairs.after
        forecast.append(real_part(refinement.estimator(**inputs), 1))
        errors.append(torch.stack([patches.norms((field - pairs.after) * weights) for field in fields], 1))
        plain_errors.append(torch.stack([patches.norms(field - target) for field in fields], 1))
        change += float(((pairs.after - pairs.before[:, pipeline.problem.newest]) * weights).double().square().sum())

    def squared(norms: list[Tensor]) -> Tensor:
        return torch.cat(norms).cpu().double().square()

    # Held-out fields that are all at rest still rank the thresholds, by their errors alone.
    change = change or 1.0
    cells = math.prod(pipeline.problem.grid)
    return Measured(
        squared(forecast), squared(errors), squared(plain_errors), change, refinement.step_costs, cells, is_kept
    )


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
