"""The architectures. Each serves 1D, 2D and 3D from one definition, except the transformer, which has no 3D form."""

from atca.nn.coarse import CoarseBase, FeatureEstimator
from atca.nn.estimator import Estimator
from atca.nn.layers import Scaling
from atca.nn.recurrsim import Recurrence, RecurrSim
from atca.nn.refiners import Denoiser, FinerLevel, RecurrentRefiner, Refiner, ResidualGuided
from atca.nn.unet import UNet, UNetBase

__all__ = [
    "CoarseBase",
    "Denoiser",
    "Estimator",
    "FeatureEstimator",
    "FinerLevel",
    "RecurrSim",
    "Recurrence",
    "RecurrentRefiner",
    "Refiner",
    "ResidualGuided",
    "Scaling",
    "UNet",
    "UNetBase",
]
