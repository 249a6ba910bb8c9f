"""The trainer. Each phase keeps a checkpoint, which every recipe that agrees up to that phase shares."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from atca.distributed import ranks
from atca.nn.pipeline import Pipeline
from atca.train.layout import channels_last
from atca.train.on_crops import OnCrops
from atca.train.on_fields import OnFields
from atca.train.optimiser import Loss, fit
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
        if isinstance(self.course, OnFields):
            self._run_on_fields(self.course)
        else:
            self._run_on_crops(self.course)
        return self.pipeline.cpu().eval()

    def _run_on_fields(self, course: OnFields) -> None:
        def each_step(loss: Callable[[int], Tensor]) -> Callable[[Schedule], Loss]:
            return lambda schedule: lambda _step: loss(schedule.batch)

        self._fit_base(self.pipeline.base, each_step(course.base_loss))
        refinement = self.pipeline.refinement
        if refinement is None:
            return
        self._fit("estimator", refinement.estimator, each_step(course.estimator_loss))
        self._fit("refiner", refinement.stages[0], each_step(course.refiner_loss))
        if self._fit("joint", self.pipeline, each_step(course.joint_loss)):
            round_weights(self.pipeline.base)
            course.forget_predictions()
        if self.recipe.schedules.forecast:
            refinement.estimator = course.forecaster()
            self._fit("forecast", refinement.estimator, each_step(course.forecast_loss))
            course.calibrate()

    def _run_on_crops(self, course: OnCrops) -> None:
        refinement = self.pipeline.refinement
        first = [self.pipeline.base] if refinement is None else [self.pipeline.base, refinement.estimator]
        self._fit_base(nn.ModuleList(first), partial(course.network_loss, 0))
        for depth, stage in enumerate(course.learned_stages, start=1):
            self._fit("refiner", stage, partial(course.network_loss, depth), depth)
            round_weights(stage)
        if refinement is not None:
            self._fit("forecast", refinement.estimator, course.forecast_loss)
        if self.recipe.schedules.stability:
            for depth, network in enumerate(course.networks):
                self._stabilise(course, depth, network.head)
        if refinement is not None:
            course.calibrate()

    def _stabilise(self, course: OnCrops, depth: int, last_layer: nn.Module) -> None:
        """Only the last layer learns, so the features that the estimator reads stay as they are."""
        torch.manual_seed(self.recipe.seed)
        grows = any(disturbance.grows() for disturbance in course.disturbances(depth))
        if not any(ranks.gathered(grows)):
            return
        self.pipeline.requires_grad_(False)
        self._fit("stability", last_layer.requires_grad_(), partial(course.stability_loss, depth), depth)
        self.pipeline.requires_grad_()
        round_weights(last_layer)

    def _fit_base(self, trained: nn.Module, new_loss: Callable[[Schedule], Loss]) -> None:
        with rounding_noise(self.pipeline.base, self.recipe.rounding_noise):
            self._fit("base", trained, new_loss)
        round_weights(self.pipeline.base)

    def _fit(
        self, phase: str, module: nn.Module, new_loss: Callable[[Schedule], Loss], depth: int | None = None
    ) -> bool:
        """Returns whether the recipe has a schedule for the phase. An exact stage has a `depth`."""
        schedule: Schedule | None = getattr(self.recipe.schedules, phase)
        if schedule is None:
            return False
        torch.manual_seed(self.recipe.seed)
        checkpoint = self.folder / f"{self.recipe.key(phase, depth)}.pt"
        replays = isinstance(self.course, OnCrops) and phase != "stability"
        with channels_last(self.pipeline):
            fit(module, partial(new_loss, schedule), schedule, checkpoint, replays)
        return True
