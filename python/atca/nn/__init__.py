"""The architectures. Each serves 1D and 2D from one definition, and the Fourier ones 3D too."""

from atca.nn.estimator import Estimator
from atca.nn.layers import Scaling
from atca.nn.recurrsim import Recurrence, RecurrSim
from atca.nn.refiners import Denoiser, RecurrentRefiner, Refiner, ResidualGuided
from atca.nn.unet import UNet, UNetBase

__all__ = [
    "Denoiser",
    "Estimator",
    "RecurrSim",
    "Recurrence",
    "RecurrentRefiner",
    "Refiner",
    "ResidualGuided",
    "Scaling",
    "UNet",
    "UNetBase",
]
