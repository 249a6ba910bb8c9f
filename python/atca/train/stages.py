"""The three stages of training: the base, then the estimator and the refiner on the frozen base."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from atca.patches import allocate
from atca.pipeline import Pipeline, Refinement
from atca.train.data import Pairs
from atca.train.optimiser import fit
from atca.train.recipe import Recipe
from atca.train.rounding import round_weights, rounding_noise

_CHUNK = 256


def relative_error(prediction: Tensor, truth: Tensor) -> Tensor:
    """The mean over samples of the relative L2 error, in per cent."""
    return 100 * ((prediction - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)).mean()


class Predicted:
    """Pairs with the frozen base's predictions, which are computed once."""

    @torch.no_grad()
    def __init__(self, pipeline: Pipeline, pairs: Pairs) -> None:
        chunks = [pairs[start : start + _CHUNK] for start in range(0, len(pairs), _CHUNK)]
        outputs = [pipeline(chunk.before, chunk.params) for chunk in chunks]
        self.inputs = {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}
        self.truth = pairs.after

    def draw(self, count: int) -> tuple[dict[str, Tensor], Tensor]:
        rows = torch.randint(len(self.truth), (count,))
        return {name: value[rows] for name, value in self.inputs.items()}, self.truth[rows]


@torch.no_grad()
def depths_for(refinement: Refinement, inputs: dict[str, Tensor], budget: Tensor) -> Tensor:
    """The engine's allocation of `budget` steps a patch."""
    difficulty = refinement.difficulty(inputs)
    steps = (budget * math.prod(difficulty.shape[1:]) + 0.5).floor()
    return allocate(difficulty, steps, refinement.refiner.max_depth, refinement.patching.gamma)


def train(recipe: Recipe, base_pairs: Pairs, refiner_pairs: Pairs, folder: Path) -> Pipeline:
    """Runs the stages that `folder` does not already hold."""
    torch.manual_seed(recipe.seed)
    pipeline, schedules = recipe.pipeline(), recipe.schedules
    refinement = pipeline.refinement
    assert refinement is not None

    def base_loss() -> Tensor:
        batch = base_pairs.draw(schedules["base"].batch)
        return relative_error(pipeline.base(**pipeline.base_inputs(batch.before, batch.params)), batch.after)

    with rounding_noise(pipeline.base, recipe.rounding_noise):
        fit(pipeline.base, base_loss, schedules["base"], folder / "base.pt")
    round_weights(pipeline.base)
    with rounding_noise(pipeline.base, recipe.rounding_noise / 2):
        predicted = Predicted(pipeline, refiner_pairs)

    def estimator_loss() -> Tensor:
        inputs, truth = predicted.draw(schedules["estimator"].batch)
        error = refinement.patches(truth).norms(inputs["u0"] - truth)
        return F.mse_loss(refinement.difficulty(inputs).log(), error.clamp(min=1e-7).log())

    fit(refinement.estimator, estimator_loss, schedules["estimator"], folder / "estimator.pt")

    def refiner_loss() -> Tensor:
        batch = schedules["refiner"].batch
        inputs, truth = predicted.draw(batch)
        budgets = torch.tensor(recipe.budgets)[torch.randint(len(recipe.budgets), (batch,))]
        depths = depths_for(refinement, inputs, budgets)
        # Some samples run at one depth throughout, so that uniform refinement is a baseline these weights know.
        uniform = torch.rand(batch) < recipe.uniform_share
        levels = torch.randint(1, refinement.refiner.max_depth + 1, (batch, *[1] * (depths.dim() - 1)))
        depths[uniform] = levels[uniform]
        return relative_error(refinement(inputs, depths), truth)

    fit(refinement.refiner, refiner_loss, schedules["refiner"], folder / "refiner.pt")
    return pipeline


@torch.no_grad()
def validate(pipeline: Pipeline, pairs: Pairs, budgets: list[float]) -> dict[str, float]:
    """Errors in per cent: of the base, at each uniform depth, and at each budget."""
    refinement = pipeline.refinement
    assert refinement is not None
    predicted = Predicted(pipeline, pairs)
    inputs = predicted.inputs
    results = {"base": inputs["u0"]}
    results |= {f"uniform {k}": refinement.uniform(inputs, k) for k in range(1, refinement.refiner.max_depth + 1)}
    results |= {f"budget {b}": refinement(inputs, depths_for(refinement, inputs, torch.tensor(b))) for b in budgets}
    return {name: relative_error(result, predicted.truth).item() for name, result in results.items()}
