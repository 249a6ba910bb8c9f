"""Modules that hold a prediction within bounds. Each is exported as a model's `bounds` graph."""

import torch
from torch import Tensor, nn


class GasFloors(nn.Module):
    """Raises an ideal gas's density to a floor, and then its energy until the pressure meets one too.

    The channels are the density, the momenta and the energy. The one parameter is the ratio of specific heats.
    """

    def __init__(self, density: float, pressure: float) -> None:
        super().__init__()
        if not (density > 0 and pressure > 0):
            raise ValueError("`gas_floors` needs a positive `density` and `pressure`")
        self.density = density
        self.pressure = pressure

    def forward(self, u0: Tensor, params: Tensor) -> Tensor:
        density, *momenta, energy = u0.split(1, 1)
        density = density.clamp(min=self.density)
        squared_momentum = sum((momentum * momentum for momentum in momenta[1:]), momenta[0] * momenta[0])
        least_energy = 0.5 * squared_momentum / density + self.pressure / (params - 1)
        return torch.cat([density, *momenta, torch.maximum(energy, least_energy)], 1)
