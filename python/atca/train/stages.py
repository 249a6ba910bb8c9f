"""The stages of training. Each keeps a checkpoint, which every recipe that agrees up to that stage shares."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from atca import ranks
from atca.nn import Estimator
from atca.nn.layers import Conv, on_windows
from atca.nn.ops import per_channel
from atca.patches import allocate, allocate_by_gain
from atca.pipeline import Pipeline, Refinement
from atca.train import losses
from atca.train.layout import channels_last
from atca.train.optimiser import fit
from atca.train.pairs import Pairs, Split
from atca.train.predicted import Crop, Predicted
from atca.train.recipe import Recipe, Schedule
from atca.train.rounding import round_weights, rounding_noise

# The share of validation samples whose error the margin covers.
_COVERED = 0.95


class Training:
    def __init__(self, recipe: Recipe, data: Split, folder: Path) -> None:
        self.recipe, self.data, self.folder, self.device = recipe, data, folder, ranks.device()
        self.pipeline = recipe.pipeline().to(self.device)
        self.channel_weights = torch.tensor(recipe.scaling.error_weights, device=self.device)

    def run(self) -> Pipeline:
        """Runs the stages that the folder does not already hold."""
        recipe, base = self.recipe, self.pipeline.base
        with rounding_noise(base, recipe.rounding_noise):
            self._fit("base", base, self._base_loss)
        round_weights(base)
        if recipe.schedules.estimator:
            self._fit("estimator", self._refinement.estimator, self._estimator_loss)
            self._fit("refiner", self._refinement.refiner, self._refiner_loss)
            self._fine_tune()
            self._forecast()
        return self.pipeline.cpu().eval()

    @property
    def _refinement(self) -> Refinement:
        assert self.pipeline.refinement is not None
        return self.pipeline.refinement

    def _fit(self, stage: str, module: nn.Module, loss: Callable[[int], Tensor]) -> None:
        schedule: Schedule | None = getattr(self.recipe.schedules, stage)
        if schedule:
            torch.manual_seed(self.recipe.seed)
            with channels_last(self.pipeline), channels_last(module):
                fit(module, lambda: loss(schedule.batch), schedule, self.folder / f"{self.recipe.key(stage)}.pt")

    def _in_bf16(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.recipe.bf16)

    @cached_property
    def _pairs(self) -> Pairs:
        return self.data.training.to(self.device)

    @cached_property
    def _predicted(self) -> Predicted:
        pairs = self._pairs if self.data.closed is None else self._pairs + self.data.closed.to(self.device)
        # A resumed stage must go on with its own random numbers.
        with torch.random.fork_rng(), rounding_noise(self.pipeline.base, self.recipe.rounding_noise / 2):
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

    def _relative_error(self, difference: Tensor, truth: Tensor) -> Tensor:
        return losses.relative_error(self._weighted(difference), self._weighted(truth))

    def _patch_errors(self, field: Tensor, truth: Tensor) -> Tensor:
        return self._refinement.patches(truth).norms(self._weighted(field - truth))

    def _steps(self, difficulty: Tensor) -> Tensor:
        """Draws one of the recipe's budgets for each sample, and returns its steps."""
        budgets = torch.tensor(self.recipe.budgets)[torch.randint(len(self.recipe.budgets), (len(difficulty),))]
        return (budgets * math.prod(difficulty.shape[1:]) + 0.5).floor()

    def _depths(self, difficulty: Tensor) -> Tensor:
        recipe, most, batch = self.recipe, self._refinement.refiner.max_depth, len(difficulty)
        if recipe.specialist:
            return torch.full_like(difficulty, most, dtype=torch.long)
        depths = allocate(difficulty, self._steps(difficulty), most, self._refinement.patching.gamma)
        # Some samples run at one depth throughout, so that uniform refinement is a baseline these weights know.
        uniform = torch.rand(batch) < recipe.uniform_share
        depths[uniform] = torch.randint(1, most + 1, (batch, *[1] * (depths.dim() - 1)))[uniform].to(self.device)
        return depths

    def _base_loss(self, batch: int) -> Tensor:
        pairs, schedule = self._pairs.draw(batch), self.recipe.schedules.base
        if schedule and schedule.points:
            pairs = pairs.at_random_points(schedule.points)
        with self._in_bf16():
            prediction = self.pipeline.base(**self.pipeline.base_inputs(pairs.before, pairs.params))
        return self._relative_error(prediction - pairs.after, pairs.after)

    def _estimator_loss(self, batch: int) -> Tensor:
        rows = ranks.share(self._predicted.some_rows(batch))
        return losses.log_error(self._refinement.difficulty(self._predicted[rows].inputs), self._base_errors[rows])

    def _refiner_loss(self, batch: int) -> Tensor:
        refinement, rows = self._refinement, self._predicted.some_rows(batch)
        depths, rows = ranks.share(self._depths(self._difficulty[rows])), ranks.share(rows)
        part = self._predicted[rows]
        if self.recipe.crop is None:
            with self._in_bf16():
                return self._relative_error(refinement(part.inputs, depths) - part.truth, part.truth)
        margin = 1 + max(layer.radius for layer in refinement.refiner.modules() if isinstance(layer, Conv))
        margin = max(margin, 2 * self.recipe.refiner.get("level", 1))
        crop = Crop(refinement.patches(part.truth), self.recipe.crop, self._base_errors[rows], margin)
        inputs = {name: value if name == "params" else crop.field(value) for name, value in part.inputs.items()}
        with self._in_bf16(), on_windows(refinement.refiner):
            refined = refinement(inputs, crop.depths(depths))
        return self._relative_error((refined - crop.field(part.truth)) * crop.inside, part.truth)

    def _fine_tune(self) -> None:
        """All three networks together. The estimator keeps its own loss, so that it still estimates an error."""

        def loss(batch: int) -> Tensor:
            pairs, refinement = self._pairs.draw(batch), self._refinement
            inputs = self.pipeline(pairs.before, pairs.params)
            difficulty = refinement.difficulty({name: value.detach() for name, value in inputs.items()})
            refined = losses.straight_through(refinement, inputs, difficulty, self._depths(difficulty.detach()))
            errors = self._patch_errors(inputs["u0"].detach(), pairs.after)
            return self._relative_error(refined - pairs.after, pairs.after) + losses.log_error(difficulty, errors)

        if self.recipe.schedules.joint:
            self._fit("joint", self.pipeline, loss)
            round_weights(self.pipeline.base)
            for stale in ("_predicted", "_base_errors"):
                vars(self).pop(stale, None)

    @cached_property
    def _errors_by_depth(self) -> Tensor:
        def errors(part: Predicted) -> Tensor:
            depths = range(1, self._refinement.refiner.max_depth + 1)
            with self._in_bf16():
                fields = [part.inputs["u0"], *(self._refinement.uniform(part.inputs, depth) for depth in depths)]
            return torch.stack([self._patch_errors(field, part.truth) for field in fields], 1)

        with torch.random.fork_rng():
            torch.manual_seed(self.recipe.seed)
            return self._predicted.map(errors)

    def _forecast(self) -> None:
        """Teaches the estimator each patch's error after each step, and finds how far the truth can pass that."""
        if not self.recipe.schedules.forecast:
            return
        refinement = self._refinement
        assert isinstance(refinement.estimator, Estimator)
        estimator = self.recipe.new_estimator(refinement.refiner.max_depth).to(self.device)
        estimator.start_from(refinement.estimator)

        def loss(batch: int) -> Tensor:
            rows = ranks.share(self._predicted.some_rows(batch))
            return losses.forecast_error(estimator(**self._predicted[rows].inputs), self._errors_by_depth[rows])

        def excess(part: Predicted) -> Tensor:
            forecast = estimator(**part.inputs)
            depths = allocate_by_gain(forecast, self._steps(forecast[:, 0]))
            error = losses.norms(refinement(part.inputs, depths) - part.truth)
            return error / losses.norms(forecast.gather(1, depths.unsqueeze(1)))

        self._fit("forecast", estimator, loss)
        torch.manual_seed(self.recipe.seed)
        validation = Predicted.of(self.pipeline, self.data.held_out.to(self.device))
        refinement.estimator = estimator
        refinement.margin = max(round(validation.map(excess).quantile(_COVERED).item(), 3), 0.001)
