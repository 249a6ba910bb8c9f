"""The equations, and the residuals that the engine computes (docs/equations.md).

A residual is that of the step from `a` to `u`. `params` is `[sample, 1, ...]` and holds the equation's one parameter.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Equation:
    """One that a model file can describe."""

    name: ClassVar[str]
    length: float
    """The length of each side of the domain."""

    def stored(self) -> dict[str, dict[str, float]]:
        """Returns the equation as a manifest stores it."""
        return {self.name: {"length": self.length}}

    def length_on(self, grid: Sequence[int]) -> float:
        return self.length


@dataclass(frozen=True)
class Custom(Equation):
    """A user's equation, whose residual is exported as a graph.

    The module takes `a`, `u0` and `spacing`, and `params` if the model has parameters. `spacing` is the size of a cell,
    as `[sample, axis, 1, ...]`. It returns the residual, in the shape of `u0`.
    """

    name = "custom"
    module: nn.Module

    def arguments(self, a: Tensor, u0: Tensor, params: Tensor | None) -> dict[str, Tensor]:
        grid = a.shape[2:]
        spacing = a.new_tensor([[self.length / cells for cells in grid]] * len(a))
        arguments = {"a": a, "u0": u0, "spacing": spacing.reshape(*spacing.shape, *[1] * len(grid))}
        return arguments if params is None or not params.numel() else arguments | {"params": params}


@dataclass(frozen=True)
class Kdv(Equation):
    name = "kdv"
    length: float = 128.0


@dataclass(frozen=True)
class Ks(Equation):
    name = "ks"
    length: float = 64.0


@dataclass(frozen=True)
class WithResidual(Equation, ABC):
    local: ClassVar[bool] = True
    """Whether a change to one cell changes the residual only there and within `order / 2` cells along an axis."""
    order: int = 2
    """The order of the central differences."""

    def residual(self, a: Tensor, u: Tensor, params: Tensor, dt: float | None) -> Tensor:
        """Returns the residual at the midpoint in time, in the units of the field."""
        assert dt is not None
        return u - a + dt * self._operator(a, (a + u) / 2, params)

    @abstractmethod
    def _operator(self, a: Tensor, u: Tensor, params: Tensor) -> Tensor:
        """The terms that have no time derivative."""

    def _spacing(self, field: Tensor, axis: int) -> float:
        return self.length / field.shape[axis]

    def _slope(self, field: Tensor, axis: int, wall: int | None = None) -> Tensor:
        low, high = _sides(field, axis, wall)
        return (high - low) / (2 * self._spacing(field, axis))

    def _curvature(self, field: Tensor, axis: int) -> Tensor:
        low, high = _sides(field, axis)
        return (high - 2 * field + low) / self._spacing(field, axis) ** 2


def _sides(field: Tensor, axis: int, wall: int | None = None) -> tuple[Tensor, Tensor]:
    """Each cell's two neighbours. The axis wraps, unless it has walls that mirror the field with the sign `wall`."""
    if wall is None:
        return field.roll(1, axis), field.roll(-1, axis)
    cells = field.shape[axis]
    padded = torch.cat([wall * field.narrow(axis, 0, 1), field, wall * field.narrow(axis, -1, 1)], axis)
    return padded.narrow(axis, 0, cells), padded.narrow(axis, 2, cells)


@dataclass(frozen=True)
class Burgers(WithResidual):
    """u_t + u u_x = nu u_xx on a periodic interval."""

    name = "burgers"
    length: float = 2.0

    def _operator(self, a: Tensor, u: Tensor, params: Tensor) -> Tensor:
        if self.order == 2:
            return self._slope(u**2 / 2, 2) - params * self._curvature(u, 2)
        reach = self.order // 2
        total = torch.zeros_like(u)
        for cells in range(1, reach + 1):
            # Richardson's extrapolation of the second-order differences over 1 to `reach` cells.
            weight = 2 * (-1) ** (cells + 1) * math.comb(2 * reach, reach - cells) / math.comb(2 * reach, reach)
            low = u.roll(cells, 2)
            high = u.roll(-cells, 2)
            spacing = cells * self._spacing(u, 2)
            total = total + weight * ((high**2 - low**2) / (4 * spacing) - params * (high - 2 * u + low) / spacing**2)
        return total


