"""What training minimises."""

import torch
import torch.nn.functional as F
from torch import Tensor

from atca.nn.pipeline import Refinement

_MIN_ERROR = 1e-7
# The share of held-out samples whose error a margin covers.
_COVERED = 0.95


def norms(field: Tensor) -> Tensor:
    return field.flatten(1).norm(dim=1)


def relative_error(difference: Tensor, truth: Tensor) -> Tensor:
    """The mean over samples of the relative L2 error, in per cent."""
    return 100 * (norms(difference) / norms(truth)).mean()


def pooled_error(difference: Tensor, typical_norm: float) -> Tensor:
    """The root mean square over samples of the L2 error, in per cent of a norm that is the same for all of them."""
    return 100 * (norms(difference) / typical_norm).square().mean().sqrt()


def deviance(forecast: Tensor, squares: Tensor) -> Tensor:
    """It heeds every decade alike, as a logarithm does, but is least where the forecast is the mean of the squares."""
    ratios = squares / forecast
    return (ratios - ratios.log() - 1).mean()


def margin(excesses: Tensor) -> float:
    """The factor on a forecast that covers nearly all of these ratios of a sample's error to its forecast."""
    return max(float(f"{excesses.quantile(_COVERED).item():.3g}"), 0.001)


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
    assert refinement.patching.gamma is not None
    weights = difficulty.flatten(1) ** refinement.patching.gamma
    unrounded = (weights / weights.sum(1, keepdim=True) * depths.flatten(1).sum(1, keepdim=True)).reshape_as(depths)
    direction = torch.where(depths < refinement.max_depth, 1, -1)
    with torch.no_grad():
        change = refinement(inputs, depths + direction) - refined
    return refined + refinement.patches(refined).spread((unrounded - unrounded.detach()) * direction) * change
