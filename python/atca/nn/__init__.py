"""The architectures. Each serves 1D, 2D and 3D from one definition, except the transformer, which has no 3D form."""

from atca.nn.bounds import GasFloors
from atca.nn.coarse import CoarseBase, Corrector, FeatureEstimator
from atca.nn.estimator import Estimator
from atca.nn.layers import Scaling
from atca.nn.recurrsim import Recurrence, RecurrSim
from atca.nn.refiners import Denoiser, Network, RecurrentRefiner, Refiner, ResidualGuided
from atca.nn.unet import UNet, UNetBase

__all__ = [
    "CoarseBase",
    "Corrector",
    "Denoiser",
    "Estimator",
    "FeatureEstimator",
    "GasFloors",
    "Network",
    "RecurrSim",
    "Recurrence",
    "RecurrentRefiner",
    "Refiner",
    "ResidualGuided",
    "Scaling",
    "UNet",
    "UNetBase",
]
