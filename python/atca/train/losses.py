"""What the stages minimise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from atca.pipeline import Refinement

_MIN_ERROR = 1e-7


def norms(field: Tensor) -> Tensor:
    return field.flatten(1).norm(dim=1)


def relative_error(difference: Tensor, truth: Tensor) -> Tensor:
    """The mean over samples of the relative L2 error, in per cent."""
    return 100 * (norms(difference) / norms(truth)).mean()


def log_error(estimate: Tensor, errors: Tensor) -> Tensor:
    """Errors span several decades, so an estimator regresses their logarithm."""
    return F.mse_loss(estimate.log(), errors.clamp(min=_MIN_ERROR).log())


def forecast_error(forecast: Tensor, errors: Tensor) -> Tensor:
    """Scores a `[sample, depth, *patches]` forecast. Half of the weight goes by the base's error, as the steps do."""
    squares = (forecast.log() - errors.clamp(min=_MIN_ERROR).log()).square().mean(1).flatten(1)
    sizes = errors[:, 0].flatten(1) + _MIN_ERROR
    return (squares * (1 + sizes / sizes.mean(1, keepdim=True)) / 2).mean()


def straight_through(refinement: Refinement, inputs: dict[str, Tensor], difficulty: Tensor, depths: Tensor) -> Tensor:
    """The refined field at `depths`, with a gradient for the difficulties as if the depths had not been rounded.

    The field's slope against a patch's depth is what one more step changes there, or the last one at the cap.
    """
    refined = refinement(inputs, depths)
    weights = difficulty.flatten(1) ** refinement.patching.gamma
    unrounded = (weights / weights.sum(1, keepdim=True) * depths.flatten(1).sum(1, keepdim=True)).reshape_as(depths)
    direction = torch.where(depths < refinement.refiner.max_depth, 1, -1)
    with torch.no_grad():
        change = refinement(inputs, depths + direction) - refined
    return refined + refinement.patches(refined).spread((unrounded - unrounded.detach()) * direction) * change
