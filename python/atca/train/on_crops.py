"""The losses of a local model. Each network trains dense, on crops that are drawn where it will run.

Exact stages give a patch the same result whatever its neighbours take, so no allocation is in the loop. Squared errors
are summed over all crops before they are set against the change, which keeps a faint trajectory from counting for more
than its size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor, nn

from atca import ranks
from atca.modelfile import StoredNetwork
from atca.nn import FeatureEstimator, Network
from atca.nn.layers import on_windows
from atca.nn.ops import per_channel
from atca.patches import PatchGrid
from atca.pipeline import Refinement
from atca.train import calibration, losses
from atca.train.crop_bank import Crops
from atca.train.ghosts import Ghosts
from atca.train.pairs import Pairs, ranges
from atca.train.recipe import Recipe, Source

# A base that has stages after it minimises this power of each patch's squared error, so it ignores the fronts.
_ROBUST_POWER = 0.25
# It gains nothing from a patch's error below this share of the typical change.
_GOOD_ENOUGH = 1e-3
# In a rollout, later stages will mend any error of the base that passes this share of the increment's size.
_MENDED = 0.05
# A stage gives a crop its full weight once the error before it passes this share of that on a typical drawn crop.
_WORTH_A_STEP = 0.25
# Errors far under this share of what the best network leaves are never refined, so a forecast need not tell them apart.
_NEGLIGIBLE = 0.1
_CHUNK_CELLS = 1 << 16


class CropSplit(Protocol):
    @property
    def crops(self) -> Crops: ...

    @property
    def held_out_pieces(self) -> Sequence[Pairs]:
        """A few whole fields, from data that no crop was cut from."""

    @property
    def ghosts(self) -> Ghosts | None: ...


@dataclass(frozen=True)
class _Draw:
    """How one network meets the bank. Each tensor has a value for each crop."""

    chances: Tensor
    weights: Tensor
    """The mean over a batch of these times the squared errors estimates the squared pooled error."""


class OnCrops:
    """Part of each batch is a rollout: it walks through its crops' frames, and starts from the last prediction."""

    def __init__(self, recipe: Recipe, data: CropSplit, kept: StoredNetwork | None = None) -> None:
        assert recipe.crop_bank is not None
        self.recipe = recipe
        self.data = data
        self.pipeline = recipe.pipeline(kept)
        self._suggested: Source = {}
        self._vector = recipe.crop_bank.vector
        self._patch_errors_by_depth: dict[int, Tensor] = {}
        self._draws: dict[int, _Draw] = {}
        self._rollouts: dict[int, tuple[Tensor, Crops, int]] = {}

    @property
    def learned_stages(self) -> list[Network]:
        stages = self._refinement.stages
        return [stage for stage in stages if isinstance(stage, Network) and isinstance(stage.body, nn.Module)]

    def base_loss(self, batch: int) -> Tensor:
        return self._network_loss(0, batch)

    def stage_loss(self, depth: int) -> Callable[[int], Tensor]:
        return partial(self._network_loss, depth)

    def forecaster(self) -> nn.Module:
        return self._refinement.estimator

    def forecast_loss(self, batch: int) -> Tensor:
        estimator = self._refinement.estimator
        assert isinstance(estimator, FeatureEstimator)
        rows = ranks.share(torch.randint(len(self._bank), (batch,)))
        times = ranks.share(torch.randint(self._pairs, (batch,)))
        crops = self._bank[rows].pair(times, self.recipe.problem.history).to(ranks.device())
        with torch.no_grad():
            inputs = self._predicted(crops, 0)
        # A cut looks like a front, so only the scored cells speak for a patch.
        cells = PatchGrid(crops.inside.shape[2:], estimator.coarse_cell, self.recipe.problem.periodic)
        scored = cells.sums(crops.inside * 1.0) / math.prod(estimator.coarse_cell)
        patches = PatchGrid(cells.counts, estimator.coarse_patch, cells.periodic)
        with on_windows(estimator):
            squares = estimator.cell_squares(inputs["a"], inputs["features"], inputs.get("params"))
        forecast = patches.sums(squares * scored) * estimator.typical_error**2
        errors = self._forecast_targets[rows, times].to(ranks.device())
        return losses.deviance(forecast + self._negligible, errors + self._negligible)

    def calibrate(self) -> None:
        """Finds the forecast's margin and the efforts to suggest, on the held-out fields."""
        found = calibration.measure(self.pipeline, self.data.held_out_pieces, self._channel_weights, self.data.ghosts)
        self._refinement.margin = found.margin()
        self._suggested = found.suggested()

    def manifest_keys(self) -> Source:
        """What a model file says of its training, besides the recipe."""
        keys = {"local": True, "input_ranges": self.recipe.problem.for_input(ranges(self._bank.frames.flatten(0, 1)))}
        given = self.recipe.suggested or {}
        # A threshold would take the place of a budget that the recipe names as the default.
        chosen = {key: value for key, value in self._suggested.items() if key != "threshold" or "budget" not in given}
        return keys | ({"suggested": chosen | given} if chosen or given else {})

    @property
    def _refinement(self) -> Refinement:
        assert self.pipeline.refinement is not None
        return self.pipeline.refinement

    @property
    def _bank(self) -> Crops:
        return self.data.crops

    @property
    def _pairs(self) -> int:
        return self._bank.frames.shape[1] - self.recipe.problem.history

    @cached_property
    def _channel_weights(self) -> Tensor:
        return torch.tensor(self.recipe.scaling.error_weights, device=ranks.device())

    def _predicted(self, crops: Crops, depth: int) -> dict[str, Tensor]:
        """The inputs of the refinement, with the dense result after `depth` steps as `u0`.

        Only the network of that depth is tracked, and only those that it reads run.
        """
        before, _ = self.recipe.problem.pair_of(crops.frames)
        params = crops.params if self.recipe.problem.parameters else None
        with on_windows(self.pipeline), torch.autocast(ranks.device().type, torch.bfloat16, self.recipe.bf16):
            if depth == 0:
                return self.pipeline(before, params)
            stage = self.learned_stages[depth - 1]
            with torch.no_grad():
                reads_earlier = "u0" in stage.reads
                inputs = self._predicted(crops, depth - 1) if reads_earlier else {}
            inputs |= self.pipeline.base_inputs(before, params)
            return inputs | {"u0": stage(inputs)}

    def _squares(self, crops: Crops, field: Tensor) -> Tensor:
        """The squared error of a field on each scored cell."""
        _, truth = self.recipe.problem.pair_of(crops.frames)
        return ((field - truth) * per_channel(self._channel_weights, truth)).square().sum(1, True) * crops.inside

    @torch.no_grad()
    def _over_bank(self, function: Callable[[Crops], Tensor]) -> Tensor:
        """Applies a function to every pair, and returns `[crop, pair, ...]` on the CPU."""
        chunks = torch.arange(len(self._bank)).split(max(1, _CHUNK_CELLS // self._bank.inside[0].numel()))
        results = []
        for rows in chunks:
            crops = self._bank[rows].to(ranks.device())
            pairs = (
                crops.pair(torch.full_like(rows, time), self.recipe.problem.history) for time in range(self._pairs)
            )
            results.append(torch.stack([function(pair).cpu() for pair in pairs], 1))
        return torch.cat(results)

    @cached_property
    def _changes(self) -> Tensor:
        """The mean squared change on each crop."""

        def change(crops: Crops) -> Tensor:
            before, _ = self.recipe.problem.pair_of(crops.frames)
            return self._squares(crops, before[:, self.recipe.problem.newest]).flatten(1).sum(1)

        return self._over_bank(change).mean(1)

    def _patch_errors(self, depth: int) -> Tensor:
        """The squared errors that a trained network leaves, as `[crop, pair, *patches]`."""

        def errors(crops: Crops) -> Tensor:
            return self._on_patches(self._squares(crops, self._predicted(crops, depth)["u0"]))

        if depth not in self._patch_errors_by_depth:
            self._patch_errors_by_depth[depth] = self._over_bank(errors)
        return self._patch_errors_by_depth[depth]

    def _on_patches(self, values: Tensor) -> Tensor:
        return self._refinement.patches(values).sums(values)[:, 0]

    @cached_property
    def _forecast_targets(self) -> Tensor:
        """`[crop, pair, depth, *patches]`. A kept network has given the bank its frames, so it leaves no error."""
        errors = [self._patch_errors(depth) for depth in range(1 + len(self.learned_stages))]
        kept = [torch.zeros_like(errors[0])] * (self._refinement.max_depth - len(self.learned_stages))
        return torch.stack(errors + kept, 2)

    @cached_property
    def _negligible(self) -> float:
        """A squared error on a patch."""
        best = self._patch_errors(len(self.learned_stages)).flatten(1).mean(1)
        return _NEGLIGIBLE**2 * float((best * self._bank.areas).sum() / self._bank.areas.sum())

    def _is_robust(self, depth: int) -> bool:
        return depth == 0 and self.pipeline.refinement is not None

    def _draw(self, depth: int) -> _Draw:
        """A base is drawn evenly over the field, and a stage by the error that it finds there.

        A network that runs everywhere takes the crops as they were cut, and its weights undo their bias.
        """
        if depth in self._draws:
            return self._draws[depth]
        areas = self._bank.areas
        if self._is_robust(depth):
            chances = areas
            weights = torch.ones_like(areas)
        elif depth == 0 or self.recipe.specialist:
            chances = torch.ones_like(areas)
            weights = areas
        else:
            errors = self._patch_errors(depth - 1).flatten(1).mean(1).sqrt()
            chances = areas * errors
            weights = 1 / errors.clamp(min=_WORTH_A_STEP * float((chances * errors).sum() / chances.sum()))
        mean_change = (chances * weights * self._changes).sum() / chances.sum()
        self._draws[depth] = _Draw(chances, weights / mean_change)
        return self._draws[depth]

    def _drawn(self, draw: _Draw, count: int) -> tuple[Tensor, Crops]:
        """This rank's share of some crops, with their weights."""
        totals = draw.chances.double().cumsum(0)
        rows = torch.searchsorted(totals, totals[-1] * torch.rand(count)).clamp(max=len(totals) - 1)
        rows = ranks.share(rows)
        crops = self._bank[rows].to(ranks.device())
        return draw.weights[rows].to(ranks.device()), crops.turned(self._vector) if self._vector else crops

    def _network_loss(self, depth: int, batch: int) -> Tensor:
        """The loss of the network that gives the result after `depth` steps."""
        draw = self._draw(depth)
        history = self.recipe.problem.history
        if depth not in self._rollouts:
            self._rollouts[depth] = (*self._drawn(draw, self.recipe.rollouts), 0)
        rolled_weights, rolled, time = self._rollouts.pop(depth)
        fresh_weights, fresh = self._drawn(draw, batch - self.recipe.rollouts)
        fresh_times = ranks.share(torch.randint(self._pairs, [batch - self.recipe.rollouts]))
        crops = rolled.pair(torch.full([len(rolled)], time), history) + fresh.pair(fresh_times, history)
        prediction = self._predicted(crops, depth)["u0"]

        if time + 1 < self._pairs:
            newest = self._as_next_input(crops, prediction.detach(), depth)[: len(rolled)]
            rolled.frames[:, time + history, : newest.shape[1]] = newest
            self._rollouts[depth] = (rolled_weights, rolled, time + 1)

        weights = per_channel(torch.cat([rolled_weights, fresh_weights]).unsqueeze(1), prediction)
        squares = self._squares(crops, prediction) * weights
        if not self._is_robust(depth):
            return 100 * squares.flatten(1).sum(1).mean().sqrt()
        scored = self._on_patches(crops.inside * 1.0)
        relative = self._on_patches(squares) / scored.clamp(min=1) * scored.sum() / len(crops)
        powers = (relative + _GOOD_ENOUGH**2) ** _ROBUST_POWER
        return 100 * ((powers * scored).sum() / scored.sum()) ** (0.5 / _ROBUST_POWER)

    def _as_next_input(self, crops: Crops, prediction: Tensor, depth: int) -> Tensor:
        """The margin is taken from the truth, as if the rest of the field were exact."""
        _, truth = self.recipe.problem.pair_of(crops.frames)
        error = (prediction - truth) * crops.inside
        if self._is_robust(depth):
            most = _MENDED * per_channel(truth.new_tensor(self.recipe.scaling.increment), truth)
            error = error.clamp(-most, most)
        return truth + error
