"""The losses on whole fields: of any base, and of the papers' refiners, which train under their patches' masks."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from atca.distributed import ranks
from atca.nn import Estimator
from atca.nn.layers import Conv, on_windows
from atca.nn.ops import per_channel
from atca.nn.patches import allocate, allocate_by_gain
from atca.nn.pipeline import Refinement
from atca.train import losses
from atca.train.pairs import Pairs, Split, ranges
from atca.train.predicted import Crop, Predicted
from atca.train.recipe import Recipe, Source
from atca.train.rounding import rounding_noise


class OnFields:
    """Each loss takes the size of a batch."""

    def __init__(self, recipe: Recipe, data: Split) -> None:
        self.recipe = recipe
        self.data = data
        self.device = ranks.device()
        self.pipeline = recipe.pipeline()
        self.channel_weights = torch.tensor(recipe.scaling.error_weights, device=self.device)

    def manifest_keys(self) -> Source:
        """What a model file says of its training, besides the recipe."""
        keys = {
            "local": self.recipe.base.get("kind") == "upt",
            "suggested": self.recipe.suggested,
            "input_ranges": ranges(self.data.training.before),
        }
        return {key: value for key, value in keys.items() if value}

    @property
    def _refinement(self) -> Refinement:
        assert self.pipeline.refinement is not None
        return self.pipeline.refinement

    def _in_bf16(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.recipe.bf16)

    @cached_property
    def _pairs(self) -> Pairs:
        return self.data.training.to(self.device)

    @cached_property
    def _predicted(self) -> Predicted:
        pairs = self._pairs if self.data.closed is None else self._pairs + self.data.closed.to(self.device)
        # A resumed phase must go on with its own random numbers.
        with ranks.forked_random(), rounding_noise(self.pipeline.base, self.recipe.rounding_noise / 2):
            torch.manual_seed(self.recipe.seed)
            return Predicted.of(self.pipeline, pairs)

    @cached_property
    def _base_errors(self) -> Tensor:
        return self._predicted.map(lambda part: self._patch_errors(part.inputs["u0"], part.truth))

    @cached_property
    def _difficulty(self) -> Tensor:
        return self._predicted.map(lambda part: self._refinement.difficulty(part.inputs))

    def _weighted(self, field: Tensor) -> Tensor:
        return field * per_channel(self.channel_weights, field)

    @cached_property
    def _typical_norm(self) -> float:
        return float(losses.norms(self._weighted(self._pairs.after)).double().square().mean().sqrt())

    def _error(self, difference: Tensor, truth: Tensor) -> Tensor:
        if self.recipe.pooled:
            return losses.pooled_error(self._weighted(difference), self._typical_norm)
        if not losses.norms(truth).all():
            raise ValueError("a true frame is zero everywhere, so its relative error is undefined; set `pooled = true`")
        return losses.relative_error(self._weighted(difference), self._weighted(truth))

    def _patch_errors(self, field: Tensor, truth: Tensor) -> Tensor:
        return self._refinement.patches(truth).norms(self._weighted(field - truth))

    def _steps(self, difficulty: Tensor) -> Tensor:
        """Draws one of the recipe's budgets for each sample, and returns its steps."""
        budgets = torch.tensor(self.recipe.budgets)[torch.randint(len(self.recipe.budgets), (len(difficulty),))]
        return (budgets * math.prod(difficulty.shape[1:]) + 0.5).floor()

    def _depths(self, difficulty: Tensor) -> Tensor:
        recipe = self.recipe
        most = self._refinement.max_depth
        batch = len(difficulty)
        if recipe.specialist:
            return torch.full_like(difficulty, most, dtype=torch.long)
        gamma = self._refinement.patching.gamma
        assert gamma is not None
        depths = allocate(difficulty, self._steps(difficulty), most, gamma)
        # Some samples run at one depth throughout, so that uniform refinement is a baseline these weights know.
        uniform = torch.rand(batch) < recipe.uniform_share
        depths[uniform] = torch.randint(1, most + 1, (batch, *[1] * (depths.dim() - 1)))[uniform].to(self.device)
        return depths

    def base_loss(self, batch: int) -> Tensor:
        pairs = self._pairs.draw(batch)
        schedule = self.recipe.schedules.base
        if schedule and schedule.points:
            pairs = pairs.at_random_points(schedule.points)
        with self._in_bf16():
            prediction = self.pipeline.base(**self.pipeline.base_inputs(pairs.before, pairs.params))
        return self._error(prediction - pairs.after, pairs.after)

    def estimator_loss(self, batch: int) -> Tensor:
        rows = ranks.share(self._predicted.some_rows(batch))
        return losses.log_error(self._refinement.difficulty(self._predicted[rows].inputs), self._base_errors[rows])

    def refiner_loss(self, batch: int) -> Tensor:
        refinement = self._refinement
        rows = self._predicted.some_rows(batch)
        depths = ranks.share(self._depths(self._difficulty[rows]))
        rows = ranks.share(rows)
        part = self._predicted[rows]
        if self.recipe.crop is None:
            with self._in_bf16():
                return self._error(refinement(part.inputs, depths) - part.truth, part.truth)
        margin = 1 + max(layer.radius for layer in refinement.stages[0].modules() if isinstance(layer, Conv))
        margin = max(margin, 2 * self.recipe.refiner.get("level", 1))
        crop = Crop(refinement.patches(part.truth), self.recipe.crop, self._base_errors[rows], margin)
        inputs = {name: value if name == "params" else crop.field(value) for name, value in part.inputs.items()}
        with self._in_bf16(), on_windows(refinement.stages[0]):
            refined = refinement(inputs, crop.depths(depths))
        return self._error((refined - crop.field(part.truth)) * crop.inside, part.truth)

    def joint_loss(self, batch: int) -> Tensor:
        """All three networks together. The estimator keeps its own loss, so that it still estimates an error."""
        pairs = self._pairs.draw(batch)
        refinement = self._refinement
        inputs = self.pipeline(pairs.before, pairs.params)
        difficulty = refinement.difficulty({name: value.detach() for name, value in inputs.items()})
        refined = losses.straight_through(refinement, inputs, difficulty, self._depths(difficulty.detach()))
        errors = self._patch_errors(inputs["u0"].detach(), pairs.after)
        return self._error(refined - pairs.after, pairs.after) + losses.log_error(difficulty, errors)

    def forget_predictions(self) -> None:
        """Drops what was computed with a base that has since changed."""
        for stale in ("_predicted", "_base_errors"):
            vars(self).pop(stale, None)

    @cached_property
    def _errors_by_depth(self) -> Tensor:
        def errors(part: Predicted) -> Tensor:
            depths = range(1, self._refinement.max_depth + 1)
            with self._in_bf16():
                fields = [part.inputs["u0"], *(self._refinement.uniform(part.inputs, depth) for depth in depths)]
            return torch.stack([self._patch_errors(field, part.truth) for field in fields], 1)

        with ranks.forked_random():
            torch.manual_seed(self.recipe.seed)
            return self._predicted.map(errors)

    def forecaster(self) -> nn.Module:
        """An estimator with a channel for each depth, which starts from the one that has trained."""
        assert isinstance(self._refinement.estimator, Estimator)
        estimator = self.recipe.new_estimator(self._refinement.max_depth).to(self.device)
        estimator.start_from(self._refinement.estimator)
        return estimator

    def forecast_loss(self, batch: int) -> Tensor:
        rows = ranks.share(self._predicted.some_rows(batch))
        forecast = self._refinement.estimator(**self._predicted[rows].inputs)
        return losses.forecast_error(forecast, self._errors_by_depth[rows])

    def calibrate(self) -> None:
        """Finds how far the true error can pass the forecast, on the held-out fields."""
        refinement = self._refinement

        def excess(part: Predicted) -> Tensor:
            forecast = refinement.estimator(**part.inputs)
            depths = allocate_by_gain(forecast, self._steps(forecast[:, 0]))
            error = losses.norms(refinement(part.inputs, depths) - part.truth)
            return error / losses.norms(forecast.gather(1, depths.unsqueeze(1)))

        torch.manual_seed(self.recipe.seed)
        refinement.margin = losses.margin(Predicted.of(self.pipeline, self.data.held_out.to(self.device)).map(excess))