@dataclass(frozen=True)
class Darcy(WithResidual):
    """-div(a grad u) = beta on a square, with u = 0 on its edge."""

    name = "darcy"
    length: float = 1.0

    def residual(self, a: Tensor, u: Tensor, params: Tensor, dt: float | None) -> Tensor:
        """The flow out of each cell, less its source."""
        return self._operator(a.clamp(min=1e-12), u, params) * self._spacing(u, 2) * self._spacing(u, 3)

    def _operator(self, a: Tensor, u: Tensor, params: Tensor) -> Tensor:
        total = -params
        for axis in (2, 3):
            for coefficient, pressure in zip(_sides(a, axis, 1), _sides(u, axis, -1), strict=True):
                total = total + 2 / (1 / a + 1 / coefficient) * (u - pressure) / self._spacing(u, axis) ** 2
        return total


@dataclass(frozen=True)
class NavierStokes(WithResidual):
    """w_t + v . grad w = laplacian(w) / re for the vorticity w, on a periodic square."""

    name = "navier-stokes"
    local = False
    length: float = 2 * math.pi

    def _operator(self, a: Tensor, u: Tensor, params: Tensor) -> Tensor:
        x, y = (2 * math.pi / self.length * torch.fft.fftfreq(n, 1 / n, dtype=torch.float64) for n in u.shape[2:])
        inverse = (1 / (x.unsqueeze(1) ** 2 + y**2)).nan_to_num(posinf=0).to(u)
        stream = torch.fft.ifft2(torch.fft.fft2(u) * inverse).real
        (u_x, u_y), (stream_x, stream_y) = ([self._slope(field, axis) for axis in (2, 3)] for field in (u, stream))
        # Arakawa's Jacobian is the mean of three forms of the same term.
        along_x = u * stream_y - stream * u_y
        along_y = stream * u_x - u * stream_x
        advection = (u_x * stream_y - u_y * stream_x + self._slope(along_x, 2) + self._slope(along_y, 3)) / 3
        return advection - (self._curvature(u, 2) + self._curvature(u, 3)) / params


@dataclass(frozen=True)
class ShallowWater(WithResidual):
    """The channels are h, hu, hv and the bed, in a square basin with walls."""

    name = "shallow-water"
    length: float = 5.0

    def _operator(self, a: Tensor, u: Tensor, params: Tensor) -> Tensor:
        h, hu, hv, bed = u.split(1, 1)
        depth = h.clamp(min=1e-3)
        surface = h + a[:, 3:]
        mass = self._slope(hu, 2, -1) + self._slope(hv, 3, -1)
        x, y = (
            self._slope(momentum**2 / depth, axis, 1)
            + self._slope(hu * hv / depth, across, -1)
            + params * h * self._slope(surface, axis, 1)
            for momentum, axis, across in ((hu, 2, 3), (hv, 3, 2))
        )
        return torch.cat([mass, x, y, torch.zeros_like(bed)], 1)


@dataclass(frozen=True)
class Euler(Equation):
    """An ideal gas on periodic cells. The channels are the density, the momenta and the energy."""

    name = "euler"
    length: float = 1.0
    """The length of a cell, since the domain grows with the grid."""

    def stored(self) -> dict[str, dict[str, float]]:
        return {self.name: {}}

    def length_on(self, grid: Sequence[int]) -> float:
        return self.length * grid[0]


@dataclass(frozen=True)
class Euler3d(Euler):
    name = "euler-3d"


@dataclass(frozen=True)
class PotentialFlow(Equation):
    """The channels are the coordinates and the outward normal of points on a body, so the domain has no length."""

    name = "potential-flow"
    length: float = 1.0

    def stored(self) -> dict[str, dict[str, float]]:
        return {self.name: {}}


def at_order(equation: Equation | None, order: int) -> Equation | None:
    """The equation with a residual of this order."""
    if order == 2:
        return equation
    if order != 8 or not isinstance(equation, Burgers):
        raise ValueError(f"`residual_order` is {order}; it must be 2, or 8 for burgers")
    return Burgers(equation.length, order)


EQUATIONS: dict[str, Equation] = {
    one.name: one
    for one in (Burgers(), Darcy(), NavierStokes(), ShallowWater(), Kdv(), Ks(), Euler(), Euler3d(), PotentialFlow())
}
