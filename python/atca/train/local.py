"""Trains a local model on crops, in one stage: a dense network, or a base, an estimator and a refiner together."""

from pathlib import Path

import torch
from torch import Tensor

from atca import ranks
from atca.nn import FeatureEstimator
from atca.nn.layers import on_windows
from atca.nn.ops import per_channel
from atca.patches import PatchGrid, allocate
from atca.pipeline import Pipeline, Refinement
from atca.train import losses
from atca.train.crop_bank import Crops
from atca.train.layout import channels_last
from atca.train.optimiser import fit
from atca.train.recipe import Recipe
from atca.train.rounding import round_weights

# The base also learns a little from the patches that are refined, so that a small budget leaves no great error.
_BASE_WEIGHT = 0.02
# Errors far under this share of the mean are never refined, so the estimator need not tell them apart.
_NEGLIGIBLE = 0.1


class LocalTraining:
    """Part of each batch is a rollout: it walks through its crops' frames, and starts from the last prediction."""

    def __init__(self, recipe: Recipe, bank: Crops, folder: Path) -> None:
        assert recipe.crop_bank is not None and recipe.schedules.joint is not None
        self.recipe = recipe
        self.settings = recipe.crop_bank
        self.schedule = recipe.schedules.joint
        self.bank = bank
        self.checkpoint = folder / f"{recipe.key('joint')}.pt"
        self.pipeline = recipe.pipeline().to(ranks.device())
        self.sizes = torch.tensor(recipe.scaling.error_sizes, device=ranks.device())
        self.frame = 0
        self.rollouts = bank[torch.arange(0)]

    def run(self) -> Pipeline:
        torch.manual_seed(self.recipe.seed)
        with channels_last(self.pipeline), on_windows(self.pipeline):
            fit(self.pipeline, self._loss, self.schedule, self.checkpoint)
        round_weights(self.pipeline)
        return self.pipeline.cpu().eval()

    def _draw(self, count: int) -> Crops:
        crops = self.bank[ranks.share(torch.randint(len(self.bank.frames), (count,)))].to(ranks.device())
        return crops.turned(self.settings.vector) if self.settings.vector else crops

    def _loss(self) -> Tensor:
        if self.frame == 0:
            self.rollouts = self._draw(self.recipe.rollouts)
        fresh = self._draw(self.schedule.batch - self.recipe.rollouts)
        rolled = len(self.rollouts.frames)
        batch = self.rollouts.pair(torch.full([rolled], self.frame))
        batch += fresh.pair(torch.randint(self.bank.pairs, [len(fresh.frames)]))
        before, truth = self.recipe.problem.pair_of(batch.frames)

        def scaled_error(prediction: Tensor) -> Tensor:
            return (prediction - truth) * (batch.inside / per_channel(self.sizes, truth))

        with torch.autocast(ranks.device().type, torch.bfloat16, self.recipe.bf16):
            inputs = self.pipeline(before, batch.params if self.recipe.problem.parameters else None)
            prediction = inputs["u0"]
            side_losses = torch.zeros(())
            if refinement := self.pipeline.refinement:
                depths, side_losses = self._allocated(refinement, inputs, batch, scaled_error(prediction))
                prediction = refinement(inputs, depths)

        # The margin of a rollout is taken from the truth, as if the rest of the field were exact.
        newest = torch.where(batch.inside, prediction.detach(), truth)[:rolled]
        self.rollouts.frames[:, self.frame + self.recipe.problem.history, : truth.shape[1]] = newest
        self.frame = (self.frame + 1) % self.bank.pairs
        return batch.increment_error(scaled_error(prediction)) + side_losses

    def _allocated(
        self, refinement: Refinement, inputs: dict[str, Tensor], batch: Crops, base_error: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The depths, and the losses of the estimator and of the base alone."""
        most = refinement.max_depth
        if self.recipe.specialist:
            shape = [len(base_error), *refinement.patches(base_error).counts]
            return torch.full(shape, most, device=base_error.device), torch.zeros(())
        estimator = refinement.estimator
        assert isinstance(estimator, FeatureEstimator)
        cells = PatchGrid(base_error.shape[2:], estimator.coarse_cell, self.recipe.problem.periodic)
        scored = cells.norms(~batch.inside * 1.0) == 0
        # This loss also reaches the base's features, so that they come to show where the base fails.
        estimates = estimator.cell_errors(inputs["features"])
        errors = cells.norms(base_error.detach())[scored]
        floor = _NEGLIGIBLE * errors.mean()
        loss = losses.log_error(estimates[scored] + floor, errors + floor)

        # A cut looks like a front, so only the scored cells speak for a patch. The crops share one budget, as the
        # patches of one large field do.
        patches = PatchGrid(scored.shape[1:], estimator.coarse_patch, cells.periodic)
        difficulty = patches.norms((estimates.detach() * scored).unsqueeze(1))
        difficulty /= patches.norms(scored.unsqueeze(1) * 1.0).clamp(min=1)
        budget = self.recipe.budgets[int(torch.randint(len(self.recipe.budgets), ()))]
        depths = allocate(difficulty[None], round(budget * difficulty.numel()), most, refinement.patching.gamma)
        return depths[0], loss + _BASE_WEIGHT * batch.increment_error(base_error)
