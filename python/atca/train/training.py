"""The trainer. Each phase keeps a checkpoint, which every recipe that agrees up to that phase shares."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from atca import ranks
from atca.pipeline import Pipeline, Refinement
from atca.train.layout import channels_last
from atca.train.on_crops import OnCrops
from atca.train.on_fields import OnFields
from atca.train.optimiser import fit
from atca.train.recipe import Recipe, Schedule
from atca.train.rounding import round_weights, rounding_noise


class Training:
    """Trains a pipeline's networks one after another, by the losses that its `course` gives on crops or on fields."""

    def __init__(self, course: OnCrops | OnFields, folder: Path) -> None:
        self.course = course
        self.recipe: Recipe = course.recipe
        self.pipeline = course.pipeline.to(ranks.device())
        self.folder = folder

    def run(self) -> Pipeline:
        """Runs the phases that the folder does not already hold."""
        base = self.pipeline.base
        with rounding_noise(base, self.recipe.rounding_noise):
            self._fit("base", base, self.course.base_loss)
        round_weights(base)
        if self.pipeline.refinement is not None:
            self._train_refinement(self.pipeline.refinement)
        return self.pipeline.cpu().eval()

    def _train_refinement(self, refinement: Refinement) -> None:
        course = self.course
        if isinstance(course, OnFields):
            self._fit("estimator", refinement.estimator, course.estimator_loss)
            self._fit("refiner", refinement.stages[0], course.refiner_loss)
            if self._fit("joint", self.pipeline, course.joint_loss):
                round_weights(self.pipeline.base)
                course.forget_predictions()
        else:
            for depth, stage in enumerate(course.learned_stages, start=1):
                self._fit("refiner", stage, course.stage_loss(depth), suffix=f"-{depth}")
                round_weights(stage)
        if self.recipe.schedules.forecast:
            refinement.estimator = course.forecaster()
            self._fit("forecast", refinement.estimator, course.forecast_loss)
            course.calibrate()

    def _fit(self, phase: str, module: nn.Module, loss: Callable[[int], Tensor], suffix: str = "") -> bool:
        """Returns whether the recipe has a schedule for the phase. `loss` takes the size of a batch."""
        schedule: Schedule | None = getattr(self.recipe.schedules, phase)
        if schedule is None:
            return False
        torch.manual_seed(self.recipe.seed)
        checkpoint = self.folder / f"{self.recipe.key(phase)}{suffix}.pt"
        with channels_last(self.pipeline):
            fit(module, lambda: loss(schedule.batch), schedule, checkpoint)
        return True
